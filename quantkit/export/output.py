"""A model or its folder, and the files that go with it. A folder replaces only one that quantkit wrote."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.export.loaders import FolderLayout
from quantkit.export.overwriting import FileKind, require_overwritable, writable
from quantkit.export.ownership import (
    MANIFEST,
    manifest_bytes,
    removing_spent_side_files,
    require_replaceable,
    unchanged_files,
)
from quantkit.files.atomic import drafting, staging
from quantkit.files.folders import contents_of, entries_of
from quantkit.files.ledger import note_output
from quantkit.graph.load import ModelSource
from quantkit.graph.save import save
from quantkit.options.catalog import StrPath
from quantkit.recorder.identity import hash_of_file
from quantkit.workloads.bundle import Bundle, is_folder

# The main model's weights for other frameworks, under the names that the hub's libraries give them.
_DUPLICATE = re.compile(
    r"(model|pytorch_model|tf_model|flax_model|rust_model|consolidated)([-.][^/]*)?"
    r"\.(safetensors|bin|h5|msgpack|ot|pth|ckpt)(\.index\.json)?|(openvino|coreml|original)/.*|[^/]*\.(gguf|tflite)"
)


def writable_like(
    model: ModelSource, output: StrPath | None, page: Path | None = None, plan: Path | None = None
) -> Path | None:
    """A folder's output is a folder. It may hold its companions, which are the page and the plan."""
    companions = [(file, kind) for file, kind in ((page, None), (plan, FileKind.PLAN)) if file]
    inside = []
    if output and is_folder(model):
        inside = [file for file, _ in companions if _name_in(Path(output), file)]
        destination: Path | None = _writable_folder(Path(output), Path(str(model)), inside)
    else:
        destination = writable(output, FileKind.MODEL)
    for file, kind in companions:
        if file in inside:
            require_overwritable(file, kind)
        else:
            writable(file, kind)
    return destination


def _name_in(folder: Path, file: Path) -> str | None:
    is_inside = folder.resolve() in file.resolve().parents
    return file.resolve().relative_to(folder.resolve()).as_posix() if is_inside else None


def _writable_folder(destination: Path, source: Path, companions: Sequence[StrPath]) -> Path:
    if source.resolve().is_relative_to(destination.resolve()) or destination.resolve().is_relative_to(source.resolve()):
        raise UsageError(
            f"{destination}: overlaps the model's own folder, which is never changed. Choose a folder beside it."
        )
    if not destination.absolute().parent.is_dir() or (destination.exists() and not destination.is_dir()):
        raise QuantkitError(
            f"{destination}: must be a folder, or a new name in a folder that exists, because the model is a folder."
        )
    if os.path.ismount(destination.resolve()):
        raise UsageError(f"{destination}: is a mount point, which cannot be replaced whole. Name a folder inside it.")
    names = [_name_in(destination, Path(each)) or "" for each in companions]
    if taken := next((name for name in names if (source / name).exists() or name in ("README.md", MANIFEST)), None):
        raise UsageError(f"{destination / taken}: is one of the model's own files. Choose another name.")
    # This also puts back an earlier output that a killed run had moved aside.
    with drafting(destination.resolve()):
        require_replaceable(destination, source, names)
    for name in [*(name for name in entries_of(destination) if name not in names), *names]:
        note_output(destination / name)
    return destination


def save_bundle(
    bundle: Bundle,
    models: Mapping[str, ir.Model],
    destination: Path,
    layout: FolderLayout,
    companions: Mapping[Path, bytes],
) -> int:
    """All appear together, or none does. Returns the bytes of the models."""
    destination = destination.resolve() if bundle.folder else destination
    inside = {name: content for file, content in companions.items() if (name := _name_in(destination, file))}
    with staging(destination) as staged:
        with staged.draft_of(destination) as draft:
            if bundle.folder:
                size = _write_folder(bundle, models, draft, layout, inside, _carried_over(bundle, destination))
                require_replaceable(destination, bundle.folder, inside)
            else:
                [(name, model)] = models.items()
                size = save(model, draft, bool(bundle.parts[name].side_files))
                staged.around_move.append(removing_spent_side_files(destination))
        for file in (file for file in companions if not _name_in(destination, file)):
            with staged.draft_of(file) as draft:
                draft.write_bytes(companions[file])
    return size


def save_companions(bundle: Bundle, destination: Path | None, companions: Mapping[Path, bytes]) -> None:
    """Write the page or the plan without a model. Those in the output folder join its list of files."""
    files = dict(companions)
    if bundle.folder and destination:
        inside = {name: content for file, content in files.items() if (name := _name_in(destination, file))}
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in inside.items()}
        if hashes:
            files[destination / MANIFEST] = manifest_bytes(unchanged_files(destination, bundle.folder) | hashes)
    if not files:
        return
    with staging(next(iter(files))) as staged:
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            with staged.draft_of(file) as draft:
                draft.write_bytes(content)


def _write_folder(
    bundle: Bundle,
    models: Mapping[str, ir.Model],
    draft: Path,
    layout: FolderLayout,
    companions: Mapping[str, bytes],
    copies: Sequence[str],
) -> int:
    assert bundle.folder is not None

    def place(name: str) -> Path:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        return draft / name

    for name in copies:
        shutil.copyfile(bundle.folder / name, place(name))
    size = 0
    for name, model in models.items():
        file = place(layout.places[name])
        # Transformers.js, and Optimum on the hub, fetch the side file by this name.
        size += save(model, file, bool(bundle.parts[name].side_files), f"{file.name}_data")
    for name, text in layout.files.items():
        place(name).write_text(text, "utf-8", "surrogateescape")
    for name, content in companions.items():
        place(name).write_bytes(content)
    hashes = {name: hash_of_file(draft / name) for name in entries_of(draft)}
    place(MANIFEST).write_bytes(manifest_bytes(hashes))
    return size


def _carried_over(bundle: Bundle, destination: Path) -> list[str]:
    """Every file but the models that are replaced, and the copies of their weights."""
    assert bundle.folder is not None
    weights = {file.absolute() for part in bundle.parts.values() for file in part.side_files}
    replaced = (*bundle.parts, *bundle.left_out)
    names = [
        name
        for name in contents_of(bundle.folder, without=[destination])
        if not (name == MANIFEST or (bundle.folder / name).absolute() in weights)
        and not any(re.fullmatch(rf"{re.escape(model)}([._]data(_\d+)?)?", name) for model in replaced)
    ]
    if broken := [name for name in names if not (bundle.folder / name).is_file()]:
        warn(f"{bundle.label}: these lead to no file, and are left out: {', '.join(broken)}.")
        names = [name for name in names if name not in broken]
    if duplicates := [name for name in names if _DUPLICATE.fullmatch(name)]:
        note(f"{bundle.label}: these copies of its float weights are left out: {', '.join(duplicates)}.")
    if others := [name for name in names if PurePosixPath(name).suffix == ".onnx" and name not in duplicates]:
        note(f"{', '.join(others)}: copied in float. With a recording as --data, subfolders are quantized too.")
    return [name for name in names if name not in duplicates]
