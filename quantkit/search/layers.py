"""These steps change single layers of a model: to float where integers are slow, and to more precision for a gate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from quantkit.algorithms.mixed_precision.node_times import in_float_arithmetic, node_times, slower_in_integers
from quantkit.algorithms.mixed_precision.sensitivity import SensitivitySettings
from quantkit.algorithms.reconstruction.choice import SEARCH_SAMPLES
from quantkit.core.events import working_on
from quantkit.data.dataset import feeds
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.speed import is_slower
from quantkit.pipeline.state import State
from quantkit.runtime.providers import CPU
from quantkit.search.proposals import Proposal, SearchLimits, feeds_of_part, proposals_for
from quantkit.search.ranking import SAME_SPEED, Change, Trial, is_too_large, passes
from quantkit.search.trials import Trials

# Whoever sets a gate has asked for the time to be spent. A ranking on one sample would be mostly that sample's own.
_FOR_A_GATE = SearchLimits(
    SensitivitySettings(first_groups=32, most_runs=128, least_share=0.002, most_weights=1 << 28, with_tables=True),
    ranking_samples=2,
    most_builds=5,
    ends_in_float=True,
)
# With no gate, the whole command should take no more than three times as long as one scheme does.
_FOR_THE_DEFAULT_GATE = SearchLimits(
    SensitivitySettings(first_groups=12, most_runs=64, least_share=0.03, most_weights=1 << 25),
    ranking_samples=1,
    most_builds=3,
    ends_in_float=False,
)
# Each guess aims this many dB past the margin that is needed, since a near miss costs another build.
_OVERSHOOT_DB = 0.3
# Two proposals whose estimated times differ by less than this share are not worth telling apart.
_SAME_SLOWDOWN = 0.03
# Reconstruction is trusted to repeat this share of its gain on another proposal.
_REPEATED_GAIN = 0.9
# Reconstruction that gains less than this, in points or dB, is not tried again.
_LEAST_GAIN = 0.25
# Where less than this share of its first gain is left, it was mending what the fallbacks mend too.
_LASTING_GAIN = 0.5
# This bounds a margin, in dB, before it is turned into a power of noise.
_LARGEST_MARGIN = 60.0


def spare_slow_layers(trials: Trials, start: Trial) -> Trial:
    """Try float arithmetic for the layers that the profiler shows to be slower on integers. Return the faster trial."""
    state = trials.state_of(start)
    config = state.config
    if state.workload.runtime.provider != CPU or config.max_float is not None or config.has_fixed_precisions:
        return start
    choices = {}
    integer_layers = 0
    for name, part in state.parts.items():
        plan = part.replanned().draft.plan
        integer_layers += len(plan.integer_layers())
        part_samples = feeds_of_part(state, name, 1) if plan.integer_layers() else None
        if part_samples and part.built:
            _, feed = next(feeds(part_samples.samples))
            choices[name] = slower_in_integers(plan, node_times(part.context, plan, part.built, feed))
    proposal = Proposal(choices)
    if len(proposal.nodes) == integer_layers and "stored" in state.forms:
        # That is the model of weights only, which is tried as a scheme.
        return start
    fastest = _faster(trials, start, proposal)
    if fastest.lap and is_slower(fastest.lap.speed.median_ms) and "stored" not in state.forms:
        everywhere = {}
        for name, part in state.parts.items():
            plan = part.context.plan()
            everywhere[name] = in_float_arithmetic(plan, [layer.node for layer in plan.integer_layers()])
        fastest = _faster(trials, fastest, Proposal(everywhere))
    return fastest


def _faster(trials: Trials, start: Trial, proposal: Proposal) -> Trial:
    """Return the trial of the proposal if that is clearly faster, and else the start."""
    if not proposal.nodes:
        return start
    trial = _attempt(trials, start, proposal, reconstructed=False, is_start=True)
    return trial if SAME_SPEED * trial.speedup > start.speedup else start


def add_precision(trials: Trials, start: Trial) -> None:
    """Look for the cheapest change to a model that meets the gates. The results are left in `trials`.

    Reconstruction costs no speed but takes long, so it is tried only at the start and where it should just suffice.
    """
    state = trials.state_of(start)
    config = trials.config
    has_integer_layers = any(plan.integer_layers() for plan in state.replanned().plans)
    searches_for_a_gate = (config.search or config.chooses_scheme) and not trials.has_default_gates
    wants_reconstruction = config.effort == "high" or (searches_for_a_gate and has_integer_layers)
    may_reconstruct = state.samples.real is not None and wants_reconstruction
    reconstructed_start = None
    if may_reconstruct:
        reconstructed_start = _attempt(trials, start, Proposal({}), reconstructed=True)
        if reconstructed_start.is_accurate:
            return
    limits = _FOR_THE_DEFAULT_GATE if trials.has_default_gates else _FOR_A_GATE
    proposals = proposals_for(state, start.lap, limits, may_reconstruct)
    search = _ProposalSearch(trials, start, proposals, limits.most_builds)
    if reconstructed_start and search.meets_gates_by_reconstruction(reconstructed_start):
        return
    position = search.cheapest(needed_margin=0.0)
    if not search.plain(position).is_accurate and limits.ends_in_float and not search.is_too_costly(position):
        position = search.last
        search.plain(position)
    if config.effort == "high" and may_reconstruct and position:
        search.reconstructed(position)


class _ProposalSearch:
    """This searches a list of proposals of rising precision, and builds each of them at most once."""

    def __init__(self, trials: Trials, start: Trial, proposals: Sequence[Proposal], most_builds: int) -> None:
        self._trials = trials
        self._start = start
        self._proposals = proposals
        self._most_builds = most_builds
        self.last = len(proposals) - 1
        self._plain = {0: start} if trials.state_of(start).rounding == "default" else {}
        self._reconstructed: dict[int, Trial] = {}

    def plain(self, position: int) -> Trial:
        """Return the trial of a proposal with the default rounding."""
        if position not in self._plain:
            self._plain[position] = _attempt(self._trials, self._start, self._proposals[position], reconstructed=False)
        return self._plain[position]

    def reconstructed(self, position: int) -> Trial:
        """Return the trial of a proposal with its layers reconstructed."""
        if position not in self._reconstructed:
            self._reconstructed[position] = _attempt(
                self._trials, self._start, self._proposals[position], reconstructed=True
            )
        return self._reconstructed[position]

    def is_too_costly(self, position: int) -> bool:
        """Return whether more precision than this is of no use, since the model is already too large or too slow."""
        trial = self.plain(position)
        config = self._trials.config
        best = self._trials.best()
        is_beaten = passes(best, config) and trial.speedup < SAME_SPEED * best.speedup
        return is_too_large(trial, config) or is_beaten

    def cheapest(self, needed_margin: float) -> int:
        """Return the first position that was found to have this margin, or else the highest that was tried."""
        self.plain(0)
        for _ in range(self._most_builds):
            low, high = self._bracket(needed_margin)
            if low is None:
                break
            last_untried = self.last if high is None else high - 1
            if last_untried <= low or self.is_too_costly(low):
                break
            if high and self._proposals[high].slowdown - self._proposals[low + 1].slowdown < _SAME_SLOWDOWN:
                break
            self.plain(self._guess(low, high, needed_margin))
        low, high = self._bracket(needed_margin)
        return (low or 0) if high is None else high

    def meets_gates_by_reconstruction(self, reconstructed_start: Trial) -> bool:
        """Find the proposal that reconstruction should just carry over the gates, and return whether it does."""
        self._reconstructed[0] = reconstructed_start
        shortfall = -self.plain(0).margins.expected
        gain = self._gain(0) if math.isfinite(shortfall) else 0.0
        if gain <= _LEAST_GAIN:
            return False
        # Reconstruction removes a fixed amount of noise, which counts for more dB as the fallbacks remove the rest.
        removed_noise = _noise_power(-shortfall) - _noise_power(gain - shortfall)
        position = self.cheapest(needed_margin=decibels(1, 1 + _REPEATED_GAIN * removed_noise))
        if self._can_meet_gates(position):
            return True
        if self._gain(position) < _LASTING_GAIN * gain:
            return False
        # The estimate was too hopeful, so the second guess goes by the gain that was just measured.
        return self._can_meet_gates(self.cheapest(needed_margin=-self._gain(position)))

    def _can_meet_gates(self, position: int) -> bool:
        return self.plain(position).is_accurate or self.reconstructed(position).is_accurate

    def _gain(self, position: int) -> float:
        return self.reconstructed(position).margins.expected - self.plain(position).margins.expected

    def _bracket(self, needed_margin: float) -> tuple[int | None, int | None]:
        """Return the first position that is known to have this margin, and before it the last that is known not to."""
        enough = [position for position, trial in self._plain.items() if trial.margins.expected >= needed_margin]
        high = min(enough, default=None)
        low = max((position for position in self._plain if high is None or position < high), default=None)
        return low, high

    def _guess(self, low: int, high: int | None, needed_margin: float) -> int:
        """Return the position between these that should have the margin, if noise falls as the error is removed."""
        end = self.last if high is None else high - 1
        middle = (low + 1 + end) // 2
        low_margin = self.plain(low).margins.expected
        low_share = self._proposals[low].removed
        high_share = 1.0 if high is None else self._proposals[high].removed
        if not math.isfinite(low_margin) or high_share <= low_share:
            return middle
        low_noise = _noise_power(low_margin)
        high_noise = 0.0 if high is None else _noise_power(self.plain(high).margins.expected)
        wanted_noise = _noise_power(needed_margin + _OVERSHOOT_DB)
        fraction = (low_noise - wanted_noise) / (low_noise - high_noise or 1.0)
        if fraction >= 1:
            return middle
        wanted_share = low_share + fraction * (high_share - low_share)
        positions = range(low + 1, end + 1)
        return next((position for position in positions if self._proposals[position].removed >= wanted_share), end)


def _noise_power(margin: float) -> float:
    """Return the power of the noise at this margin, in multiples of what the gates allow."""
    bounded = min(max(margin, -_LARGEST_MARGIN), _LARGEST_MARGIN)
    return float(10 ** (-bounded / 10))


def _attempt(trials: Trials, start: Trial, proposal: Proposal, reconstructed: bool, is_start: bool = False) -> Trial:
    """Build and measure the model that a proposal makes of `start`."""
    nodes = list(dict.fromkeys([*start.change.nodes, *proposal.nodes]))
    change = Change(start, nodes, reconstructed, proposal.slowdown, proposal.float_macs)
    return trials.attempt(partial(_build, trials.state_of(start), proposal, reconstructed), change, is_start)


@working_on("Quantizing")
def _build(start: State, proposal: Proposal, reconstructed: bool) -> State:
    """Apply a proposal to a built state, and build it again, with or without layer-wise reconstruction."""
    changed = start.reassigned(proposal.choices)
    samples = start.samples.real
    if reconstructed and samples:
        if start.config.effort == "high":
            return changed.refitted(samples, "all")
        return changed.refitted(samples.subsample(SEARCH_SAMPLES), "fitted")
    if start.rounding != "default":
        # The start was reconstructed and this model is not to be, so none of its built parts can be reused.
        changed = replace(changed.unbuilt(), rounding="default").reporting(high_effort=None)
    return changed.built()
