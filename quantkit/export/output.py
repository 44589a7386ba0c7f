"""Write a model or its folder, and the files that go with it. A folder replaces only one that quantkit wrote."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.export.loaders import FolderLayout
from quantkit.export.overwriting import FileKind, first_to_create, require_overwritable, require_usable_name, writable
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

# The hub's libraries give these names to copies of the main model's weights for other frameworks.
_DUPLICATE = re.compile(
    r"(model|pytorch_model|tf_model|flax_model|rust_model|consolidated)([-.][^/]*)?"
    r"\.(safetensors|bin|h5|msgpack|ot|pth|ckpt)(\.index\.json)?|(openvino|coreml|original)/.*|[^/]*\.(gguf|tflite)"
)


def is_copy_of_weights(name: str) -> bool:
    return _DUPLICATE.fullmatch(name) is not None


def writable_like(
    model: ModelSource, output: StrPath | None, page: Path | None = None, plan: Path | None = None
) -> Path | None:
    """Return the output's path, after checking that it and its companions (the page and the plan) can be written.

    The output of a folder is a folder, and the companions may lie inside it.
    """
    companions = [(file, kind) for file, kind in ((page, None), (plan, FileKind.PLAN)) if file]
    _require_apart([Path(path) for path in (page, plan, output) if path], folder=output if is_folder(model) else None)
    inside = []
    if output and is_folder(model):
        inside = [file for file, _ in companions if _name_in(Path(output), file)]
        destination: Path | None = _writable_folder(Path(output), Path(str(model)), inside)
    else:
        destination = writable(output, FileKind.MODEL)
    for file, kind in companions:
        if file in inside:
            require_usable_name(file)
            require_overwritable(file, kind)
        else:
            writable(file, kind)
    return destination


def _require_apart(outputs: Sequence[Path], folder: StrPath | None) -> None:
    """Refuse an output whose path goes through another output that is a file. Only `folder` is none."""
    for outer, inner in permutations(outputs, 2):
        if _name_in(outer, inner) and (folder is None or outer != Path(folder)):
            raise UsageError(f"{outer}: is named as a file, and as a folder of {inner}. Give each its own name.")


def _name_in(folder: Path, file: Path) -> str | None:
    """Return a file's path relative to a folder, or None if it lies outside."""
    if folder.resolve() not in file.resolve().parents:
        return None
    return file.resolve().relative_to(folder.resolve()).as_posix()


def _companions_inside(folder: Path, companions: Mapping[Path, bytes]) -> dict[str, bytes]:
    """Return the content of the companions that lie in a folder, by their paths relative to it."""
    inside = {}
    for file, content in companions.items():
        name = _name_in(folder, file)
        if name:
            inside[name] = content
    return inside


def _writable_folder(destination: Path, source: Path, companions: Sequence[StrPath]) -> Path:
    """Return the output folder, after checking that it can be replaced whole with no loss of the user's files."""
    require_usable_name(destination)
    if source.resolve().is_relative_to(destination.resolve()) or destination.resolve().is_relative_to(source.resolve()):
        raise UsageError(
            f"{destination}: overlaps the model's own folder, which is never changed. Choose a folder beside it."
        )
    if destination.exists() and not destination.is_dir():
        raise QuantkitError(f"{destination}: must be a folder or a new name, because the model is a folder.")
    if os.path.ismount(destination.resolve()):
        raise UsageError(f"{destination}: is a mount point, which cannot be replaced whole. Name a folder inside it.")
    names = [_name_in(destination, Path(file)) or "" for file in companions]
    for name in names:
        if (source / name).exists() or name in ("README.md", MANIFEST):
            raise UsageError(f"{destination / name}: is one of the model's own files. Choose another name.")
    # This also puts back an earlier output that a killed run had moved aside.
    with drafting(first_to_create(destination).resolve()):
        require_replaceable(destination, source, names)
    other_entries = [name for name in entries_of(destination) if name not in names]
    for name in other_entries + names:
        note_output(destination / name)
    return destination


def save_bundle(
    bundle: Bundle,
    models: Mapping[str, ir.Model],
    destination: Path,
    layout: FolderLayout,
    companions: Mapping[Path, bytes],
) -> dict[str, int]:
    """Write the models and their companions so that all appear together or none does. Return each model's bytes."""
    if bundle.folder:
        destination = destination.resolve()
    inside = _companions_inside(destination, companions)
    with staging(destination) as staged:
        with staged.draft_of(destination) as draft:
            if bundle.folder:
                sizes = _write_folder(bundle, models, draft, layout, inside, _carried_over(bundle, destination))
                # The user may have put files there since the check at the start of the run.
                require_replaceable(destination, bundle.folder, inside)
            else:
                [(name, model)] = models.items()
                sizes = {name: save(model, draft, bool(bundle.parts[name].side_files))}
                staged.around_move.append(removing_spent_side_files(destination))
        for file, content in companions.items():
            if not _name_in(destination, file):
                with staged.draft_of(file) as draft:
                    draft.write_bytes(content)
    return sizes


def save_companions(bundle: Bundle, destination: Path | None, companions: Mapping[Path, bytes]) -> None:
    """Write the page or the plan of a run that writes no model, because it missed a gate or has no output.

    Those in the output folder join its list of files.
    """
    files = dict(companions)
    if bundle.folder and destination:
        inside = _companions_inside(destination, files)
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in inside.items()}
        if hashes:
            files[destination / MANIFEST] = manifest_bytes(unchanged_files(destination, bundle.folder) | hashes)
    if not files:
        return
    with staging(next(iter(files))) as staged:
        for file, content in files.items():
            with staged.draft_of(file) as draft:
                draft.write_bytes(content)


def _write_folder(
    bundle: Bundle,
    models: Mapping[str, ir.Model],
    draft: Path,
    layout: FolderLayout,
    companions: Mapping[str, bytes],
    copies: Sequence[str],
) -> dict[str, int]:
    """Fill a draft folder with the copied files, models, configs, companions and manifest. Return each model's size."""
    assert bundle.folder is not None

    def place(name: str) -> Path:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        return draft / name

    for name in copies:
        shutil.copyfile(bundle.folder / name, place(name))
    sizes = {}
    for name, model in models.items():
        file = place(layout.places[name])
        # Transformers.js, and Optimum on the hub, fetch the side file by this name.
        sizes[name] = save(model, file, bool(bundle.parts[name].side_files), f"{file.name}_data")
    for name, text in layout.files.items():
        place(name).write_text(text, "utf-8", "surrogateescape", newline="\n")
    for name, content in companions.items():
        place(name).write_bytes(content)
    hashes = {name: hash_of_file(draft / name) for name in entries_of(draft)}
    place(MANIFEST).write_bytes(manifest_bytes(hashes))
    return sizes


def _carried_over(bundle: Bundle, destination: Path) -> list[str]:
    """List the source's files that are copied to the output: all but the replaced models and their weights."""
    assert bundle.folder is not None
    side_files: set[Path] = set()
    for part in bundle.parts.values():
        side_files.update(file.absolute() for file in part.side_files)
    replaced_models = (*bundle.parts, *bundle.left_out)
    names = []
    files = bundle.from_hub.files if bundle.from_hub else contents_of(bundle.folder, without=[destination])
    for name in files:
        if name == MANIFEST or (bundle.folder / name).absolute() in side_files:
            continue
        if not any(_is_file_of(model, name) for model in replaced_models):
            names.append(name)

    broken = [name for name in names if not (bundle.folder / name).is_file()]
    if broken:
        warn(f"{bundle.label}: these lead to no file, and are left out: {', '.join(broken)}.")
        names = [name for name in names if name not in broken]
    duplicates = [name for name in names if is_copy_of_weights(name)]
    if duplicates:
        note(f"{bundle.label}: these copies of its float weights are left out: {', '.join(duplicates)}.")
        names = [name for name in names if name not in duplicates]
    float_models = [name for name in names if PurePosixPath(name).suffix == ".onnx"]
    if float_models:
        note(f"{', '.join(float_models)}: copied in float. With a recording as --data, subfolders are quantized too.")
    return names


def _is_file_of(model: str, name: str) -> bool:
    """Return whether a name is the model's own, or one that exporters give to its side files."""
    return re.fullmatch(rf"{re.escape(model)}([._]data(_\d+)?)?", name) is not None
