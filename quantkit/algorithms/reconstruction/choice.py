"""These algorithms decide whether layer-wise reconstruction runs, and on which samples."""

from dataclasses import dataclass, replace

from quantkit.algorithms.reconstruction.layers import refit, refittable_layers
from quantkit.backend.plan.scheme import Scheme
from quantkit.core.errors import UsageError
from quantkit.core.events import note
from quantkit.evaluate.evaluator import closeness_db
from quantkit.evaluate.fidelity import decibels
from quantkit.options.declaration import warn_of_no_effect
from quantkit.pipeline.build import Builder, Reconstructor
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.protocol import BuildAlgorithm, RunAlgorithm
from quantkit.pipeline.state import State
from quantkit.report.models import EffortComparison
from quantkit.report.verdict import Check

# A search reconstructs several times, so it fits on fewer samples than high effort. Its plan replays on the same ones.
SEARCH_SAMPLES = 48


class Reconstruction(BuildAlgorithm):
    """Reconstruction fits each layer in turn to the float model's output, in any build that is given samples."""

    name = "reconstruct"

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return replace(builder, reconstructor=Reconstructor(refittable_layers, refit))


@dataclass(frozen=True)
class HighEffort(RunAlgorithm):
    """High effort reconstructs the layers, and keeps the result only if it beats the default on held-out samples."""

    name = "reconstruct"
    label = "Reconstructing the layers"
    # One sample in this many is held out, up to a limit, which leaves most of them to fit on.
    held_out_one_in: int = 8
    most_held_out: int = 16
    # On so few samples, two agreements or two KL divergences that lie closer than this differ by chance.
    significant_points: float = 3.0
    significant_kl_db: float = 1.0

    def is_wanted(self, config: PipelineConfig) -> bool:
        return config.plan is None and config.effort == "high"

    def why_not(self, state: State) -> str | None:
        data = state.samples.real
        if data is None or len(data.samples) < 2:
            return "it needs at least two samples, one of them to check on"
        if not any(refittable_layers(part.replanned().draft.plan) for part in state.parts.values()):
            return "no layer runs on integers, outside a subgraph, with weights of its own"
        return None

    def left_out(self, state: State, reason: str) -> State:
        warn_of_no_effect(["effort high"], reason)
        # The report names the effort that was asked for.
        return state.reporting(effort="high")

    def apply(self, state: State) -> State:
        default = state.built().reporting(effort="high")
        data = state.samples.real
        assert data is not None
        held_out_count = min(max(1, len(data.samples) // self.held_out_one_in), self.most_held_out)
        fit_on, held_out = data.split(held_out_count, state.workload.data.seed)
        fitted = default.refitted(fit_on, "high")
        evaluator = state.samples.evaluator.on(held_out)
        before = evaluator.compare(default.runner()).check()
        after = evaluator.compare(fitted.runner()).check()
        is_better = self._is_better(after, before)
        if not is_better:
            note("Fitting did no better than the default on held-out samples, so the default is kept.")
        comparison = EffortComparison(
            len(held_out.samples), closeness_db(before), closeness_db(after), "high" if is_better else "default"
        )
        # Whichever is kept, a saved plan says "high", so that replaying it makes the same comparison.
        kept = replace(fitted if is_better else default, rounding="high")
        return kept.reporting(high_effort=comparison)

    def _is_better(self, check: Check, other: Check) -> bool:
        """Compare by the task's own figure where the difference is significant, and otherwise by SQNR."""
        own = check.agreement
        theirs = other.agreement
        if own and theirs:
            if own.kl is not None:
                if theirs.kl is not None and abs(decibels(own.kl, theirs.kl)) > self.significant_kl_db:
                    return own.kl < theirs.kl
            elif own.percent and theirs.percent and abs(own.percent - theirs.percent) > self.significant_points:
                return own.percent > theirs.percent
        own_db = closeness_db(check)
        their_db = closeness_db(other)
        return own_db is None or their_db is None or own_db >= their_db


class PlannedReconstruction(RunAlgorithm):
    """A replayed plan reconstructs the layers as the run that saved it did."""

    name = "reconstruct"
    label = HighEffort.label

    def is_wanted(self, config: PipelineConfig) -> bool:
        return config.plan is not None

    def why_not(self, state: State) -> str | None:
        if state.rounding == "default":
            return "the plan says how weights are rounded"
        # With no real samples, `apply` has to refuse the run.
        if state.rounding == "high" and state.samples.real is not None:
            return HighEffort().why_not(state)
        return None

    def left_out(self, state: State, reason: str) -> State:
        if state.rounding == "high":
            return HighEffort().left_out(state, reason)
        if state.config.effort == "high":
            warn_of_no_effect(["effort high"], f'{reason}; set its "rounding" to "high"')
        return state

    def apply(self, state: State) -> State:
        data = state.samples.real
        if data is None:
            raise UsageError(
                f"{state.config.plan}: its weights are fitted on real samples. Pass the --data that made it."
            )
        if state.rounding == "high":
            return HighEffort().apply(state)
        fit_on = data if state.rounding == "all" else data.subsample(SEARCH_SAMPLES)
        return state.refitted(fit_on, state.rounding).reporting(effort=state.config.effort)
