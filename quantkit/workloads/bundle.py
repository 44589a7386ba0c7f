"""A model's parts as they were loaded, and what came with them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note, warn
from quantkit.core.types import InputSpec
from quantkit.data.facts import ModelFacts
from quantkit.data.generated import require_affordable
from quantkit.data.recording import Recording, read_recording
from quantkit.files.folders import contents_of
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import input_specs, name_of
from quantkit.graph.shapes import check_input_shapes
from quantkit.options.catalog import Shapes
from quantkit.recorder.identity import graph_of
from quantkit.report.figures import counted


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
_COPY_MARK = "-copy-"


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
    sources = [load(folder / name) for name in plain]
    parts = {
        name: replace(source, digest=partial(_distinct_digest, source, sources[:index]))
        for index, (name, source) in enumerate(zip(plain, sources, strict=True))
    }
    return Bundle(str(folder), parts, folder, others)


def _distinct_digest(source: Source, earlier: Sequence[Source]) -> str:
    """Number the copies of one model, so that each is quantized and checked as a part of its own."""
    copies = sum(each.digest() == source.digest() for each in earlier)
    return f"{source.digest()}{_COPY_MARK}{copies}" if copies else source.digest()


def _model_files(folder: Path, nested: bool) -> list[str]:
    for place in () if nested else (folder, folder / "onnx"):
        if found := sorted(path for path in place.glob("[!.]*.onnx") if path.is_file()):
            return [path.relative_to(folder).as_posix() for path in found]
    if names := [name for name in contents_of(folder) if (folder / name).match("[!.]*.onnx")]:
        return names
    raise QuantkitError(
        f"{folder}: holds no .onnx file. Export the model first, as with `optimum-cli export onnx -m FOLDER OUT`."
    )


def data_specs(source: Source, shapes: Mapping[str, Sequence[int]]) -> list[InputSpec]:
    """The model's inputs, narrowed to the shapes that the data is to have."""
    check_input_shapes(source.model, shapes)
    require_affordable(input_specs(source.model), shapes)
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
    """Open a recording, with its models under the digests of these parts. It must have run one of them."""
    digests = [part.digest() for part in bundle.parts.values()]
    recording = _attributed_to_parts(read_recording(path), bundle)
    calls = sum(len(recording.calls_of(digest)) for digest in set(digests))
    if calls:
        if not recording.is_complete:
            warn(f"{path}: its program failed or was stopped, so its {counted(calls, 'call')} may not show real use.")
        return recording
    ran = [model for model in recording.names if recording.calls_of(model)]
    if set(map(graph_of, ran)) & set(map(graph_of, digests)):
        holds = f"is a recording of a model with the graph of {bundle.label}, but with other weights"
    elif ran:
        holds = f"is a recording of {', '.join(map(recording.name_of, ran))}, and not of {bundle.label}"
    else:
        holds = "holds no calls"
    raise QuantkitError(f"{path}: {holds}. Models are told by their content, so record the program on this very file.")


def _attributed_to_parts(recording: Recording, bundle: Bundle) -> Recording:
    """Give a recorded model's calls to each part that it may have been.

    Version 1 knows a model by its graph alone, and so does a later one if the weights came from memory.
    """
    owners: dict[str, list[str]] = {}
    for model in recording.names:
        names = [name for name, part in bundle.parts.items() if model in (_content_of(part), graph_of(part.digest()))]
        digests = [bundle.parts[name].digest() for name in names]
        if digests and digests != [model]:
            owners[model] = digests
        if len({_content_of(bundle.parts[name]) for name in names}) > 1:
            warn(
                f"{recording.path}: does not tell {' from '.join(names)}, which differ only in their weights, "
                "so each gets the calls of all. Record the program again."
            )
    return recording.attributed(owners)


def _content_of(part: Source) -> str:
    return part.digest().partition(_COPY_MARK)[0]
