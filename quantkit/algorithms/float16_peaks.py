"""A model that is to be narrowed to float16 is run first, to see how large each of its tensors gets."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.float16 import Peaks
from quantkit.core.events import note, track
from quantkit.core.types import Array
from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.graph.element_types import ElementTypes
from quantkit.graph.float16_hazards import finite_peak
from quantkit.graph.nodes import is_constant, name_of
from quantkit.graph.taps import Taps
from quantkit.pipeline.protocol import RunAlgorithm
from quantkit.pipeline.state import State
from quantkit.runtime.session import UNPACKED, Settings, first_accepted

# A decoder's largest values come with the first token of nearly every text, so a few of its own texts show them.
_SAMPLED_TEXTS = 8


class Float16Peaks(RunAlgorithm):
    """This step gives each draft its peaks: on the samples, or on a generated input where a part has none."""

    name = "float16-peaks"
    label = "Looking for values that float16 cannot hold"

    def why_not(self, state: State) -> str | None:
        return None if any(_is_narrowed(part.context) for part in state.parts.values()) else "nothing is in float16"

    def apply(self, state: State) -> State:
        part_feeds = _part_feeds(state)
        parts = dict(state.parts)
        for name, part in state.parts.items():
            if _is_narrowed(part.context):
                peaks = _peaks(state, name, part_feeds.get(name))
                parts[name] = replace(part, measured=replace(part.draft, peaks=peaks))
        return replace(state, parts=parts)


def _is_narrowed(context: ModelContext) -> bool:
    schemes = [context.scheme, *(alternative.scheme for alternative in context.alternatives.values())]
    return any(scheme.in_float16 for scheme in schemes)


def _part_feeds(state: State) -> Mapping[str, Dataset]:
    """Return what each part is fed in the samples that fit the model, or else in those that --random draws."""
    given = state.config.given.data
    if state.samples.feeds or given is None:
        return state.samples.feeds
    open_part = cache(state.open_float)
    return state.workload.part_feeds(state.workload.completed(given, open_part), open_part)


def _peaks(state: State, part: str, data: Dataset | None) -> Peaks:
    """Return the largest finite magnitude that each float32 tensor of a part takes."""
    context = state.parts[part].context
    types = ElementTypes(context.base)
    names = []
    for node in context.base.graph.all_nodes():
        names += [name_of(value) for value in types.float32_tensors(node) if value.name and not is_constant(value)]
    if not names:
        return {}
    settings = Settings("none", UNPACKED, plan_memory=False)
    taps = Taps(context.base, names, context.runtime, context.source.label, settings)
    peaks: dict[str, float] = {}
    for tapped in _runs(taps, state, part, data):
        for name, arrays in tapped.items():
            peaks[name] = max([peaks.get(name, 0.0), *map(finite_peak, arrays)])
        # The next run would otherwise start with this one's tensors still in memory.
        tapped.clear()
    return peaks


def _runs(taps: Taps, state: State, part: str, data: Dataset | None) -> Iterator[dict[str, list[Array]]]:
    """Yield the tensors of each run of a part."""
    if data is not None:
        if data.kind is SampleKind.SAMPLED:
            data = data.subsample(_SAMPLED_TEXTS)
        for _, feed in track(feeds(data.samples), "Measuring", len(data.samples)):
            yield taps.run(feed)
        return
    first_trial = itertools.islice(state.workload.trials(part), 1)
    accepted = first_accepted(taps.run, itertools.chain.from_iterable(trial.feeds for trial in first_trial))
    if accepted:
        _, tapped = accepted
        yield tapped
    else:
        label = state.parts[part].context.source.label
        note(f"{label} does not take generated inputs, so its graph alone decides what stays in float32.")
