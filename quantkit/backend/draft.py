"""A pass takes a Draft, edits its graph, and returns the Changes that it made."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.backend.plan.plan import Placement, Plan
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.graph.editor import prune
from quantkit.numerics.tokens import RowSource, Smoothing


@dataclass(frozen=True)
class Draft:
    """A draft is a model on its way through the passes. Before calibration it has no plan and no statistics."""

    model: ir.Model
    planned: Plan | None = None
    statistics: Statistics = field(default_factory=dict)
    method: RangeMethod = field(default_factory=RangeMethod)
    # These are sampled from the inputs of the layers that are scaled at run time.
    rows: Mapping[str, RowSource] = field(default_factory=dict)
    # These cover the layers that a fallback or another scheme may fit. They cost another pass, so they wait for that.
    more_rows: Callable[[], Mapping[str, RowSource]] = dict
    # These replace `rows` where there is no data. They show how skewed a tensor is, and nothing is fitted on them.
    synthetic_rows: Mapping[str, RowSource] = field(default_factory=dict)
    # A model that is narrowed to float16 has the largest magnitude of each of its tensors here.
    peaks: Mapping[str, float] = field(default_factory=dict)
    # All the builds from this draft share what SmoothQuant has chosen for each set of tensors.
    smoothings: dict[tuple[object, ...], Smoothing | None] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        assert self.planned is not None, "this pass belongs after calibration"
        return self.planned


@dataclass
class Changes:
    """A pass edits the graph in place, and says here what that means for the plan and the statistics."""

    # This counts the places in the graph that the pass changed.
    places: int = 0
    placements: dict[ir.Node, Placement] = field(default_factory=dict)
    statistics: dict[str, TensorStats] = field(default_factory=dict)
    rows: dict[str, RowSource] = field(default_factory=dict)


Pass = Callable[[Draft], Changes]


def run_passes(draft: Draft, passes: Iterable[Pass]) -> tuple[Draft, dict[Pass, int]]:
    """Run the passes in order. Return the final draft, and how many places each pass changed."""
    places = {}
    for step in passes:
        changes = step(draft)
        places[step] = changes.places
        if changes.places:
            prune(draft.model)
            plan = draft.planned.edited(changes.placements) if draft.planned else None
            statistics = {**draft.statistics, **changes.statistics}
            rows = {**draft.rows, **changes.rows}
            draft = replace(draft, planned=plan, statistics=statistics, rows=rows)
    return draft, places
