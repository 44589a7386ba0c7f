"""The evaluator holds all that a model is judged by: float's outputs, the task, the labels and the gates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.core.types import Runner, Sample
from quantkit.data.annotated import Relevance
from quantkit.data.class_names import read_class_names
from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.facts import ModelFacts
from quantkit.evaluate.comparison import Comparison, Labels
from quantkit.evaluate.config import EvaluationConfig, Gates
from quantkit.evaluate.diagnosis import fault_of_the_data, is_ruin_in_doubt, signs_of_ruin
from quantkit.evaluate.fidelity import decibels, is_whole
from quantkit.evaluate.gates import hold_to_gates, warn_of_weak_gates
from quantkit.evaluate.labels import in_order, open_labels, read_vocabulary
from quantkit.evaluate.metric import user_metric
from quantkit.evaluate.ranked_rows import Ranking
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.tasks.audio import error_share
from quantkit.evaluate.tasks.choose import choose_task, postprocessed_task
from quantkit.evaluate.tasks.classify import needs_more_samples
from quantkit.evaluate.tasks.task import Evidence, Task
from quantkit.report.verdict import Basis, Check, Coverage, Sides, Verdict
from quantkit.report.wording import gate_failures

# With no gate to meet, a check only has to show gross damage, for which a few samples are enough.
UNGATED_SAMPLES = 8
# A choice between schemes has to tell apart models that are a dB or two from each other, which takes this many.
CHOOSING_SAMPLES = 24
# The task is recognised from the float model's outputs on this many samples.
_EVIDENCE_SAMPLES = 4
# A classifier of two classes gives this many samples the same one once in 30,000 times.
_MOST_EVIDENCE_SAMPLES = 16
# A search compares with the same float outputs again and again, so it may keep this many bytes of them.
SEARCH_MEMORY = 256 << 20


@dataclass
class Evaluator:
    """An evaluator judges any number of quantized models against one float model, on one set of samples."""

    reference: Reference
    config: EvaluationConfig
    task: Task | None = None
    labels: Labels | None = None
    # This is set if the model was calibrated on these samples.
    fitted_on: bool = False
    class_names: Sequence[str] = ()
    rankings: Sequence[Ranking] = ()
    # The dataset left these samples out. They are read if too few answers leave it open whether the model is ruined.
    reserve: Sequence[Sample] = ()
    # This is set if an output holds labels or ranked rows, whose agreement needs no task.
    has_answers: bool = False

    @property
    def dataset(self) -> Dataset:
        return self.reference.dataset

    @property
    def tasks(self) -> list[Task]:
        """Return the task of each model that is judged, where it has one."""
        return [self.task] if self.task else []

    def new_comparison(self) -> Comparison:
        return Comparison(self.task, self.labels, bool(self.config.gates), self.rankings)

    def on(self, dataset: Dataset, gates: Gates | None = None) -> "Evaluator":
        """Return an evaluator of the same task on calibration samples, with labels only where a ranking needs them."""
        reference = Reference(self.reference.open_float, dataset, SEARCH_MEMORY, self.reference.runtime)
        task = self.task
        labels = None
        if task and task.ranks_samples:
            if dataset.texts and dataset.texts.annotation_kind is Relevance:
                labels = dataset.texts.annotations.__getitem__
            else:
                # Without pairs of queries and passages, there is nothing to rank.
                task = None
        config = EvaluationConfig(gates=gates or Gates())
        return Evaluator(reference, config, task, labels, fitted_on=True, rankings=self.rankings)

    def compare(self, runner: Runner) -> Comparison:
        """Run a model beside float on the samples, and on the reserve too if they leave ruin in doubt."""
        comparison = self.new_comparison()
        for run in self.reference.beside(runner, self.dataset.samples):
            comparison.add(*run)
        if self.reserve and is_ruin_in_doubt(comparison.check()):
            for run in self.reference.beside(runner, self.reserve):
                comparison.add(*run)
        return comparison

    def verdict(self, runner: Runner, comparison: Comparison | None = None, simulated: bool = False) -> Verdict:
        """Judge a model. Only missed gates are failures here; the command decides whether ruin is one too."""
        comparison = comparison or self.compare(runner)
        check = comparison.check(self._basis())
        check = replace(check, simulated=simulated, fitted_on=self.fitted_on, coverage=self._coverage(comparison))
        verdict = Verdict(check, comparison.accuracy(), ruined=signs_of_ruin(check) if self.dataset.real else [])
        if self.config.metric and self.dataset.real:
            figures = user_metric(self.config.metric, runner, self.dataset, self.labels)
            verdict = replace(verdict, metrics=Sides[Mapping[str, float]](self._float_metric, figures))
        drops_on_labels = self.config.gates.max_drop is not None and not self.config.metric
        gates = hold_to_gates(verdict, self.config.gates, comparison.folds(drops_on_labels))
        warn_of_weak_gates(check, gates)
        if fault := fault_of_the_data(verdict):
            warn(f"{fault}.")
        return replace(verdict, gates=gates, failures=gate_failures(gates), remedy=fault)

    def _basis(self) -> Basis:
        if self.dataset.kind is SampleKind.SAMPLED:
            return Basis.SAMPLED
        return Basis.REAL if self.dataset.real else Basis.RANDOM

    def _coverage(self, comparison: Comparison) -> Coverage | None:
        """Return how much of the data was read, or None if no sample was left out and no text was cut short."""
        dataset = self.dataset
        read = len(comparison.names)
        from_reserve = len(comparison.names.difference(dataset.names))
        unread = dataset.left_out - from_reserve
        lengths = [length for name, length in dataset.cut_texts.items() if name in comparison.names]
        if not (unread or lengths):
            return None
        return Coverage(read, read + unread, dataset.unit, len(lengths), max(lengths, default=None))

    @cached_property
    def _float_metric(self) -> Mapping[str, float]:
        assert self.config.metric
        return user_metric(self.config.metric, self.reference.open_float(), self.dataset, self.labels)


def closeness_db(check: Check) -> float | None:
    """Return the figure by which models are ranked: the SQNR, or for audio the SQNR that its mel distance implies."""
    distance = check.agreement.mel_distance_db if check.agreement else None
    return check.sqnr_db if distance is None else decibels(1, error_share(distance))


def open_evaluator(
    reference: Reference, model: ModelFacts, config: EvaluationConfig, rankings: Sequence[Ranking]
) -> Evaluator:
    """Recognise the model's task and read the labels. Fail before any work if a gate could never be measured."""
    evaluator = recognise(reference, model, config, rankings)
    if reference.dataset.real:
        require_measurable(evaluator)
    return evaluator


def recognise(
    reference: Reference, model: ModelFacts, config: EvaluationConfig, rankings: Sequence[Ranking]
) -> Evaluator:
    """Return an evaluator with the task that the float model's outputs show, and with the labels for that."""
    dataset = reference.dataset
    if not dataset.real:
        return Evaluator(reference, config, rankings=rankings)
    first = reference.first()
    evidence_samples = list(feeds(dataset.subsample(_EVIDENCE_SAMPLES).samples)) or [first]
    runs = [(feed, reference.outputs(sample, feed)) for sample, feed in evidence_samples]
    vocabulary = read_vocabulary(config.vocabulary, model)
    label_names = read_class_names(Path(config.class_names)) if config.class_names else {}
    ranked_outputs: set[str] = set()
    for ranking in rankings:
        ranked_outputs.update(ranking.outputs)
    evidence = Evidence(
        runs,
        model.metadata,
        model.settings("config.json"),
        vocabulary,
        model.pooling(),
        model.sample_rate(),
        has_queries=bool(dataset.texts and dataset.texts.annotation_kind is Relevance),
        read_tokens=dataset.tokenizer.decode if dataset.tokenizer else None,
        ranked=ranked_outputs,
    )
    if config.task == "auto" and not config.postprocess:
        evidence = _with_enough_runs(evidence, reference, {sample.index for sample, _ in evidence_samples})
    reference.release()
    # transformers calls classes LABEL_0 and so on, where nobody has named them.
    if label_names and all(name.startswith("LABEL_") for name in evidence.class_names):
        evidence = replace(evidence, config={**evidence.config, "id2label": in_order(label_names)})
    with np.errstate(all="ignore"):
        if config.postprocess:
            task: Task | None = postprocessed_task(evidence, config.task, config.postprocess)
        elif config.task == "auto" and len({tuple(outputs) for _, outputs in runs}) > 1:
            # Samples with different outputs are calls for which a recorded program asked differently.
            task = None
        else:
            task = choose_task(evidence, config.task, _needs_a_task(config, dataset))
    labels = open_labels(task, evidence, dataset, config, model, label_names)
    evaluator = Evaluator(reference, config, task, labels, class_names=evidence.class_names, rankings=rankings)
    puts_out_labels = any(any(map(is_whole, outputs.values())) for _, outputs in runs)
    return replace(evaluator, has_answers=puts_out_labels or bool(rankings))


def _with_enough_runs(evidence: Evidence, reference: Reference, seen: set[int]) -> Evidence:
    """Run more samples while it is open whether the model is a classifier."""
    outputs_of_first = set(evidence.runs[0][1])
    if any(set(outputs) != outputs_of_first for _, outputs in evidence.runs):
        return evidence
    candidates = reference.dataset.subsample(_MOST_EVIDENCE_SAMPLES).samples
    unread = feeds([sample for sample in candidates if sample.index not in seen])
    with np.errstate(all="ignore"):
        while needs_more_samples(evidence) and (found := next(unread, None)):
            sample, feed = found
            outputs = reference.outputs(sample, feed)
            if set(outputs) == outputs_of_first:
                evidence = replace(evidence, runs=[*evidence.runs, (feed, outputs)])
    return evidence


def _needs_a_task(config: EvaluationConfig, dataset: Dataset) -> bool:
    """Return whether the labels or a gate can be measured only through a task."""
    gates = config.gates
    drops_on_a_table = gates.max_drop is not None and bool(dataset.texts and dataset.texts.labels)
    return bool(config.labels) or drops_on_a_table or gates.min_agreement is not None or gates.max_kl is not None


def require_measurable(evaluator: Evaluator) -> None:
    """Raise a UsageError if a gate is set whose figure this model and these samples cannot give."""
    gates = evaluator.config.gates
    heads: list[Task] = []
    for task in evaluator.tasks:
        heads += [task, *task.other_heads]
    if gates.min_agreement is not None and not heads and not evaluator.has_answers:
        raise UsageError(
            "--min-agreement needs a task, and this model's outputs show none. Name it with --task, or use --min-sqnr."
        )
    if gates.max_kl is not None and not any(head.has_distributions for head in heads):
        raise UsageError(
            "--max-kl needs probabilities of classes or tokens, which this model's task has not. "
            "Check --task, or use --min-agreement."
        )
    if gates.max_drop is not None and not (evaluator.labels or evaluator.config.metric):
        raise UsageError("--max-drop needs a score to fall. Pass --labels, a table with labels, or --metric.")
