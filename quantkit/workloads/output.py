"""A folder that appears whole or not at all, and replaces only one that quantkit wrote."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from quantkit.core.atomic import drafting, drafting_folder, writable
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.ledger import note_output
from quantkit.core.options import StrPath
from quantkit.graph.load import ModelSource
from quantkit.graph.save import save
from quantkit.workloads.bundle import Bundle, is_folder

_MANIFEST = "quantkit-files.txt"
# Weights in any framework's form are not carried over.
_WEIGHTS = re.compile(r"\.(onnx|onnx_data\w*|data|safetensors|bin|pth?|ckpt|h5|msgpack|ot|gguf|tflite|pb|mlmodel)$")


def _files(folder: Path) -> list[str]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.as_posix() for path in found)


def writable_like(model: ModelSource, output: StrPath | None) -> Path | None:
    """A folder's output is a folder."""
    return _writable_folder(output, Path(str(model))) if is_folder(model) else writable(output)


def save_bundle(bundle: Bundle, models: Mapping[str, ir.Model], destination: Path) -> int:
    """Returns the bytes of the models."""
    if bundle.folder:
        return _save_folder(bundle, models, destination)
    [(name, model)] = models.items()
    return save(model, destination, bool(bundle.parts[name].side_files))


def _writable_folder(output: StrPath | None, source: Path) -> Path | None:
    if output is None:
        return None
    destination = Path(output)
    if source.resolve().is_relative_to(destination.resolve()) or destination.resolve().is_relative_to(source.resolve()):
        raise UsageError(
            f"{destination}: overlaps the model's own folder, which is never changed. Choose a folder beside it."
        )
    if not destination.absolute().parent.is_dir() or (destination.exists() and not destination.is_dir()):
        raise QuantkitError(
            f"{destination}: must be a folder, or a new name in a folder that exists, because the model is a folder."
        )
    _require_ours(destination)
    for name in _files(destination):
        note_output(destination / name)
    with drafting(destination.absolute()):
        return destination


def _require_ours(folder: Path) -> None:
    manifest = folder / _MANIFEST
    ours = {_MANIFEST, *manifest.read_text("utf-8", "surrogateescape").splitlines()} if manifest.is_file() else set()
    if foreign := next((name for name in _files(folder) if name not in ours), None):
        raise UsageError(
            f"{folder}: holds {foreign}, which quantkit did not write, so it is not replaced. Choose another folder."
        )


def _save_folder(bundle: Bundle, models: Mapping[str, ir.Model], destination: Path) -> int:
    assert bundle.folder is not None
    weights = {file.resolve() for part in bundle.parts.values() for file in part.side_files}
    destination = destination.resolve()
    with drafting_folder(destination) as draft:
        for name in _files(bundle.folder):
            hidden = any(part.startswith(".") for part in PurePosixPath(name).parts)
            if not (
                hidden or _WEIGHTS.search(name) or name == _MANIFEST or (bundle.folder / name).resolve() in weights
            ):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(bundle.folder / name, draft / name)
        size = 0
        for name, model in models.items():
            (draft / name).parent.mkdir(exist_ok=True)
            size += save(model, draft / name, bool(bundle.parts[name].side_files))
        (draft / _MANIFEST).write_text("".join(f"{name}\n" for name in _files(draft)), "utf-8", "surrogateescape")
        _require_ours(destination)
    return size
