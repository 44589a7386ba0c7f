"""The plan that was emitted, told in the user's own nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.plan import Placement
from quantkit.core.modes import Mode
from quantkit.export.provenance import written_form
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of
from quantkit.graph.weighted import find_products
from quantkit.report.models import Planned, PlannedNode


def plan_result(
    parts: Sequence[tuple[ModelContext, Mapping[str, Placement]]],
    label: str,
    destination: Path | None,
    dry_run: bool = False,
) -> Planned:
    scheme = parts[0][0].scheme
    nodes = [node for context, placements in parts for node in _nodes(context, placements)]
    form = written_form(scheme, (each for _, placements in parts for each in placements.values()))
    others = Counter(node.reason or "" for node in nodes if not node.weighted and node.mode is Mode.FLOAT)
    return Planned(
        label,
        str(destination) if destination else None,
        scheme.target.name,
        form,
        {"weight-only": None, "dynamic": "uint8"}.get(form, scheme.activation_type),
        scheme.weight_type,
        dry_run,
        [node for node in nodes if dry_run or node.weighted],
        dict(others.most_common()),
    )


def _nodes(context: ModelContext, placements: Mapping[str, Placement]) -> Iterator[PlannedNode]:
    weighted = {product.node for product in find_products(context.base) if product.weight is not None}
    weighted |= find_layers(context.base).keys()
    for node in context.base.graph.all_nodes():
        # One that is absent was needed by nothing.
        if placement := placements.get(name_of(node)):
            reason = placement.reason.text(context.scheme.target.name) if placement.reason else None
            yield PlannedNode(name_of(node), node.op_type, placement.precision.mode, reason, node in weighted)
