"""A model that is used as a recording shows: with its state fed back, and its parts feeding each other."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, track
from quantkit.core.types import Array, Feed, Outputs, Runner, Sample
from quantkit.data.config import DataConfig, SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.recipe import Preprocessing
from quantkit.data.recording import CallSequence, RecordedCall, RecordedInput, Recording
from quantkit.data.samples import Item, limited
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import Evaluator, open_evaluator
from quantkit.evaluate.ranked_rows import Ranking, find_rankings
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import unseeded
from quantkit.evaluate.speed import TimedRun
from quantkit.files.spool import Spool
from quantkit.numerics.subsampling import even_indices, evenly
from quantkit.options.catalog import Shapes
from quantkit.options.declaration import warn_of_no_effect
from quantkit.passes.fusion.trials import Trial
from quantkit.report.figures import counted
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle, facts_of
from quantkit.workloads.chains import Chain, find_chains, is_decoder
from quantkit.workloads.generation.generator import Generator
from quantkit.workloads.generation.trials import decoder_trials
from quantkit.workloads.workload import Harness, OpenPart, Phase, Workload

# A sample's key for the calls that it stands for.
_CALLS = "quantkit.calls"
# The feeds of a part that are calibrated on, and the calls that are replayed to get them.
_MOST_FEEDS = 1024
_MOST_CALLS = 8192


class Recorded(Workload):
    is_one_run = False
    bench_runs = (10, 1)

    def __init__(self, bundle: Bundle, runtime: Runtime, data: DataConfig, recordings: Sequence[Recording]) -> None:
        super().__init__(bundle, runtime, data)
        self._recordings = {each.path: each for each in recordings}
        self._parts = {part.digest(): name for name, part in reversed(bundle.parts.items())}
        calls = [call for each in recordings for model in self._parts for call in each.calls_of(model)]
        links = {each.link for call in calls for each in call.inputs.values() if each.link}
        passed_on = {(link.model, link.output) for link in links}
        asked = dict.fromkeys((call.model, output) for call in calls for output in call.outputs)
        # What is only fed to a later call counts through that call's answers.
        self._answers = [key for key in asked if key not in passed_on] or list(asked)
        self.feeds_back = any(
            each.link and each.link.model == call.model for call in calls for each in call.inputs.values()
        )
        ran = {self._parts[call.model] for call in calls}
        if idle := [name for name in bundle.parts if name not in ran]:
            note(f"The program never ran {', '.join(idle)}, so that is quantized with no data, and only loaded.")

    def runners(self, open_part: OpenPart) -> list[Runner]:
        ranked = {name for ranking in self._rankings for name in (*ranking.outputs, *ranking.derived)}
        return [_Replay(self._parts, self._answers, cache(open_part), ranked)]

    @cached_property
    def _rankings(self) -> list[Ranking]:
        return [
            ranking.prefixed(_prefix(name, self._answers))
            for name in self._parts.values()
            for ranking in find_rankings(self.bundle.parts[name].model)
        ]

    def harness(self, part: str, samples: Dataset, fed: Dataset, count: int) -> Harness:
        """Whole stretches, with the other parts in float, since an error may show only in later calls."""
        open_float = cache(self.open_float)
        own = [
            feed
            for _, feed in feeds(samples.samples)
            if any(self._parts.get(call.model) == part for call in feed[_CALLS])
        ]

        def run(runner: Runner, feed: Feed) -> Outputs:
            return self.runner(lambda name: runner if name == part else open_float(name)).run(feed)

        return Harness(evenly(own, count), run)

    def open_samples(self, data: DataConfig, recipe: Preprocessing | None = None) -> Dataset | None:
        if not data.is_given:
            return None
        if data.path not in self._recordings:
            raise UsageError(
                "Other samples do not show how its state or its parts are fed. "
                "Pass recordings as both --data and --eval-data."
            )
        own = self._own_stretches(self._recordings[data.path])
        items = limited(
            [Item(f"stretch {number}", partial(_load, each)) for number, each in enumerate(own)], data.limit, data.seed
        )
        samples = [Sample(index, (item.name,), item.load) for index, item in enumerate(items)]
        return Dataset(samples, kind=SampleKind.RECORDED, unit="call sequence")

    def affordable(self, samples: Dataset) -> Dataset:
        own = [stretch for recording in self._recordings.values() for stretch in self._own_stretches(recording)]
        calls = sum(len(stretch.calls) for stretch in own)
        return samples.subsample(max(len(own) * _MOST_CALLS // calls, 1))

    def _own_stretches(self, recording: Recording) -> list[CallSequence]:
        return [each for each in recording.stretches if any(call.model in self._parts for call in each.calls)]

    def synthetic_samples(self, open_part: OpenPart, shapes: Shapes, to_fit: bool) -> tuple[Dataset | None, Dataset]:
        samples = self.open_samples(replace(self.data, data=next(iter(self._recordings)), random=None))
        assert samples is not None
        return None, self.affordable(samples)

    def trials(self, part: str) -> Iterator[Trial]:
        model = self.bundle.parts[part].model
        # The masks and caches of a decoder must fit together, if it is of a known kind.
        with suppress(QuantkitError):
            is_alone = is_decoder(self.bundle.parts[part])
            for chain in [Chain(None, part, part)] if is_alone else find_chains(self.bundle):
                if part in (chain.first_step, chain.later_steps):
                    return decoder_trials(Generator(self.bundle, chain, self.open_float), part, model)
        return super().trials(part)

    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        """Evenly spaced calls of each part, with the states that the float model had then."""
        totals = Counter(call.model for _, feed in feeds(samples.samples) for call in feed[_CALLS])
        wanted = {model: set(even_indices(total, _MOST_FEEDS)) for model, total in totals.items()}
        seen: Counter[str] = Counter()
        spool = Spool()
        loads: dict[str, list[Callable[[], Feed]]] = defaultdict(list)
        replay = _Replay(self._parts, self._answers, cache(open_part))
        for _, sample in feeds(track(samples.samples, "Replaying", len(samples.samples))):
            for call, feed, _ in replay.calls(sample):
                if seen[call.model] in wanted[call.model]:
                    loads[self._parts[call.model]].append(spool.put(feed, unchanging=True))
                seen[call.model] += 1
        return {
            name: Dataset([Sample(index, (f"call {index}",), load) for index, load in enumerate(own)])
            for name, own in loads.items()
        }

    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        reference = Reference(lambda: self.runner(self.open_float), samples, runtime=self.runtime)
        return open_evaluator(reference, facts_of(self.entry), config, self._rankings)

    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        if batch:
            warn_of_no_effect(["batch_size"], "a recording is replayed as it was made")
        assert samples is not None
        runner = self.runner(open_part)
        return [Phase(None, [partial(runner.run, feed) for _, feed in feeds(samples.subsample(4).samples)], 1, 1)]


def _load(stretch: CallSequence) -> Feed:
    calls = stretch.load()
    held = np.empty(len(calls), object)
    held[:] = calls
    return {_CALLS: held}


@dataclass(frozen=True)
class _Replay:
    """Runs a stretch. Where the program passed an output on, the output of these parts takes its place."""

    # By the hash of their float models.
    parts: Mapping[str, str]
    answers: Sequence[tuple[str, str]]
    open_part: OpenPart
    # The outputs whose calls are not joined, since each call ranks its own rows.
    ranked: Collection[str] = ()

    def calls(self, sample: Feed) -> Iterator[tuple[RecordedCall, Feed, Outputs]]:
        calls: Sequence[RecordedCall] = sample[_CALLS].tolist()
        last_use = {
            (each.link.call, each.link.output): place
            for place, call in enumerate(calls)
            for each in call.inputs.values()
            if each.link
        }
        held: dict[tuple[int | None, str], Array] = {}
        for place, call in enumerate(calls):
            if call.model in self.parts:
                feed = {name: _value(each, held) for name, each in call.inputs.items()}
                outputs = self.open_part(self.parts[call.model]).run(feed)
                held = {key: array for key, array in held.items() if last_use[key] > place}
                held |= {(place, name): array for name, array in outputs.items() if (place, name) in last_use}
                yield call, feed, outputs

    def run(self, feed: Feed) -> dict[str, Any]:
        found: dict[tuple[str, str], list[Any]] = defaultdict(list)
        for call, _, outputs in self.calls(feed):
            for name in (name for name in call.outputs if (call.model, name) in self.answers):
                found[call.model, name].append(outputs[name])
        named = {
            _prefix(self.parts[model], self.answers) + name: found[model, name]
            for model, name in self.answers
            if (model, name) in found
        }
        return {name: calls if name in self.ranked else _joined(calls) for name, calls in named.items()}

    def timed_run(self, feed: Feed) -> TimedRun:
        replay = replace(self, open_part=lambda name: unseeded(self.open_part(name)))
        calls = sum(call.model in self.parts for call in feed[_CALLS])
        return TimedRun(partial(replay.run, feed), f"a replay of {counted(calls, 'recorded call')}")


def _prefix(part: str, answers: Sequence[tuple[str, str]]) -> str:
    """Return what stands before the names of a part's outputs. It is empty where only one part gives answers."""
    return f"{part}: " if len({model for model, _ in answers}) > 1 else ""


def _value(given: RecordedInput, held: Mapping[tuple[int | None, str], Array]) -> Array:
    made = held.get((given.link.call, given.link.output)) if given.link else None
    if made is not None and made.size == math.prod(given.shape):
        return made.reshape(given.shape)
    # The program's other inputs were made for the recorded length.
    value = made if given.array is None else given.array
    assert value is not None
    return value


def _joined(outputs: list[Any]) -> Any:
    """One output of all the calls, as a batch where they are alike, or else as rows."""
    if all(isinstance(each, np.ndarray) for each in outputs):
        if len({each.shape[1:] for each in outputs}) == 1 and outputs[0].ndim != 3:
            return np.concatenate([np.atleast_1d(each) for each in outputs])
        if len(outputs) == 1 and outputs[0].shape[1] > 1:
            return outputs[0]
        if len({each.shape[-1:] for each in outputs}) == 1:
            return np.concatenate([each.reshape(math.prod(each.shape[:-1]), -1) for each in outputs])
    return outputs
