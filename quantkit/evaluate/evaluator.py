"""Everything that a model is held against: float's outputs, the task, the labels and the gates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.core.options import JudgeOptions
from quantkit.core.types import Runner
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.facts import ModelFacts
from quantkit.evaluate.comparison import Comparison, Labels
from quantkit.evaluate.diagnosis import fault_of_the_data, signs_of_ruin
from quantkit.evaluate.gates import hold_to_gates, is_gated, warn_of_weak_gates
from quantkit.evaluate.labels import open_labels, read_vocabulary, user_metric
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.tasks.choose import choose_task, postprocessed_task
from quantkit.evaluate.tasks.task import Evidence, Task
from quantkit.report.verdict import Basis, Sides, Verdict
from quantkit.report.wording import gate_failures

UNGATED_SAMPLES = 8
_EVIDENCE_SAMPLES = 4
# For the float outputs that a search compares with again and again.
SEARCH_MEMORY = 256 << 20


@dataclass
class Evaluator:
    reference: Reference
    options: JudgeOptions
    task: Task | None = None
    labels: Labels | None = None
    # Whether the samples are among those that the model is fitted on.
    fitted_on: bool = False
    is_sampled: bool = False

    @property
    def dataset(self) -> Dataset:
        return self.reference.dataset

    def on(self, dataset: Dataset, options: JudgeOptions | None = None) -> "Evaluator":
        """The same task on samples that the model is fitted on, which have no labels."""
        return Evaluator(
            Reference(self.reference.open_float, dataset, SEARCH_MEMORY), options or {}, self.task, None, True
        )

    def compare(self, runner: Runner) -> Comparison:
        comparison = Comparison(self.task, self.labels)
        for each in self.reference.beside(runner):
            comparison.add(*each)
        return comparison

    def verdict(self, runner: Runner, comparison: Comparison | None = None, simulated: bool = False) -> Verdict:
        """Its failures are the missed gates; whether ruin is one is for the command to say."""
        comparison = comparison or self.compare(runner)
        check = comparison.check(
            Basis.SAMPLED if self.is_sampled else Basis.REAL if self.dataset.real else Basis.RANDOM
        )
        check = replace(check, simulated=simulated, fitted_on=self.fitted_on)
        verdict = Verdict(check, comparison.accuracy(), ruined=signs_of_ruin(check) if self.dataset.real else [])
        if "metric" in self.options:
            metrics = Sides[Mapping[str, float]](
                self._float_metric, user_metric(self.options["metric"], runner, self.dataset)
            )
            verdict = replace(verdict, metrics=metrics)
        gates = hold_to_gates(verdict, self.options)
        warn_of_weak_gates(check, gates)
        if fault := fault_of_the_data(verdict):
            warn(f"{fault}.")
        return replace(verdict, gates=gates, failures=gate_failures(gates), remedy=fault)

    @cached_property
    def _float_metric(self) -> Mapping[str, float]:
        return user_metric(self.options["metric"], self.reference.open_float(), self.dataset)


def needs_real_samples(options: JudgeOptions) -> bool:
    return is_gated(options) or "labels" in options


def open_evaluator(
    reference: Reference, model: ModelFacts, options: JudgeOptions, fitted_on: bool = False
) -> Evaluator:
    """Fails now, before any work, if a gate could never be measured."""
    dataset = reference.dataset
    if not dataset.real:
        return Evaluator(reference, options)
    reference.first()
    some = feeds(dataset.spread(_EVIDENCE_SAMPLES).samples)
    runs = [(feed, reference.outputs(sample, feed)) for sample, feed in list(some) or [reference.first()]]
    reference.release()
    evidence = Evidence(runs, model.metadata, model.settings("config.json"), read_vocabulary(options, model))
    asked, labelled = options.get("task", "auto"), "labels" in options or bool(dataset.texts and dataset.texts.labels)
    with np.errstate(all="ignore"):
        if "postprocess" in options:
            task: Task | None = postprocessed_task(evidence, asked, options["postprocess"])
        else:
            task = choose_task(
                evidence,
                asked,
                bool(options.keys() & {"labels", "min_agreement", "max_kl"}) or (labelled and "max_drop" in options),
            )
    evaluator = Evaluator(reference, options, task, open_labels(task, evidence, dataset, options), fitted_on)
    require_measurable(evaluator)
    return evaluator


def require_measurable(evaluator: Evaluator) -> None:
    options, task = evaluator.options, evaluator.task
    if "min_agreement" in options and task is None:
        raise UsageError(
            "--min-agreement needs a task, and this model's outputs show none. Name it with --task, or use --min-sqnr."
        )
    if "max_kl" in options and not (task and task.has_distributions):
        raise UsageError(
            "--max-kl needs probabilities of classes or tokens, which this model's task has not. "
            "Check --task, or use --min-agreement."
        )
    if "max_drop" in options and not (evaluator.labels or "metric" in options):
        raise UsageError("--max-drop needs a score to fall. Pass --labels, a table with labels, or --metric.")
