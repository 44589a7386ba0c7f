"""Load a model's file or folder as a bundle of parts, and match a recording's models to those parts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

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
class HubModel(PathLike[str]):
    """A model from the Hugging Face Hub acts as the path of its file or folder in the cache."""

    address: str
    repository: str
    path: Path
    # These are a folder's parts, and all of its files. The cache may hold others, which other runs downloaded.
    models: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


@dataclass(frozen=True)
class Bundle:
    """A bundle holds the ONNX models (the parts) that make up one model, such as an encoder and its decoder."""

    label: str
    # The keys are the parts' paths within the folder.
    parts: dict[str, Source]
    # This is None for a model that was given as a file.
    folder: Path | None
    # These models of the folder only repeat the parts, and so are not loaded.
    left_out: tuple[str, ...] = ()
    from_hub: HubModel | None = None

    @property
    def name(self) -> str:
        """Return the model's name on the hub if it came from there, or else its file's or folder's name."""
        if self.from_hub:
            return self.from_hub.repository
        path = Path(self.label).resolve()
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
            return "/".join(path.parent.parent.name.split("--")[1:])
        return path.name

    def without(self, names: Sequence[str]) -> "Bundle":
        """Return a copy in which the named parts are left out."""
        parts = {name: part for name, part in self.parts.items() if name not in names}
        return replace(self, parts=parts, left_out=(*self.left_out, *names))

    @property
    def size(self) -> int:
        """Return the bytes that all the parts take on disk."""
        return sum(part.size for part in self.parts.values())


# These suffixes mark exports in other precisions, or already optimised ones, that lie beside the float files.
_OTHER_PRECISION = re.compile(r"_(fp16|bf16|quantized|u?int[48]|q[1248](f16)?|bnb4|O[1-4]|qu?int8_\w+)$")
# This separates a part's digest from its number, where a folder holds the same model several times.
_COPY_MARK = "-copy-"


def is_folder(model: ModelSource) -> bool:
    return isinstance(model, str | PathLike) and Path(model).is_dir()


def settings_of(bundle: Bundle, name: str) -> dict[str, Any]:
    """Read the named JSON config that lies beside a bundle's models. A missing file gives an empty dict."""
    return facts_of(next(iter(bundle.parts.values()))).settings(name)


def is_other_precision(name: str) -> bool:
    return _OTHER_PRECISION.search(PurePosixPath(name).stem) is not None


def plain_stem(name: str) -> str:
    """Return a part's name without its folder, its precision suffix and its extension."""
    return _OTHER_PRECISION.sub("", PurePosixPath(name).stem)


def role_of(name: str) -> tuple[PurePosixPath, str]:
    """Identify a part by its folder and stem, ignoring the onnx/ folder and precision suffix that loaders add."""
    return PurePosixPath(name.removeprefix("onnx/")).parent, plain_stem(name)


def without_other_precisions(names: Sequence[str]) -> list[str]:
    """Leave out the files whose names mark another precision, unless there are no others."""
    return [name for name in names if not is_other_precision(name)] or list(names)


def open_bundle(model: ModelSource, nested: bool = False) -> Bundle:
    """Load a model, or the float models of a folder.

    With `nested`, the models of every subfolder are loaded too. Only a recording can tell how those are used.
    """
    from_hub = model if isinstance(model, HubModel) else None
    if isinstance(model, onnx.ModelProto) or not is_folder(model):
        source = load(model)
        if from_hub:
            source = replace(source, label=from_hub.address)
        name = source.path.name if source.path else "model.onnx"
        return Bundle(source.label, {name: source}, None, from_hub=from_hub)
    folder = Path(model)
    names = from_hub.models if from_hub else model_files(folder, nested)
    loaded = without_other_precisions(names)
    left_out = tuple(name for name in names if name not in loaded)
    if left_out:
        note(f"{folder}: its files in other precisions are left out: {', '.join(left_out)}.")
    sources = [load(folder / name) for name in loaded]
    parts = {}
    for index, name in enumerate(loaded):
        source = sources[index]
        label = f"{from_hub.address}/{name}" if from_hub else source.label
        parts[name] = replace(source, label=label, digest=partial(_distinct_digest, source, sources[:index]))
    return Bundle(from_hub.address if from_hub else str(folder), parts, folder, left_out, from_hub)


def _distinct_digest(source: Source, earlier: Sequence[Source]) -> str:
    """Number the copies of one model, so that each is quantized and checked as a part of its own."""
    copies = sum(other.digest() == source.digest() for other in earlier)
    return f"{source.digest()}{_COPY_MARK}{copies}" if copies else source.digest()


def model_files(folder: Path, nested: bool) -> list[str]:
    """List the .onnx files of the folder, or else of its `onnx` subfolder, or else of all its subfolders."""
    if not nested:
        for place in (folder, folder / "onnx"):
            paths = sorted(path for path in place.glob("[!.]*.onnx") if path.is_file())
            if paths:
                return [path.relative_to(folder).as_posix() for path in paths]
    names = [name for name in contents_of(folder) if (folder / name).match("[!.]*.onnx")]
    if names:
        return names
    raise QuantkitError(
        f"{folder}: holds no .onnx file. Export the model first, as with `optimum-cli export onnx -m FOLDER OUT`."
    )


def data_specs(source: Source, shapes: Mapping[str, Sequence[int]]) -> list[InputSpec]:
    """Return the model's inputs, narrowed to the shapes that the data is to have."""
    check_input_shapes(source.model, shapes)
    require_affordable(input_specs(source.model), shapes)
    return [
        replace(spec, shape=tuple(shapes[spec.name])) if spec.name in shapes else spec
        for spec in input_specs(source.model)
    ]


def facts_of(source: Source, shapes: Shapes | None = None) -> ModelFacts:
    """Collect what the data readers need to know of a part: its inputs, outputs, metadata and place on disk."""
    folder = source.path.absolute().parent if source.path else None
    file_name = source.path.name if source.path else ""
    specs = data_specs(source, shapes or {})
    output_shapes = {name_of(value): _declared_shape(value) for value in source.model.graph.outputs}
    return ModelFacts(specs, source.model.metadata_props, folder, output_shapes, file_name)


def _declared_shape(value: ir.Value) -> tuple[int | None, ...] | None:
    """Return a value's shape with None for each dynamic axis, or None if even its rank is unknown."""
    if value.shape is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in value.shape)


def recording_of(path: Path, bundle: Bundle) -> Recording:
    """Open a recording, with its calls filed under the digests of the bundle's parts.

    A recording that ran none of the parts is refused, with what it holds instead.
    """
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

    Version 1 of the format identifies a model by its graph alone. So does a later one, if the weights came from memory.
    """
    owners: dict[str, list[str]] = {}
    for model in recording.names:
        names = []
        for name, part in bundle.parts.items():
            if model in (_content_digest(part), graph_of(part.digest())):
                names.append(name)
        digests = [bundle.parts[name].digest() for name in names]
        if digests and digests != [model]:
            owners[model] = digests
        if len({_content_digest(bundle.parts[name]) for name in names}) > 1:
            warn(
                f"{recording.path}: does not tell {' from '.join(names)}, which differ only in their weights, "
                "so each gets the calls of all. Record the program again."
            )
    return recording.attributed(owners)


def _content_digest(part: Source) -> str:
    """Return a part's digest without the number that tells identical parts apart."""
    return part.digest().partition(_COPY_MARK)[0]
