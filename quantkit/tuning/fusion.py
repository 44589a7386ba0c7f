"""The step that fuses each part, where its target has the operators for that."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from quantkit.core.events import note, track
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.core.wording import counted
from quantkit.data.dataset import Dataset, feeds
from quantkit.graph.fusion.fuse import Fused, fused, has_attention, with_fixed_sizes
from quantkit.graph.fusion.grouped_attention import GroupedAttention
from quantkit.graph.fusion.standard_attention import StandardAttention
from quantkit.graph.fusion.trials import FusionFailure, Trial
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import is_random
from quantkit.quantize.job import Job
from quantkit.tuning.state import Part, State
from quantkit.workloads.loaders import genai_context_length, genai_refusal


def fuse(state: State) -> State:
    parts = dict(state.parts)
    counts: Counter[str] = Counter()
    is_slow = any(can_fuse(part.job) for part in parts.values())
    own_feeds = _feeds_in_a_sample(state) if is_slow else {}
    for name in track(state.parts, "Fusing", len(parts)) if is_slow else state.parts:
        job = parts[name].job
        trials = _trials(state, name, own_feeds.get(name))
        result = _fused_for_genai(job, trials, state) if _needs_shared_cache(job, state) else _fused(job, trials)
        base = result.model if result and result.counts else with_fixed_sizes(job.base)
        if base is not job.base:
            parts[name] = Part(replace(job, base=base, is_fused=bool(result and result.counts)))
        counts.update(result.counts if result else {})
    return replace(state, parts=parts).reporting(fused=dict(counts))


def can_fuse(job: Job) -> bool:
    """Calibrated Q/DQ is for other runtimes too, and on this one fusing does not make it faster."""
    assignment = job.assignment.unplanned or job.assignment
    modes = {assignment.of(node).precision.mode for node, layer in find_layers(job.base).items() if layer.reads_tokens}
    is_open = job.scheme.target.has_fused_operators and not is_random(job.base)
    return is_open and bool(modes & {Mode.DYNAMIC, Mode.BLOCKS}) and has_attention(job.base)


def _feeds_in_a_sample(state: State) -> Mapping[str, Dataset]:
    """Return what each part is fed in one of the user's samples, if there are any."""
    samples = state.config.given.data or state.config.given.evaluation
    if samples is None or not samples.real:
        return {}
    open_part = cache(state.open_float)
    return state.workload.part_feeds(state.workload.completed(samples.spread(1), open_part), open_part)


def _trials(state: State, part: str, own_feeds: Dataset | None) -> Iterator[Trial]:
    yield from state.workload.trials(part)
    # A part may be called in several ways in one sample, as a decoder is in its first and its later steps.
    for _, feed in feeds(own_feeds.spread(2).samples) if own_feeds else ():
        yield Trial("one of the samples", [feed], is_padded=_may_be_padded(feed))


def _may_be_padded(feed: Feed) -> bool:
    return "attention_mask" in feed and not feed["attention_mask"].all()


def _fused(job: Job, trials: Iterable[Trial]) -> Fused | None:
    if not can_fuse(job):
        return None
    label = job.source.label
    try:
        result = fused(job.base, StandardAttention(), trials, job.runtime)
    except FusionFailure as failure:
        note(f"{label} keeps the graph that it was exported with, because {failure}.")
        return None
    for reason, count in result.unfused_attention.items():
        note(f"{label} keeps {counted(count, 'attention layer')} unfused, because {reason}.")
    return result


def _needs_shared_cache(job: Job, state: State) -> bool:
    has_shared_cache = any(node.op_type == "GroupQueryAttention" for node in job.base.graph)
    return state.config.loader == "genai" and not has_shared_cache


def _fused_for_genai(job: Job, trials: Iterable[Trial], state: State) -> Fused:
    bundle = state.workload.bundle
    if not can_fuse(job):
        raise genai_refusal(bundle, "with these options quantkit does not fuse its attention")
    # GenAI pads in its own way.
    unpadded = (trial for trial in trials if not trial.is_padded)
    try:
        return fused(job.base, GroupedAttention(genai_context_length(bundle)), unpadded, job.runtime)
    except FusionFailure as failure:
        raise genai_refusal(bundle, str(failure)) from failure
