"""Where several recorded models give answers, each is judged by a task of its own, and the worst stands for all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Feed, Outputs, Sample
from quantkit.data.dataset import Dataset
from quantkit.evaluate.comparison import Comparison
from quantkit.evaluate.config import EvaluationConfig, Gates
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.tasks.task import Task
from quantkit.report.verdict import Agreement, Basis, Check, OutputFigures, Score, Sides, Verdict

# Such a function takes the name of a part and a whole sample's feed, and returns a feed with that part's inputs.
PartFeed = Callable[[str, Feed], Feed]


def output_name(part: str, output: str) -> str:
    """Return the name that a part's output has among the outputs of all the parts."""
    return f"{part}: {output}"


def outputs_of(part: str, outputs: Outputs) -> Outputs:
    """Pick one part's outputs from those of all the parts, under the names that its model gives them."""
    prefix = output_name(part, "")
    return {name.removeprefix(prefix): output for name, output in outputs.items() if name.startswith(prefix)}


def part_sample(part: str, sample: Sample, part_feed: PartFeed) -> Sample:
    """Return a sample that loads as the part sees it."""
    return replace(sample, load=lambda: part_feed(part, sample.load() or {}))


@dataclass(kw_only=True)
class PartsEvaluator(Evaluator):
    """This evaluator runs whole samples, and hands each part's outputs to that part's own task."""

    parts: Mapping[str, Evaluator] = field(default_factory=dict)
    part_feed: PartFeed

    @property
    def tasks(self) -> list[Task]:
        return [part.task for part in self.parts.values() if part.task]

    def on(self, dataset: Dataset, gates: Gates | None = None) -> Evaluator:
        whole = super().on(dataset, gates)
        parts = {name: replace(part, labels=None) for name, part in self.parts.items()}
        return replace(self, **vars(whole), parts=parts)

    def new_comparison(self) -> Comparison:
        with_folds = bool(self.config.gates)
        parts = {}
        for name, part in self.parts.items():
            parts[name] = Comparison(part.task, part.labels, with_folds, part.rankings)
        return PartsComparison(parts, self.part_feed)


def open_each(
    names: Sequence[str], open_one: Callable[[str, EvaluationConfig], Evaluator], config: EvaluationConfig
) -> dict[str, Evaluator]:
    """Open an evaluator for each part. --task, --postprocess and --labels go to the parts that they suit."""
    unasked = replace(config, task="none" if config.task == "none" else "auto", postprocess=None, labels=None)
    parts = {name: open_one(name, unasked) for name in names}
    if config == unasked:
        return parts
    tasks = {name: part.task.name for name, part in parts.items() if part.task}
    with_asked_task = [name for name, task in tasks.items() if task == config.task]
    without_task = [name for name in names if name not in tasks]
    errors = []
    # The options go to the first of these groups in which any part takes them.
    for candidates in (with_asked_task, without_task, names):
        suited = {}
        for name in candidates:
            try:
                suited[name] = open_one(name, config)
            except QuantkitError as error:
                errors.append(error)
            # A set of labels, or the user's decoder, belongs to a single model.
            if suited and (config.labels or config.postprocess):
                break
        if suited:
            return parts | suited
    raise errors[0]


class PartsComparison(Comparison):
    """This comparison keeps one for each part, and joins their figures."""

    def __init__(self, parts: Mapping[str, Comparison], part_feed: PartFeed) -> None:
        super().__init__()
        self.parts = parts
        self._part_feed = part_feed

    def add(self, sample: Sample, feed: Feed, expected: Outputs, actual: Outputs) -> None:
        for name, comparison in self.parts.items():
            if own := outputs_of(name, expected):
                own_sample = part_sample(name, sample, self._part_feed)
                comparison.add(own_sample, self._part_feed(name, feed), own, outputs_of(name, actual))
        self._samples += 1
        self.names.update(sample.names)

    def check(self, kind: Basis = Basis.REAL) -> Check:
        checks = {name: part.check(kind) for name, part in self.parts.items() if part.names}
        joined = _joined(checks, kind)
        if not self.is_measurable:
            joined = replace(joined, sqnr_db=None, agreement=None, heads=())
        return replace(joined, samples=self._samples)

    def folds(self, with_accuracy: bool) -> list[Verdict]:
        by_part = {name: part.folds(with_accuracy) for name, part in self.parts.items() if part.names}
        verdicts = []
        # A fold without the worst part would have quite another figure, so each holds all the parts.
        for shares in zip(*by_part.values(), strict=False):
            checks = {name: share.check for name, share in zip(by_part, shares, strict=True)}
            accuracy = next((share.accuracy for share in shares if share.accuracy), None)
            verdicts.append(Verdict(_joined(checks, Basis.REAL), accuracy))
        return verdicts

    @property
    def is_measurable(self) -> bool:
        return self._samples > 0 and all(part.is_measurable for part in self.parts.values() if part.names)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        return next(filter(None, (part.accuracy() for part in self.parts.values())), None)


def _joined(checks: Mapping[str, Check], kind: Basis) -> Check:
    """Return a check with the outputs and the heads of all the parts, whose own figures are the worst of theirs."""
    outputs: list[OutputFigures] = []
    heads: list[Agreement] = []
    without_agreement: list[str] = []
    for name, check in checks.items():
        qualified = partial(output_name, name)
        outputs += [replace(output, name=qualified(output.name)) for output in check.outputs]
        judged = [output.name for output in check.outputs if output.name not in check.without_agreement]
        first_judged = judged[0] if judged else ""
        heads += [replace(head, output=qualified(head.output or first_judged)) for head in check.agreements]
        has_answers = check.agreements or any(output.answers for output in check.outputs)
        unjudged = check.without_agreement if has_answers else [output.name for output in check.outputs]
        without_agreement += map(qualified, unjudged)
    task, evidence = _joined_task(checks)
    return Check(
        kind,
        task=task,
        task_evidence=evidence,
        sqnr_db=min((check.sqnr_db for check in checks.values() if check.sqnr_db is not None), default=None),
        # A part that finds nothing comes first, so that no gate is met without it.
        agreement=min(heads, key=lambda head: -1 if head.percent is None else head.percent, default=None),
        outputs=outputs,
        heads=heads,
        without_agreement=without_agreement if len(without_agreement) < len(outputs) else [],
        parts=checks,
    )


def _joined_task(checks: Mapping[str, Check]) -> tuple[str, str | None]:
    """Return the one task that the parts have, or else "several", with the evidence for it."""
    with_task = {name: check for name, check in checks.items() if check.task_evidence}
    if not with_task:
        return "none", None
    if len({check.task for check in with_task.values()}) > 1:
        return "several", "each model has its own"
    name, check = next(iter(with_task.items()))
    return check.task, f"in {name}, {check.task_evidence}"
