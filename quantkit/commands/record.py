"""`quantkit record` keeps a sample of the inputs that a program feeds to ONNX Runtime."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantkit.commands.launch import NO_SESSION, hooked_python_path, require_no_hooks
from quantkit.commands.takes import adopt, is_current, new_take, remove_other_takes, remove_take, seal
from quantkit.core.errors import QuantkitError
from quantkit.core.events import note, warn
from quantkit.data.recording import Recording, is_recording, read_recording
from quantkit.options.catalog import StrPath
from quantkit.recorder import layout
from quantkit.recorder.start import start_recording
from quantkit.report.models import Port
from quantkit.report.recordings import InspectedRecording, RecordedModel


@dataclass
class Run:
    """Through this, the recorded block says how its program ended, and learns where its calls are kept."""

    # This is the output folder, unless the run failed and that still holds an earlier recording.
    kept_in: Path
    # The block sets this once the program has ended well.
    has_succeeded: bool = False


@contextmanager
def recording(output: StrPath, limit: int, in_this_process: bool) -> Iterator[Run]:
    """Record the Python processes that the block starts, by putting a `sitecustomize` on their PYTHONPATH."""
    require_no_hooks()
    run = Run(Path(output))
    with new_take(Path(output), limit) as begun, hooked_python_path() as paths, ExitStack() as stack:
        # The program may change its working folder.
        take = begun.absolute()
        stack.callback(_finish_take, take, limit, run)
        stack.enter_context(_environment({"PYTHONPATH": paths, layout.ENVIRONMENT: json.dumps([str(take), limit])}))
        if in_this_process:
            stack.callback(start_recording(take, limit).stop)
        yield run


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block, and restore them afterwards."""
    earlier = {key: os.environ[key] for key in values if key in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for key in values:
            os.environ.pop(key, None)
        os.environ.update(earlier)


def _finish_take(take: Path, limit: int, run: Run) -> None:
    """Seal this run's take. It replaces an earlier recording only if it holds calls and its program ended well."""
    output = run.kept_in
    if not is_recording(take):
        raise QuantkitError(f"{output}: was removed while the program ran. Record into a folder that it leaves alone.")
    seal(take, limit, run.has_succeeded)
    found = read_recording(take)
    for fault in found.faults:
        warn(f"Some calls were not recorded: {fault}.")
    if not found.sequences:
        warn(f"Nothing was recorded. {_why_nothing(found)}")
        if not is_current(take):
            remove_take(take)
            note(f"{output} still holds the earlier recording.")
        return
    if run.has_succeeded:
        adopt(take)
    elif not is_current(take):
        run.kept_in = output / take.name
        warn(
            f"The program failed or was stopped, so {output} still holds the earlier recording. "
            f"To use this run's calls, pass --data {run.kept_in}, which is kept until you record there again."
        )
    remove_other_takes(take)


def _why_nothing(found: Recording) -> str:
    """Explain to the user why a recording holds no calls."""
    if found.faults:
        return "The warnings above say why."
    if found.names:
        return f"The program opened {', '.join(map(found.name_of, found.names))}, but completed no run."
    return f"{NO_SESSION} Save its inputs as .npz files, or write a --reader."


def describe_recording(folder: Path) -> InspectedRecording:
    """Summarise a recording for the reports of `record` and `inspect`."""
    found = read_recording(folder)
    models = [_describe_model(found, model) for model in found.names if found.calls_of(model)]
    size = sum(sequence.path.stat().st_size for sequence in found.sequences)
    return InspectedRecording(
        str(folder), found.version, found.is_complete, found.limit, size, layout.BYTES_A_MODEL, models, found.faults
    )


def _describe_model(found: Recording, model: str) -> RecordedModel:
    """Count a model's recorded calls, and find its inputs' shapes and which of them were earlier outputs."""
    calls = found.calls_of(model)
    inputs = []
    for name, first in calls[0].inputs.items():
        shapes = {call.inputs[name].shape for call in calls if name in call.inputs}
        # A dimension that varied between the calls is reported as None.
        sizes = [seen[0] if len(set(seen)) == 1 else None for seen in zip(*shapes, strict=False)]
        inputs.append(Port(name, first.dtype.name, sizes))
    links = {}
    for call in calls:
        for name, recorded in call.inputs.items():
            if recorded.link:
                links[name, recorded.link.model] = recorded.link
    state = {}
    fed_by = {}
    for (name, producer), link in links.items():
        if producer == model:
            state[name] = link.output
        else:
            fed_by[name] = f"{link.output} of {found.name_of(producer)}"
    sequences = 0
    for sequence in found.sequences:
        if any(call.model == model for call in sequence.calls):
            sequences += 1
    return RecordedModel(found.name_of(model), model, len(calls), sequences, inputs, state, fed_by)
