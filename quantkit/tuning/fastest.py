"""--search: of the models that meet the gates, the one that ran fastest."""

from quantkit.core.events import note
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.runners import is_simulated
from quantkit.quantize.plan.precision import Reason
from quantkit.report.models import TradeOff
from quantkit.tuning.search import SAME_SPEED, Ladder, Trial
from quantkit.tuning.subject import Subject


def search_fastest(subject: Subject, evaluator: Evaluator) -> tuple[Trial, list[TradeOff]]:
    """If no model meets the gates, the one that came closest."""
    job = subject.job
    times = not is_simulated(job.scheme.target, job.runtime)
    if not times:
        note(f"{job.scheme.target.name} does not run here, so the search goes by an estimate of time.")
    ladder = Ladder(subject, evaluator, times)
    may_fit = job.scheme.is_static and subject.data is not None
    ladder.climb_with_fitting(ladder.rungs(Reason.PLAN, plain_float=False, may_fit=may_fit), may_fit)
    if met := [trial for trial in ladder.trials if trial.margin >= 0]:
        fastest = max(trial.speedup or 0 for trial in met)
        best = min(
            (trial for trial in met if (trial.speedup or 0) >= SAME_SPEED * fastest),
            key=lambda trial: trial.step.slowdown,
        )
    else:
        best = max(ladder.trials, key=lambda trial: trial.merit)
    seen = {(trial.step.slowdown, len(trial.step.choices), trial.is_fitted): trial for trial in (*ladder.trials, best)}
    return best, [_trade_off(seen[key], seen[key] is best) for key in sorted(seen)]


def _trade_off(trial: Trial, chosen: bool) -> TradeOff:
    agreement = trial.check.agreement.percent if trial.check.agreement else None
    return TradeOff(
        len(trial.step.choices),
        trial.is_fitted,
        trial.speedup,
        trial.check.sqnr_db,
        agreement,
        trial.margin >= 0,
        chosen,
    )
