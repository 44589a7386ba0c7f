"""Replay a recording of a program, with each model's state fed back and its parts feeding each other."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.data.recording import RecordedCall, RecordedInput
from quantkit.evaluate.parts import output_name
from quantkit.evaluate.runners import unseeded
from quantkit.evaluate.speed import TimedRun
from quantkit.report.figures import counted
from quantkit.workloads.sequences import CALLS
from quantkit.workloads.workload import OpenPart

# A model's output is identified by the model's digest and the output's name.
ModelOutput = tuple[str, str]
# One call's output is identified by the call's index in its sequence and the output's name.
_CallOutput = tuple[int | None, str]


def final_outputs(calls: Sequence[RecordedCall]) -> list[ModelOutput]:
    """Return the outputs that the program asked for and fed to no later call, or all of them if there are none.

    An output that is fed to a later call counts through the outputs of that call.
    """
    passed_on = set()
    requested: dict[ModelOutput, None] = {}
    for call in calls:
        for given in call.inputs.values():
            if given.link:
                passed_on.add((given.link.model, given.link.output))
        for output in call.outputs:
            requested[call.model, output] = None
    return [output for output in requested if output not in passed_on] or list(requested)


@dataclass(frozen=True)
class Replay:
    """A replay runs a call sequence. Where the program passed an output on, it passes on what it computed itself."""

    # This maps the digest of each float model to the name of its part.
    parts: Mapping[str, str]
    # These outputs are the result of a replay.
    answers: Sequence[ModelOutput]
    open_part: OpenPart
    # The calls of these outputs are not joined, since each call ranks its own rows.
    ranked: Collection[str] = ()

    def calls(self, sample: Feed) -> Iterator[tuple[RecordedCall, Feed, Outputs]]:
        """Run each call of the model's parts in order, and yield it with its inputs and outputs."""
        calls: Sequence[RecordedCall] = sample[CALLS].tolist()
        last_reader: dict[_CallOutput, int] = {}
        for index, call in enumerate(calls):
            for given in call.inputs.values():
                if given.link:
                    last_reader[given.link.call, given.link.output] = index
        # An output is held only until the last call that reads it.
        held: dict[_CallOutput, Array] = {}
        for index, call in enumerate(calls):
            if call.model not in self.parts:
                continue
            feed = {name: _input_value(given, held) for name, given in call.inputs.items()}
            outputs = self.open_part(self.parts[call.model]).run(feed)
            held = {key: array for key, array in held.items() if last_reader[key] > index}
            held |= {(index, name): array for name, array in outputs.items() if (index, name) in last_reader}
            yield call, feed, outputs

    def run(self, feed: Feed) -> dict[str, Any]:
        """Replay a call sequence, and return each of its answers with the values from all the calls."""
        values: dict[ModelOutput, list[Any]] = defaultdict(list)
        for call, _, outputs in self.calls(feed):
            for name in call.outputs:
                if (call.model, name) in self.answers:
                    values[call.model, name].append(outputs[name])
        results = {}
        for model, name in self.answers:
            if (model, name) not in values:
                continue
            full_name = output_prefix(self.parts[model], self.answers) + name
            per_call = values[model, name]
            results[full_name] = per_call if full_name in self.ranked else _joined(per_call)
        return results

    def timed_run(self, feed: Feed) -> TimedRun:
        """Return a replay of one call sequence for timing, with a description of its work."""
        replay = replace(self, open_part=lambda name: unseeded(self.open_part(name)))
        calls = sum(call.model in self.parts for call in feed[CALLS])
        return TimedRun(partial(replay.run, feed), f"a replay of {counted(calls, 'recorded call')}")


def output_prefix(part: str, answers: Sequence[ModelOutput]) -> str:
    """Return what stands before the names of a part's outputs. It is empty where only one part gives answers."""
    return output_name(part, "") if len({model for model, _ in answers}) > 1 else ""


def _input_value(given: RecordedInput, held: Mapping[_CallOutput, Array]) -> Array:
    """Return the replayed output that this input was linked to, or else the input's recorded value."""
    replayed = held.get((given.link.call, given.link.output)) if given.link else None
    if replayed is not None and replayed.size == math.prod(given.shape):
        return replayed.reshape(given.shape)
    # An output of another size would not fit the program's other inputs, which were made for the recorded size.
    value = replayed if given.array is None else given.array
    assert value is not None
    return value


def _joined(outputs: list[Any]) -> Any:
    """Join one output's values from all the calls, as a batch or else as rows. What cannot be joined stays a list."""
    if not all(isinstance(output, np.ndarray) for output in outputs):
        return outputs
    are_alike = len({output.shape[1:] for output in outputs}) == 1
    # Rank 3 is taken for (batch, frames, features), where each frame is an answer of its own and so becomes a row.
    # That is an assumption from the usual layout of sequence models, since a recording does not name its axes.
    if are_alike and outputs[0].ndim != 3:
        return np.concatenate([np.atleast_1d(output) for output in outputs])
    if len(outputs) == 1 and outputs[0].shape[1] > 1:
        return outputs[0]
    have_same_width = len({output.shape[-1:] for output in outputs}) == 1
    if have_same_width:
        return np.concatenate([output.reshape(math.prod(output.shape[:-1]), -1) for output in outputs])
    return outputs
