"""Replay a recording of a program, with each model's state fed back and its parts feeding each other."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, track
from quantkit.core.types import Array, Feed, Outputs, Runner, Sample
from quantkit.data.config import DataConfig, SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.preprocessing import Preprocessing
from quantkit.data.recording import CallSequence, RecordedCall, RecordedInput, Recording
from quantkit.data.samples import Item, limited
from quantkit.evaluate.comparison import Comparison
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import UNGATED_SAMPLES, Evaluator, open_evaluator, recognise, require_measurable
from quantkit.evaluate.parts import PartsEvaluator, open_each, output_name, outputs_of, part_sample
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
from quantkit.report.verdict import Check, PartAccuracy
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle, facts_of
from quantkit.workloads.chains import Chain, find_chains, is_decoder
from quantkit.workloads.generation.generator import Generator
from quantkit.workloads.generation.trials import decoder_trials
from quantkit.workloads.sequences import CALLS, SequenceLoader, Sequences, models_of
from quantkit.workloads.workload import Harness, OpenPart, Phase, Workload

# Each part is calibrated on at most this many feeds, which bounds their room on disk.
_MOST_FEEDS = 1024
# About this many calls at most are replayed to get those feeds, which bounds the time.
_MOST_CALLS = 8192
# Timing takes turns among this many call sequences, so that no single one decides it.
_TIMED_SEQUENCES = 4

# A model's output is identified by the model's digest and the output's name.
_ModelOutput = tuple[str, str]
# One call's output is identified by the call's index in its sequence and the output's name.
_CallOutput = tuple[int | None, str]


class Recorded(Workload):
    """This workload runs the parts as a recorded program did. Each sample is one sequence of linked calls."""

    is_one_run = False
    bench_runs = (10, 1)

    def __init__(self, bundle: Bundle, runtime: Runtime, data: DataConfig, recordings: Sequence[Recording]) -> None:
        super().__init__(bundle, runtime, data)
        self._recordings = {recording.path: recording for recording in recordings}
        self._parts = {part.digest(): name for name, part in reversed(bundle.parts.items())}
        calls: list[RecordedCall] = []
        for recording in recordings:
            for model in self._parts:
                calls += recording.calls_of(model)
        self._answers = _final_outputs(calls)
        self.feeds_back = any(map(_reads_own_output, calls))
        ran = {self._parts[call.model] for call in calls}
        self._idle = [name for name in bundle.parts if name not in ran]
        answering = {self._parts[model] for model, _ in self._answers}
        self._answering = [name for name in bundle.parts if name in answering]
        if self._idle:
            note(f"The program never ran {', '.join(self._idle)}, so that is quantized with no data, and only loaded.")

    def runners(self, open_part: OpenPart) -> list[Runner]:
        ranked: set[str] = set()
        for ranking in self._rankings:
            ranked.update(ranking.outputs, ranking.derived)
        return [_Replay(self._parts, self._answers, cache(open_part), ranked)]

    @cached_property
    def _rankings(self) -> list[Ranking]:
        """Return the groups of outputs whose rows a part sorts by score, under the names that a replay gives them."""
        rankings = []
        for name in self._parts.values():
            prefix = _output_prefix(name, self._answers)
            for ranking in find_rankings(self.bundle.parts[name].model):
                rankings.append(ranking.prefixed(prefix))
        return rankings

    def harness(self, part: str, samples: Dataset, fed: Dataset, count: int) -> Harness:
        """Try a part on whole call sequences, with the other parts in float. An error may show only in later calls."""
        open_float = cache(self.open_float)
        sequences = []
        for _, feed in feeds(samples.samples):
            if any(self._parts.get(call.model) == part for call in feed[CALLS]):
                sequences.append(feed)

        def run(runner: Runner, feed: Feed) -> Outputs:
            return self.runner(lambda name: runner if name == part else open_float(name)).run(feed)

        return Harness(evenly(sequences, count), run)

    def open_samples(self, data: DataConfig, preprocessing: Preprocessing | None = None) -> Dataset | None:
        """Return a sample for each recorded call sequence. Data other than a recording is refused."""
        if not data.is_given:
            return None
        if data.path not in self._recordings:
            raise UsageError(
                "Other samples do not show how its state or its parts are fed. "
                "Pass recordings as both --data and --eval-data."
            )
        sequences = self._sequences_in(self._recordings[data.path])
        # A calibration file stores a hash of these names, and shards merge only if it is the same in all.
        items = [Item(f"stretch {number}", SequenceLoader(sequence)) for number, sequence in enumerate(sequences)]
        chosen = limited(items, data.limit, data.seed)
        samples = [Sample(index, (item.name,), item.load) for index, item in enumerate(chosen)]
        return Sequences(samples, kind=SampleKind.RECORDED, unit="call sequence")

    def affordable(self, samples: Dataset) -> Dataset:
        """Keep as many call sequences as hold about `_MOST_CALLS` calls, going by their mean length."""
        sequences: list[CallSequence] = []
        for recording in self._recordings.values():
            sequences += self._sequences_in(recording)
        call_count = sum(len(sequence.calls) for sequence in sequences)
        return samples.subsample(max(len(sequences) * _MOST_CALLS // call_count, 1))

    def timed_feeds(self, samples: Dataset) -> list[Feed]:
        """Return a call sequence of each set of parts, or a few where the program runs that set more often."""
        by_models: defaultdict[frozenset[str], list[Feed]] = defaultdict(list)
        counts: Counter[frozenset[str]] = Counter()
        for _, feed in feeds(samples.samples):
            models = frozenset(call.model for call in feed[CALLS])
            counts[models] += 1
            if len(by_models[models]) < _TIMED_SEQUENCES:
                by_models[models].append(feed)
        rarest = min(counts.values())
        timed = []
        for models, sequences in by_models.items():
            timed += sequences[: round(counts[models] / rarest)]
        return timed

    def _sequences_in(self, recording: Recording) -> list[CallSequence]:
        """Return the recording's call sequences that run at least one part of this model."""
        sequences = []
        for sequence in recording.sequences:
            if any(call.model in self._parts for call in sequence.calls):
                sequences.append(sequence)
        return sequences

    def synthetic_samples(
        self, open_part: OpenPart, shapes: Shapes, to_fit: bool, varied: bool = False
    ) -> tuple[Dataset | None, Dataset]:
        """Return the first recording to check on, since random inputs cannot show how the parts are linked."""
        samples = self.open_samples(replace(self.data, data=next(iter(self._recordings)), random=None))
        assert samples is not None
        return None, self.affordable(samples)

    def trials(self, part: str) -> Iterator[Trial]:
        """Return a decoder's trials for a decoder of a known layout, and random inputs for any other part."""
        model = self.bundle.parts[part].model
        # The masks and caches of a decoder must fit together, if it is of a known kind.
        with suppress(QuantkitError):
            is_lone_decoder = is_decoder(self.bundle.parts[part])
            chains = [Chain(None, part, part)] if is_lone_decoder else find_chains(self.bundle)
            for chain in chains:
                if part in (chain.first_step, chain.later_steps):
                    return decoder_trials(Generator(self.bundle, chain, self.open_float), part, model)
        return super().trials(part)

    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        """Return the inputs of evenly spaced calls of each part, with the states that the float model had then."""
        totals: Counter[str] = Counter()
        for _, sample in feeds(samples.samples):
            totals.update(call.model for call in sample[CALLS])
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
        datasets = {}
        for name, part_loads in loads.items():
            datasets[name] = Dataset([Sample(index, (f"call {index}",), load) for index, load in enumerate(part_loads)])
        return datasets

    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        reference = Reference(lambda: self.runner(self.open_float), samples, runtime=self.runtime)
        if len(self._answering) == 1:
            return open_evaluator(reference, facts_of(self.bundle.parts[self._answering[0]]), config, self._rankings)
        return self._parts_evaluator(reference, samples, config)

    def _parts_evaluator(self, reference: Reference, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        """Return an evaluator that judges each part which gives answers by that part's own task."""
        whole = self.runner(self.open_float)
        own_samples = {name: self._samples_of(name, samples) for name in self._answering}

        def open_one(name: str, own_config: EvaluationConfig) -> Evaluator:
            part = self.bundle.parts[name]
            own = Reference(partial(_PartOutputs, name, whole), own_samples[name], runtime=self.runtime)
            evaluator = recognise(own, facts_of(part), own_config, find_rankings(part.model))
            # The sessions of `whole` are not kept once the task is known.
            own.open_float = lambda: _PartOutputs(name, reference.runner)
            return evaluator

        checked = [name for name, own in own_samples.items() if own.samples]
        if not checked:
            return open_evaluator(reference, facts_of(self.entry), config, self._rankings)
        parts = open_each(checked, open_one, config)
        for name, own in own_samples.items():
            # A part with none of these samples may have some among those that a search judges on.
            rankings = find_rankings(self.bundle.parts[name].model)
            parts.setdefault(name, Evaluator(Reference(reference.open_float, own), config, rankings=rankings))
        evaluator = PartsEvaluator(
            reference,
            config,
            labels=next((part.labels for part in parts.values() if part.labels), None),
            has_answers=any(part.has_answers for part in parts.values()),
            parts=parts,
            part_feed=self._part_feed,
        )
        require_measurable(evaluator)
        return evaluator

    def _part_feed(self, part: str, feed: Feed) -> Feed:
        return _with_inputs_of(self.bundle.parts[part].digest(), feed)

    def _running(self, part: str, samples: Dataset) -> Dataset:
        """Return those of the samples that run a part."""
        model = self.bundle.parts[part].digest()
        return replace(samples, samples=[sample for sample in samples.samples if model in models_of(sample)])

    def _samples_of(self, part: str, samples: Dataset) -> Dataset:
        """Return those of the samples that run a part, as its task reads them."""
        own = [part_sample(part, sample, self._part_feed) for sample in self._running(part, samples).samples]
        return Dataset(own, kind=samples.kind, unit=samples.unit)

    def part_accuracies(self, check: Check, samples: Dataset, open_part: OpenPart) -> dict[str, PartAccuracy]:
        checks = check.parts if len(self._answering) > 1 else {self._answering[0]: check}
        accuracies = {}
        for name in self.bundle.parts:
            running = self._running(name, samples)
            if name in self._idle:
                accuracies[name] = PartAccuracy("never ran")
            elif name in checks and checks[name].outputs:
                accuracies[name] = _accuracy_of(checks[name], "answers")
            elif running.samples and name not in self._answering:
                accuracies[name] = _accuracy_of(self._check_alone(name, running, open_part(name)), "passed on")
            else:
                accuracies[name] = PartAccuracy("not checked")
        return accuracies

    def _check_alone(self, part: str, samples: Dataset, quantized: Runner) -> Check:
        """Compare all of a part's outputs with float's, on the inputs of its first call in a few of these samples."""
        replay = _Replay(self._parts, self._answers, cache(self.loaded_float))
        comparison = Comparison()
        for sample, feed in feeds(samples.subsample(UNGATED_SAMPLES).samples):
            for call, inputs, outputs in replay.calls(feed):
                if self._parts[call.model] == part:
                    comparison.add(sample, inputs, outputs, quantized.run(inputs))
                    break
        return comparison.check()

    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        if batch:
            warn_of_no_effect(["batch_size"], "a recording is replayed as it was made")
        assert samples is not None
        runner = self.runner(open_part)
        if len(self.bundle.parts) > 1:
            # Sequences that run different models cannot take turns, or the median would be that of one model.
            timed = self.timed_feeds(samples)
            return [Phase(None, [lambda: list(map(runner.run, timed))], count=len(timed), batch=1)]
        replays = [partial(runner.run, feed) for _, feed in feeds(samples.subsample(_TIMED_SEQUENCES).samples)]
        return [Phase(None, replays, count=1, batch=1)]


def _final_outputs(calls: Sequence[RecordedCall]) -> list[_ModelOutput]:
    """Return the outputs that the program asked for and fed to no later call, or all of them if there are none.

    An output that is fed to a later call counts through the outputs of that call.
    """
    passed_on = set()
    requested: dict[_ModelOutput, None] = {}
    for call in calls:
        for given in call.inputs.values():
            if given.link:
                passed_on.add((given.link.model, given.link.output))
        for output in call.outputs:
            requested[call.model, output] = None
    return [output for output in requested if output not in passed_on] or list(requested)


def _reads_own_output(call: RecordedCall) -> bool:
    """Return whether a call is fed an earlier output of the same model."""
    return any(given.link and given.link.model == call.model for given in call.inputs.values())


def _with_inputs_of(model: str, feed: Feed) -> Feed:
    """Add the inputs of a model's call to a sample, for its task to read. Several calls have no one set of inputs."""
    calls = [call for call in feed[CALLS] if call.model == model]
    if len(calls) != 1:
        return feed
    inputs = {name: given.array for name, given in calls[0].inputs.items() if given.array is not None}
    return inputs | feed


def _accuracy_of(check: Check, basis: Literal["answers", "passed on"]) -> PartAccuracy:
    return PartAccuracy(basis, check.task, check.samples, check.sqnr_db, check.agreement)


@dataclass(frozen=True)
class _PartOutputs:
    """This runner replays a whole call sequence, and returns the answers of one part."""

    part: str
    whole: Runner

    def run(self, feed: Feed) -> dict[str, Any]:
        return dict(outputs_of(self.part, self.whole.run(feed)))


@dataclass(frozen=True)
class _Replay:
    """A replay runs a call sequence. Where the program passed an output on, it passes on what it computed itself."""

    # This maps the digest of each float model to the name of its part.
    parts: Mapping[str, str]
    # These outputs are the result of a replay.
    answers: Sequence[_ModelOutput]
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
        values: dict[_ModelOutput, list[Any]] = defaultdict(list)
        for call, _, outputs in self.calls(feed):
            for name in call.outputs:
                if (call.model, name) in self.answers:
                    values[call.model, name].append(outputs[name])
        results = {}
        for model, name in self.answers:
            if (model, name) not in values:
                continue
            full_name = _output_prefix(self.parts[model], self.answers) + name
            per_call = values[model, name]
            results[full_name] = per_call if full_name in self.ranked else _joined(per_call)
        return results

    def timed_run(self, feed: Feed) -> TimedRun:
        """Return a replay of one call sequence for timing, with a description of its work."""
        replay = replace(self, open_part=lambda name: unseeded(self.open_part(name)))
        calls = sum(call.model in self.parts for call in feed[CALLS])
        return TimedRun(partial(replay.run, feed), f"a replay of {counted(calls, 'recorded call')}")


def _output_prefix(part: str, answers: Sequence[_ModelOutput]) -> str:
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
