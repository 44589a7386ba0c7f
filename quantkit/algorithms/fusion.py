"""The step that fuses each part, where its target has the operators for that."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from quantkit.backend.context import ModelContext
from quantkit.core.events import note, track
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.data.dataset import Dataset, feeds
from quantkit.export.loaders import genai_context_length, genai_refusal
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import is_random
from quantkit.passes.fusion.fuse import Fused, fused, has_attention, with_fixed_sizes
from quantkit.passes.fusion.grouped_attention import GroupedAttention
from quantkit.passes.fusion.standard_attention import StandardAttention
from quantkit.passes.fusion.trials import FusionFailure, Trial
from quantkit.pipeline.state import Part, State
from quantkit.report.figures import counted


def fuse(state: State) -> State:
    parts = dict(state.parts)
    counts: Counter[str] = Counter()
    is_slow = any(can_fuse(part.context) for part in parts.values())
    own_feeds = _feeds_in_a_sample(state) if is_slow else {}
    for name in track(state.parts, "Fusing", len(parts)) if is_slow else state.parts:
        context = parts[name].context
        trials = _trials(state, name, own_feeds.get(name))
        result = (
            _fused_for_genai(context, trials, state) if _needs_shared_cache(context, state) else _fused(context, trials)
        )
        base = result.model if result and result.counts else with_fixed_sizes(context.base)
        if base is not context.base:
            parts[name] = Part(replace(context, base=base, is_fused=bool(result and result.counts)))
        counts.update(result.counts if result else {})
    return replace(state, parts=parts).reporting(fused=dict(counts))


def can_fuse(context: ModelContext) -> bool:
    """Calibrated Q/DQ is for other runtimes too, and on this one fusing does not make it faster."""
    assignment = context.assignment.unplanned or context.assignment
    modes = {
        assignment.of(node).precision.mode for node, layer in find_layers(context.base).items() if layer.reads_tokens
    }
    is_open = context.scheme.target.has_fused_operators and not is_random(context.base)
    return is_open and bool(modes & {Mode.DYNAMIC, Mode.BLOCKS}) and has_attention(context.base)


def _feeds_in_a_sample(state: State) -> Mapping[str, Dataset]:
    """Return what each part is fed in one of the user's samples, if there are any."""
    samples = state.config.given.data or state.config.given.evaluation
    if samples is None or not samples.real:
        return {}
    open_part = cache(state.open_float)
    return state.workload.part_feeds(state.workload.completed(samples.subsample(1), open_part), open_part)


def _trials(state: State, part: str, own_feeds: Dataset | None) -> Iterator[Trial]:
    yield from state.workload.trials(part)
    # A part may be called in several ways in one sample, as a decoder is in its first and its later steps.
    for _, feed in feeds(own_feeds.subsample(2).samples) if own_feeds else ():
        yield Trial("one of the samples", [feed], is_padded=_may_be_padded(feed))


def _may_be_padded(feed: Feed) -> bool:
    return "attention_mask" in feed and not feed["attention_mask"].all()


def _fused(context: ModelContext, trials: Iterable[Trial]) -> Fused | None:
    if not can_fuse(context):
        return None
    label = context.source.label
    try:
        result = fused(context.base, StandardAttention(), trials, context.runtime)
    except FusionFailure as failure:
        note(f"{label} keeps the graph that it was exported with, because {failure}.")
        return None
    for reason, count in result.unfused_attention.items():
        note(f"{label} keeps {counted(count, 'attention layer')} unfused, because {reason}.")
    return result


def _needs_shared_cache(context: ModelContext, state: State) -> bool:
    has_shared_cache = any(node.op_type == "GroupQueryAttention" for node in context.base.graph)
    return state.config.loader == "genai" and not has_shared_cache


def _fused_for_genai(context: ModelContext, trials: Iterable[Trial], state: State) -> Fused:
    bundle = state.workload.bundle
    if not can_fuse(context):
        raise genai_refusal(bundle, "with these options quantkit does not fuse its attention")
    # GenAI pads in its own way.
    unpadded = (trial for trial in trials if not trial.is_padded)
    try:
        return fused(context.base, GroupedAttention(genai_context_length(bundle)), unpadded, context.runtime)
    except FusionFailure as failure:
        raise genai_refusal(bundle, str(failure)) from failure
