"""--max-float: the first model on the way to float that meets the gates, within a share of the model's work."""

import glob
from collections.abc import Mapping

from quantkit.evaluate.evaluator import Evaluator
from quantkit.quantize.build import Built
from quantkit.quantize.plan.precision import Reason
from quantkit.report.models import Budget
from quantkit.tuning.search import Ladder
from quantkit.tuning.subject import Subject


def spend_budget(
    subject: Subject, evaluator: Evaluator, percent: float, may_fit: bool
) -> tuple[Mapping[str, Built], Budget]:
    ladder = Ladder(subject, evaluator, times=False)
    rungs = ladder.rungs(Reason.BUDGET, plain_float=True, may_fit=may_fit, most_macs=percent / 100)
    ladder.climb_with_fitting(rungs, may_fit)
    met = [trial for trial in ladder.trials if trial.margin >= 0]
    best = min(met, key=lambda trial: trial.step.slowdown) if met else max(ladder.trials, key=lambda trial: trial.merit)
    return best.built, Budget(percent, 100 * best.step.float_macs, list(map(_pattern, best.step.choices)))


def _pattern(name: str) -> str:
    """A character that cannot be printed cannot be pasted either, so a wildcard stands for it."""
    return "".join(each if each.isprintable() else "?" for each in glob.escape(name))
