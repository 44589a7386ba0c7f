"""Everything that a model is held against: float's outputs, the task, the labels and the gates."""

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

UNGATED_SAMPLES = 8
_EVIDENCE_SAMPLES = 4
# A classifier of two classes gives this many samples the same one once in 30,000 times.
_MOST_EVIDENCE_SAMPLES = 16
# For the float outputs that a search compares with again and again.
SEARCH_MEMORY = 256 << 20


@dataclass
class Evaluator:
    reference: Reference
    config: EvaluationConfig
    task: Task | None = None
    labels: Labels | None = None
    # Whether the samples are among those that the model is fitted on.
    fitted_on: bool = False
    class_names: Sequence[str] = ()
    rankings: Sequence[Ranking] = ()
    # Samples that the dataset left out, which are read if too few answers leave it open whether the model is ruined.
    reserve: Sequence[Sample] = ()

    @property
    def dataset(self) -> Dataset:
        return self.reference.dataset

    def on(self, dataset: Dataset, gates: Gates | None = None) -> "Evaluator":
        """The same task on samples that the model is fitted on, whose labels count only where a ranking needs them."""
        reference = Reference(self.reference.open_float, dataset, SEARCH_MEMORY, self.reference.runtime)
        task, labels = self.task, None
        if task and task.ranks_samples:
            has_pairs = dataset.texts and dataset.texts.annotation_kind is Relevance
            task, labels = (
                (task, dataset.texts.annotations.__getitem__) if dataset.texts and has_pairs else (None, None)
            )
        config = EvaluationConfig(gates=gates or Gates())
        return Evaluator(reference, config, task, labels, fitted_on=True, rankings=self.rankings)

    def compare(self, runner: Runner) -> Comparison:
        comparison = Comparison(self.task, self.labels, bool(self.config.gates), self.rankings)
        for each in self.reference.beside(runner, self.dataset.samples):
            comparison.add(*each)
        if self.reserve and is_ruin_in_doubt(comparison.check()):
            for each in self.reference.beside(runner, self.reserve):
                comparison.add(*each)
        return comparison

    def verdict(self, runner: Runner, comparison: Comparison | None = None, simulated: bool = False) -> Verdict:
        """Its failures are the missed gates; whether ruin is one is for the command to say."""
        comparison = comparison or self.compare(runner)
        check = comparison.check(
            Basis.SAMPLED
            if self.dataset.kind is SampleKind.SAMPLED
            else Basis.REAL
            if self.dataset.real
            else Basis.RANDOM
        )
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

    def _coverage(self, comparison: Comparison) -> Coverage | None:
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
    """The one figure by which two models are ranked: the SQNR, or for sound what stands in for it."""
    distance = check.agreement.mel_distance_db if check.agreement else None
    return check.sqnr_db if distance is None else decibels(1, error_share(distance))


def open_evaluator(
    reference: Reference, model: ModelFacts, config: EvaluationConfig, rankings: Sequence[Ranking]
) -> Evaluator:
    """Fails now, before any work, if a gate could never be measured."""
    dataset = reference.dataset
    if not dataset.real:
        return Evaluator(reference, config, rankings=rankings)
    first = reference.first()
    some = list(feeds(dataset.subsample(_EVIDENCE_SAMPLES).samples)) or [first]
    runs = [(feed, reference.outputs(sample, feed)) for sample, feed in some]
    vocabulary = read_vocabulary(config.vocabulary, model)
    named = read_class_names(Path(config.class_names)) if config.class_names else {}
    evidence = Evidence(
        runs,
        model.metadata,
        model.settings("config.json"),
        vocabulary,
        model.pooling(),
        model.sample_rate(),
        has_queries=bool(dataset.texts and dataset.texts.annotation_kind is Relevance),
        read_tokens=dataset.tokenizer.decode if dataset.tokenizer else None,
        ranked={name for ranking in rankings for name in ranking.outputs},
    )
    if config.task == "auto" and not config.postprocess:
        evidence = _with_enough_runs(evidence, reference, {sample.index for sample, _ in some})
    reference.release()
    # transformers calls classes LABEL_0 and so on, where nobody has named them.
    if named and all(name.startswith("LABEL_") for name in evidence.class_names):
        evidence = replace(evidence, config={**evidence.config, "id2label": in_order(named)})
    with np.errstate(all="ignore"):
        if config.postprocess:
            task: Task | None = postprocessed_task(evidence, config.task, config.postprocess)
        elif config.task == "auto" and len({tuple(outputs) for _, outputs in runs}) > 1:
            task = None  # the parts of a recording each do a job of their own
        else:
            task = choose_task(evidence, config.task, _needs_a_task(config, dataset))
    labels = open_labels(task, evidence, dataset, config, model, named)
    evaluator = Evaluator(reference, config, task, labels, class_names=evidence.class_names, rankings=rankings)
    has_labels = any(is_whole(output) for _, outputs in runs for output in outputs.values())
    require_measurable(evaluator, has_answers=has_labels or bool(rankings))
    return evaluator


def _with_enough_runs(evidence: Evidence, reference: Reference, seen: set[int]) -> Evidence:
    """Run more samples while it is open whether the model is a classifier."""
    outputs_of_first = set(evidence.runs[0][1])
    if any(set(outputs) != outputs_of_first for _, outputs in evidence.runs):
        return evidence
    others = [each for each in reference.dataset.subsample(_MOST_EVIDENCE_SAMPLES).samples if each.index not in seen]
    unread = feeds(others)
    with np.errstate(all="ignore"):
        while needs_more_samples(evidence) and (found := next(unread, None)):
            sample, feed = found
            outputs = reference.outputs(sample, feed)
            if set(outputs) == outputs_of_first:
                evidence = replace(evidence, runs=[*evidence.runs, (feed, outputs)])
    return evidence


def _needs_a_task(config: EvaluationConfig, dataset: Dataset) -> bool:
    gates = config.gates
    drops_on_a_table = gates.max_drop is not None and bool(dataset.texts and dataset.texts.labels)
    return bool(config.labels) or drops_on_a_table or gates.min_agreement is not None or gates.max_kl is not None


def require_measurable(evaluator: Evaluator, has_answers: bool = False) -> None:
    """`has_answers` says that an output holds labels or ranked rows, which can agree with no task."""
    gates = evaluator.config.gates
    task = evaluator.task
    if gates.min_agreement is not None and task is None and not has_answers:
        raise UsageError(
            "--min-agreement needs a task, and this model's outputs show none. Name it with --task, or use --min-sqnr."
        )
    if gates.max_kl is not None and not (task and any(head.has_distributions for head in (task, *task.other_heads))):
        raise UsageError(
            "--max-kl needs probabilities of classes or tokens, which this model's task has not. "
            "Check --task, or use --min-agreement."
        )
    if gates.max_drop is not None and not (evaluator.labels or evaluator.config.metric):
        raise UsageError("--max-drop needs a score to fall. Pass --labels, a table with labels, or --metric.")
