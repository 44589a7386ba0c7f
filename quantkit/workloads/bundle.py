"""A model's parts as they were loaded, and what came with them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note
from quantkit.core.options import Shapes
from quantkit.core.types import InputSpec
from quantkit.data.facts import ModelFacts
from quantkit.data.recording import Recording, read_recording
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import input_specs, name_of
from quantkit.graph.shapes import check_input_shapes


@dataclass(frozen=True)
class Bundle:
    label: str
    # By their paths within the folder.
    parts: dict[str, Source]
    # None for a model that was given as a file.
    folder: Path | None
    # The folder's models that only repeat these parts.
    left_out: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The model's name on the hub, if it lies in the hub's cache; or else its folder's, with no path."""
        path = Path(self.label).resolve()
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
            return "/".join(path.parent.parent.name.split("--")[1:])
        return path.name

    def without(self, names: Sequence[str]) -> "Bundle":
        parts = {name: part for name, part in self.parts.items() if name not in names}
        return replace(self, parts=parts, left_out=(*self.left_out, *names))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())


# Exports in other precisions, or already optimised, that lie beside the float files.
_OTHER_PRECISION = re.compile(r"_(fp16|bf16|quantized|u?int[48]|q[1248](f16)?|bnb4|O[1-4]|qu?int8_\w+)$")


def is_folder(model: ModelSource) -> bool:
    return isinstance(model, str | PathLike) and Path(model).is_dir()


def plain_stem(name: str) -> str:
    """A part's name without its folder and its precision."""
    return _OTHER_PRECISION.sub("", PurePosixPath(name).stem)


def open_bundle(model: ModelSource, nested: bool = False) -> Bundle:
    """`nested` takes the models of every subfolder too, for which only a recording can tell how they are used."""
    if isinstance(model, onnx.ModelProto) or not is_folder(model):
        source = load(model)
        return Bundle(source.label, {source.path.name if source.path else "model.onnx": source}, None)
    folder = Path(model)
    names = _model_files(folder, nested)
    plain = [name for name in names if not _OTHER_PRECISION.search(PurePosixPath(name).stem)] or names
    others = tuple(name for name in names if name not in plain)
    if others:
        note(f"{folder}: its files in other precisions are left out: {', '.join(others)}.")
    return Bundle(str(folder), {name: load(folder / name) for name in plain}, folder, others)


def _model_files(folder: Path, nested: bool) -> list[str]:
    for pattern in ("**/*.onnx",) if nested else ("*.onnx", "onnx/*.onnx", "**/*.onnx"):
        found = (path.relative_to(folder) for path in folder.glob(pattern) if path.is_file())
        if names := sorted(path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts)):
            return names
    raise QuantkitError(
        f"{folder}: holds no .onnx file. Export the model first, as with `optimum-cli export onnx -m FOLDER OUT`."
    )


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
        {name_of(value): _declared_shape(value) for value in source.model.graph.outputs},
        source.path.name if source.path else "",
    )


def _declared_shape(value: ir.Value) -> tuple[int | None, ...] | None:
    return None if value.shape is None else tuple(size if isinstance(size, int) else None for size in value.shape)


def recording_of(path: Path, bundle: Bundle) -> Recording:
    """Fails unless it ran one of these parts."""
    recording = read_recording(path)
    if any(recording.calls_of(part.digest()) for part in bundle.parts.values()):
        return recording
    ran = [recording.name_of(model) for model in recording.names if recording.calls_of(model)]
    holds = f"is a recording of {', '.join(ran)}, and not of {bundle.label}" if ran else "holds no calls"
    raise QuantkitError(f"{path}: {holds}. Models are told by their content, so record the program on this very file.")
