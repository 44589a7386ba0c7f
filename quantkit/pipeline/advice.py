"""After a missed gate, this module names the options to try. Each is one that the run would accept and act on."""

from quantkit.algorithms.reconstruction.choice import HighEffort
from quantkit.backend.plan.scheme import BLOCK_SIZES
from quantkit.pipeline.state import State
from quantkit.report.verdict import Verdict


def remedy_for_missed_gates(verdict: Verdict, state: State) -> str:
    """Name the most promising options that this run has not used yet, from the one that costs least."""
    config = state.config
    if any(gate.cause for gate in verdict.gates):
        return "Use a gate that these outputs allow, or judge them with --task or --metric"
    if state.scheme.kind == "float16":
        return "Try --exclude for the nodes that lose most, which `quantkit compare --layers` ranks, or a looser gate"
    if config.max_float is not None:
        return "Try a larger --max-float" if config.max_float < 100 else "Try a looser gate, or more samples"
    if config.chooses_scheme and config.plan:
        return "Leave --plan out, to choose again"
    if config.search or config.chooses_scheme:
        return "That is the closest that the search came. Try a looser gate, or more samples"
    search = "--search in place of --plan" if config.plan else "--search"
    *first, last = [*_better_ranges(state), *_better_fitting(state), *_finer_weights(state), search]
    return f"Try {', '.join(first)}, or {last}" if first else f"Try {last}"


def _better_ranges(state: State) -> list[str]:
    """Advise the default range method, if another chose the ranges."""
    method = state.config.ranges.method_name
    # A table and training leave no method to choose, and with the range search skipped, auto is minmax.
    if method in (None, "auto") or not state.scheme.searches_ranges or not state.has_calibrated_layers:
        return []
    return ["--method auto with no --percentile" if method == "percentile" else "--method auto"]


def _better_fitting(state: State) -> list[str]:
    """Advise real samples where there were none and a layer could use them, or else high effort where it can act."""
    config = state.config
    if config.ranges.stored:
        # Neither --data nor --effort high can be added to --calibration.
        is_from_random_data = not config.ranges.are_from_real_data
        return ["a --calibration made from real samples"] if is_from_random_data else []
    if not state.workload.data.is_real:
        uses_samples = state.has_calibrated_layers or any(plan.fitted_on_rows() for plan in state.plans)
        return ["--data with samples like those of real use"] if uses_samples else []
    # A plan says itself how its weights are rounded.
    can_add_effort = config.effort != "high" and config.plan is None
    return ["--effort high"] if can_add_effort and HighEffort().why_not(state) is None else []


def _finer_weights(state: State) -> list[str]:
    """Advise more scales or more bits for the weights, where the options gave them fewer than they could have."""
    scheme = state.scheme
    advice = []
    # A target that limits per-channel scales may be the very cause of there being one for each tensor.
    if not scheme.per_channel and scheme.target.per_channel_ops is None:
        advice.append("--per-channel")
    if scheme.weight_type == "int4":
        if scheme.block_size > min(BLOCK_SIZES):
            advice.append("a smaller --block-size")
        advice.append("--weight-type int8")
    return advice
