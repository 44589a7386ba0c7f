"""The step that fuses each part, where its target has the operators for that."""

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.events import note, track
from quantkit.core.modes import Mode
from quantkit.graph.fusion.fuse import FusionFailure, fused, has_attention, with_fixed_sizes
from quantkit.graph.fusion.shared_cache import with_shared_cache
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import is_random
from quantkit.quantize.job import Job
from quantkit.runtime.session import RunFailure
from quantkit.tuning.state import Part, State
from quantkit.workloads.loaders import genai_refusal


def fuse(state: State) -> State:
    parts = dict(state.parts)
    counts: Counter[str] = Counter()
    for name in (
        track(state.parts, "Fusing", len(parts)) if any(can_fuse(part.job) for part in parts.values()) else parts
    ):
        job = parts[name].job
        base, found = _fused(job, state, name)
        parts[name] = Part(replace(job, base=base, is_fused=bool(found))) if base is not job.base else parts[name]
        counts.update(found)
    return replace(state, parts=parts).reporting(fused=dict(counts))


def can_fuse(job: Job) -> bool:
    """Calibrated Q/DQ is for other runtimes too, and on this one fusing does not make it faster."""
    assignment = job.assignment.unplanned or job.assignment
    modes = {assignment.of(node).precision.mode for node, layer in find_layers(job.base).items() if layer.reads_tokens}
    is_open = job.scheme.target.has_fused_operators and not is_random(job.base)
    return is_open and bool(modes & {Mode.DYNAMIC, Mode.BLOCKS}) and has_attention(job.base)


def _fused(job: Job, state: State, part: str) -> tuple[ir.Model, Counter[str]]:
    if can_fuse(job):
        given = state.config.given
        cause = "it takes none of the inputs that were tried"
        for probes in state.workload.probes(part, given.data or given.evaluation):
            try:
                model, counts = fused(job.base, probes, job.runtime, job.source.label)
            except FusionFailure as error:
                cause = str(error).rstrip(".")
                # Other inputs can help only if it was the original that did not run.
                if not (isinstance(error.__cause__, RunFailure) and cause.startswith(job.source.label)):
                    break
            else:
                if counts:
                    return model, counts
                cause = "its attention is of a form that quantkit does not know"
                break
        note(f"{job.source.label} keeps the graph that it was exported with, because {cause}.")
    return with_fixed_sizes(job.base), Counter()


def share_cache(state: State) -> State:
    """For --loader genai. It comes before the samples are drawn, so a decoder that does not suit costs little."""
    [(name, part)] = state.parts.items()
    job = part.job
    if any(node.op_type == "GroupQueryAttention" for node in job.base.graph):
        return state
    cause = ""
    for probes in state.workload.probes(name, None):
        try:
            base = with_shared_cache(job.base, probes.trials, job.runtime, job.source.label)
        except QuantkitError as error:
            cause = cause or one_line(error, 200).rstrip(".")
        else:
            return replace(state, parts={name: Part(replace(job, base=base))})
    raise genai_refusal(state.workload.bundle, cause)
