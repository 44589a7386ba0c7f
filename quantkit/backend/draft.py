"""What every pass takes, and what it gives back."""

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
    """A model on its way. Before calibration it has no plan and no statistics."""

    model: ir.Model
    planned: Plan | None = None
    statistics: Statistics = field(default_factory=dict)
    method: RangeMethod = field(default_factory=RangeMethod)
    # For the inputs of the layers that are scaled at run time.
    rows: Mapping[str, RowSource] = field(default_factory=dict)
    # For every layer that reads tokens. They cost another pass, so they are collected when a fallback first needs them.
    token_rows: Callable[[], Mapping[str, RowSource]] = dict
    # In place of `rows` where there is no data. They show which way a tensor leans, and nothing is fitted on them.
    synthetic_rows: Mapping[str, RowSource] = field(default_factory=dict)
    # What SmoothQuant has chosen for each set of tensors, shared by all the builds from this draft.
    smoothings: dict[tuple[object, ...], Smoothing | None] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        assert self.planned is not None, "this pass belongs after calibration"
        return self.planned


@dataclass
class Changes:
    """A pass edits the graph in place, and says here what that means for the plan and the statistics."""

    places: int = 0
    placements: dict[ir.Node, Placement] = field(default_factory=dict)
    statistics: dict[str, TensorStats] = field(default_factory=dict)
    rows: dict[str, RowSource] = field(default_factory=dict)


Pass = Callable[[Draft], Changes]


def run_passes(draft: Draft, passes: Iterable[Pass]) -> tuple[Draft, dict[Pass, int]]:
    """The draft after them all, and how many places each changed."""
    places = {}
    for step in passes:
        changes = step(draft)
        places[step] = changes.places
        if changes.places:
            prune(draft.model)
            plan = draft.planned and draft.planned.edited(changes.placements)
            statistics, rows = {**draft.statistics, **changes.statistics}, {**draft.rows, **changes.rows}
            draft = replace(draft, planned=plan, statistics=statistics, rows=rows)
    return draft, places
