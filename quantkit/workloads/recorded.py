"""This workload draws samples from a recording of a program, and judges each model as the program used it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Literal

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, track
from quantkit.core.types import Feed, Outputs, Runner, Sample
from quantkit.data.config import DataConfig, SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.preprocessing import Preprocessing
from quantkit.data.recording import CallSequence, RecordedCall, Recording
from quantkit.data.samples import Item, limited
from quantkit.evaluate.comparison import Comparison
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import UNGATED_SAMPLES, Evaluator, open_evaluator, recognise, require_measurable
from quantkit.evaluate.parts import PartsEvaluator, open_each, outputs_of, part_sample
from quantkit.evaluate.ranked_rows import Ranking, find_rankings
from quantkit.evaluate.reference import Reference
from quantkit.files.spool import Spool
from quantkit.numerics.subsampling import even_indices, evenly
from quantkit.options.catalog import Shapes
from quantkit.options.declaration import warn_of_no_effect
from quantkit.passes.fusion.trials import Trial
from quantkit.report.verdict import Check, PartAccuracy
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle, facts_of
from quantkit.workloads.chains import Chain, find_chains, is_decoder
from quantkit.workloads.generation.generator import Generator
from quantkit.workloads.generation.trials import decoder_trials
from quantkit.workloads.replay import Replay, final_outputs, output_prefix
from quantkit.workloads.sequences import CALLS, SequenceLoader, Sequences, models_of
from quantkit.workloads.workload import Harness, OpenPart, Phase, Workload

# Each part is calibrated on at most this many feeds, which bounds their room on disk.
_MOST_FEEDS = 1024
# About this many calls at most are replayed to get those feeds, which bounds the time.
_MOST_CALLS = 8192
# Timing takes turns among this many call sequences, so that no single one decides it.
_TIMED_SEQUENCES = 4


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
        self._answers = final_outputs(calls)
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
        return [Replay(self._parts, self._answers, cache(open_part), ranked)]

    @cached_property
    def _rankings(self) -> list[Ranking]:
        """Return the groups of outputs whose rows a part sorts by score, under the names that a replay gives them."""
        rankings = []
        for name in self._parts.values():
            prefix = output_prefix(name, self._answers)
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
        replay = Replay(self._parts, self._answers, cache(open_part))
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
        replay = Replay(self._parts, self._answers, cache(self.loaded_float))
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
