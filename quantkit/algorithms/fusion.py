"""This algorithm fuses each part whose target has the operators for that. The passes are in `passes/fusion`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.targets import Target
from quantkit.core.events import note, track
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.data.dataset import Dataset, feeds
from quantkit.export.genai import genai_context_length, genai_refusal, has_grouped_attention
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import is_random
from quantkit.passes.fusion.fuse import Fused, fused, has_attention
from quantkit.passes.fusion.grouped_attention import GroupedAttention
from quantkit.passes.fusion.lowering import Lowering
from quantkit.passes.fusion.multi_head_attention import FastestOnCpu, MultiHeadAttention
from quantkit.passes.fusion.plain_attention import PlainAttention
from quantkit.passes.fusion.trials import FusionFailure, Trial
from quantkit.pipeline.protocol import RunAlgorithm
from quantkit.pipeline.state import Part, State
from quantkit.report.figures import counted


class Fusion(RunAlgorithm):
    """Fusion makes one operator of each attention, norm and GELU. A part that is not fused has its shapes folded."""

    name = "fuse"
    label = "Simplifying the graph"

    def why_not(self, state: State) -> str | None:
        # GenAI needs fused attention, so `apply` has to refuse a model that cannot get it.
        if state.config.loader == "genai":
            return None
        for part in state.parts.values():
            if _can_fuse(part.context) or part.base_with_fixed_sizes is not part.context.base:
                return None
        return "this run would fuse no attention, and fold no shape arithmetic"

    def apply(self, state: State) -> State:
        names: Iterable[str] = state.parts
        sample_feeds: Mapping[str, Dataset] = {}
        if any(_can_fuse(part.context) for part in state.parts.values()):
            sample_feeds = _feeds_in_a_sample(state)
            names = track(names, "Fusing", len(state.parts))
        parts = dict(state.parts)
        counts: Counter[str] = Counter()
        for name in names:
            part = parts[name]
            context = part.context
            trials = _trials(state, name, sample_feeds.get(name))
            if _needs_shared_cache(context, state):
                result = _fused_for_genai(context, list(trials), state)
            else:
                result = _fused(context, trials)
            if result and result.counts:
                parts[name] = Part(replace(context, base=result.model, is_fused=True))
                counts.update(result.counts)
            elif part.base_with_fixed_sizes is not context.base:
                parts[name] = Part(replace(context, base=part.base_with_fixed_sizes))
        return replace(state, parts=parts).reporting(fused=dict(counts))


def _can_fuse(context: ModelContext) -> bool:
    """Return whether the part has attention, and tokens that are scaled at run time or meet block-wise weights.

    Calibrated Q/DQ is left as it is: it is for other runtimes too, and on this one fusing does not make it faster.
    A GPU provider computes attention in floats whatever the weights are, so there it is always fused.
    """
    target = context.scheme.target
    if not (target.has_fused_operators or target.has_only_blocks) or is_random(context.base):
        return False
    if target.has_only_blocks:
        return has_attention(context.base)
    # A replayed plan fuses whatever the run that saved it did.
    assignments = [context.assignment.unplanned or context.assignment]
    # All the schemes that a run chooses from share one float model, and so one calibration.
    assignments += [alternative.assignment for alternative in context.alternatives.values()]
    for node, layer in find_layers(context.base).items():
        modes = {assignment.of(node).precision.mode for assignment in assignments}
        if layer.reads_tokens and modes & {Mode.DYNAMIC, Mode.BLOCKS}:
            return has_attention(context.base)
    return False


def _feeds_in_a_sample(state: State) -> Mapping[str, Dataset]:
    """Return what each part is fed in one of the user's samples, if there are any."""
    samples = state.config.given.data or state.config.given.evaluation
    if samples is None or not samples.real:
        return {}
    open_part = cache(state.open_float)
    return state.workload.part_feeds(state.workload.completed(samples.subsample(1), open_part), open_part)


def _trials(state: State, part: str, sample_feeds: Dataset | None) -> Iterator[Trial]:
    """Yield the inputs on which a fused part has to give the same outputs as the original."""
    yield from state.workload.trials(part)
    if not sample_feeds:
        return
    # A part may be called in several ways in one sample, as a decoder is in its first and its later steps.
    for _, feed in feeds(sample_feeds.subsample(2).samples):
        yield Trial("one of the samples", [feed], is_padded=_may_be_padded(feed))


def _may_be_padded(feed: Feed) -> bool:
    return "attention_mask" in feed and not feed["attention_mask"].all()


def _fused(context: ModelContext, trials: Iterable[Trial]) -> Fused | None:
    """Return the fused part, or None if it cannot be fused. A note says why a try failed."""
    if not _can_fuse(context):
        return None
    label = context.source.label
    try:
        result = fused(context.base, _lowering_for(context.scheme.target), trials, context.runtime)
    except FusionFailure as failure:
        note(f"{label} keeps the graph that it was exported with, because {failure}.")
        return None
    for reason, count in result.unfused_attention.items():
        note(f"{label} keeps {counted(count, 'attention layer')} unfused, because {reason}.")
    return result


def _lowering_for(target: Target) -> Lowering:
    if not target.has_only_blocks:
        return FastestOnCpu()
    return MultiHeadAttention() if target.trusts_fused_attention else PlainAttention()


def _needs_shared_cache(context: ModelContext, state: State) -> bool:
    """Return whether GenAI will load the part, and it lacks the attention that updates its cache in place."""
    has_shared_cache = any(node.op_type == "GroupQueryAttention" for node in context.base.graph)
    return state.config.loader == "genai" and not has_shared_cache


def _fused_for_genai(context: ModelContext, trials: list[Trial], state: State) -> Fused | None:
    """Return the part with grouped-query attention, or refuse the run.

    Where the provider cannot run that operator, the part gets the target's usual attention, whose cache grows. The
    grouped form is tried even then, because a match shows that GenAI can keep the cache.
    """
    bundle = state.workload.bundle
    if not _can_fuse(context):
        raise genai_refusal(bundle, "with these options quantkit does not fuse its attention")
    # GenAI pads in its own way.
    unpadded = (trial for trial in trials if not trial.is_padded)
    try:
        grouped = fused(context.base, GroupedAttention(genai_context_length(bundle)), unpadded, context.runtime)
    except FusionFailure as failure:
        raise genai_refusal(bundle, str(failure)) from failure
    return grouped if has_grouped_attention(context.scheme) else _fused(context, trials)
