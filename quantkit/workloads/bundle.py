"""A model's parts as they were loaded, and what came with them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import onnx

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note
from quantkit.core.options import Shapes
from quantkit.core.types import InputSpec
from quantkit.data.facts import ModelFacts
from quantkit.data.recording import Recording, read_recording
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import input_specs, rank_of
from quantkit.graph.shapes import check_input_shapes


@dataclass(frozen=True)
class Bundle:
    label: str
    # By their paths within the folder.
    parts: dict[str, Source]
    # None for a model that was given as a file.
    folder: Path | None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())


# Exports in other precisions, or already optimised, that lie beside the float files.
_OTHER_PRECISION = re.compile(r"_(fp16|bf16|quantized|u?int[48]|q[1248](f16)?|bnb4|O[1-4]|qu?int8_\w+)$")


def is_folder(model: ModelSource) -> bool:
    return isinstance(model, str | PathLike) and Path(model).is_dir()


def open_bundle(model: ModelSource) -> Bundle:
    if isinstance(model, onnx.ModelProto) or not is_folder(model):
        source = load(model)
        return Bundle(source.label, {source.path.name if source.path else "model.onnx": source}, None)
    folder = Path(model)
    parts = {file.relative_to(folder).as_posix(): load(file) for file in _float_files(folder)}
    return Bundle(str(folder), parts, folder)


def _float_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("[!.]*.onnx")) or sorted(folder.glob("onnx/[!.]*.onnx"))
    if not files:
        raise QuantkitError(
            f"{folder}: holds no .onnx file. Export the model first, as with `optimum-cli export onnx -m FOLDER OUT`."
        )
    plain = [file for file in files if not _OTHER_PRECISION.search(file.stem)]
    if plain and len(plain) < len(files):
        others = ", ".join(file.name for file in files if file not in plain)
        note(f"{folder}: its files in other precisions are left out: {others}.")
    return plain or files


def data_specs(source: Source, shapes: Mapping[str, Sequence[int]]) -> list[InputSpec]:
    """The model's inputs, narrowed to the shapes that the data is to have."""
    check_input_shapes(source.model, shapes)
    return [
        replace(spec, shape=tuple(shapes[spec.name])) if spec.name in shapes else spec
        for spec in input_specs(source.model)
    ]


def facts_of(source: Source, shapes: Shapes | None = None) -> ModelFacts:
    folder = source.path.absolute().parent if source.path else None
    specs = data_specs(source, shapes or {})
    return ModelFacts(
        specs,
        source.model.metadata_props,
        folder,
        rank_of(source.model.graph.outputs[0]),
        source.path.name if source.path else "",
    )


def recording_of(path: Path, bundle: Bundle) -> Recording:
    """Fails unless it ran one of these parts."""
    recording = read_recording(path)
    if any(recording.calls_of(part.digest()) for part in bundle.parts.values()):
        return recording
    ran = [recording.name_of(model) for model in recording.names if recording.calls_of(model)]
    holds = f"is a recording of {', '.join(ran)}, and not of {bundle.label}" if ran else "holds no calls"
    raise QuantkitError(f"{path}: {holds}. Models are told by their content, so record the program on this very file.")
