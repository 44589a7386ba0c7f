"""quantkit record"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from quantkit.core.atomic import scratch_folder, write_bytes
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.core.options import StrPath
from quantkit.core.text import read_json
from quantkit.data.recording import Recording, is_recording, read_recording, stretch_files
from quantkit.recorder import layout
from quantkit.recorder.start import Recorder
from quantkit.report.models import Port
from quantkit.report.recordings import InspectedRecording, RecordedModel

_PACKAGE = "_quantkit_recorder"
_SITECUSTOMIZE = f"""import os
from {_PACKAGE}.start import as_sitecustomize
as_sitecustomize(os.path.dirname(__file__))
"""
# Where an earlier recording waits, until the new one holds something.
_EARLIER = ".earlier"


@contextmanager
def recording(output: StrPath, limit: int, in_this_process: bool) -> Iterator[None]:
    """Python processes that are started inside the block are recorded."""
    folder = Path(output).absolute()
    if layout.ENVIRONMENT in os.environ:
        raise UsageError("This program is being recorded already. Record it only once.")
    _begin(Path(output), limit)
    with scratch_folder() as site, ExitStack() as stack:
        shutil.copytree(Path(layout.__file__).parent, site / _PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
        (site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        paths = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
        stack.callback(_end, folder)
        stack.enter_context(_environment({"PYTHONPATH": paths, layout.ENVIRONMENT: json.dumps([str(folder), limit])}))
        if in_this_process:
            stack.callback(Recorder(folder, limit).stop)
        yield


def mark_complete(output: StrPath) -> None:
    """With the size of each file, by which a later loss shows."""
    folder = Path(output)
    manifest = read_json(folder / layout.MANIFEST)
    files = {path.relative_to(folder).as_posix(): path.stat().st_size for path in stretch_files(folder)}
    write_bytes(folder / layout.MANIFEST, json.dumps({"files": files} | manifest).encode())


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    earlier = {key: os.environ[key] for key in values if key in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for key in values:
            os.environ.pop(key, None)
        os.environ.update(earlier)


def _own_entries(folder: Path) -> list[Path]:
    own = (layout.MANIFEST, layout.FAULTS)
    return [path for path in folder.iterdir() if path.name in own or re.fullmatch("[0-9a-f]{32}", path.name)]


def _begin(folder: Path, limit: int) -> None:
    if not folder.absolute().parent.is_dir() or (folder.exists() and not folder.is_dir()):
        raise QuantkitError(f"{folder}: must be a folder, or a new name in a folder that exists.")
    folder.mkdir(exist_ok=True)
    if not is_recording(folder) and any(folder.glob("[!.]*")):
        raise UsageError(f"{folder}: holds other files than a recording, so it is not used. Choose another folder.")
    _restore_if_empty(folder)
    if is_recording(folder):
        (folder / _EARLIER).mkdir()
        for path in _own_entries(folder):
            path.rename(folder / _EARLIER / path.name)
    manifest = {"format": layout.FORMAT, "version": layout.VERSION, "limit": limit}
    write_bytes(folder / layout.MANIFEST, json.dumps(manifest).encode())


def _end(folder: Path) -> None:
    if not is_recording(folder):
        raise QuantkitError(f"{folder}: was removed while the program ran. Record into a folder that it leaves alone.")
    found = read_recording(folder)
    for fault in found.faults:
        warn(f"Some calls were not recorded: {fault}.")
    if not found.stretches:
        warn(f"Nothing was recorded. {_why_nothing(found)}")
    if _restore_if_empty(folder):
        note(f"{folder.name} still holds the earlier recording.")


def _restore_if_empty(folder: Path) -> bool:
    """An earlier recording goes only once the one after it holds something."""
    earlier = folder / _EARLIER
    if not earlier.is_dir():
        return False
    is_empty = not any(path.stat().st_size for path in stretch_files(folder))
    if is_empty:
        for path in _own_entries(folder):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in earlier.iterdir():
            path.rename(folder / path.name)
    shutil.rmtree(earlier)
    return is_empty


def _why_nothing(found: Recording) -> str:
    if found.faults:
        return "The warnings above say why."
    if found.names:
        return f"The program opened {', '.join(map(found.name_of, found.names))}, but completed no run."
    return (
        "The program opened no session through the Python package onnxruntime. It may call the runtime from C++ "
        "(as sherpa-onnx and onnxruntime-genai do), run in a container, or be started with python -I, -E or -S. "
        "Save its inputs as .npz files, or write a --reader."
    )


def describe_recording(folder: Path) -> InspectedRecording:
    found = read_recording(folder)
    models = [_describe_model(found, model) for model in found.names if found.calls_of(model)]
    size = sum(stretch.path.stat().st_size for stretch in found.stretches)
    return InspectedRecording(
        str(folder), found.version, found.is_complete, found.limit, size, layout.BYTES_A_MODEL, models, found.faults
    )


def _describe_model(found: Recording, model: str) -> RecordedModel:
    calls = found.calls_of(model)
    inputs = []
    for name, first in calls[0].inputs.items():
        shapes = {call.inputs[name].shape for call in calls if name in call.inputs}
        sizes = [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=False)]
        inputs.append(Port(name, first.dtype.name, sizes))
    links = {(name, each.link.model): each.link for call in calls for name, each in call.inputs.items() if each.link}
    return RecordedModel(
        found.name_of(model),
        model,
        len(calls),
        sum(any(call.model == model for call in stretch.calls) for stretch in found.stretches),
        inputs,
        {name: link.output for (name, maker), link in links.items() if maker == model},
        {name: f"{link.output} of {found.name_of(maker)}" for (name, maker), link in links.items() if maker != model},
    )
