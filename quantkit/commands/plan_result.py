"""This module reports the plan that was emitted in terms of the user's own nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.scheme import Form, Scheme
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
    """Say how each node runs. Except on a dry run, the float nodes without weights are only counted, by reason."""
    # Where the parts have different schemes, the one that quantizes most stands for the whole.
    scheme = min((context.scheme for context, _ in parts), key=lambda scheme: get_args(Form).index(scheme.kind))
    nodes: list[PlannedNode] = []
    all_placements: list[Placement] = []
    for context, placements in parts:
        nodes += _nodes(context, placements)
        all_placements += placements.values()
    form = written_form(scheme, all_placements)
    others = Counter(node.reason or "" for node in nodes if not node.weighted and node.mode is Mode.FLOAT)
    return Planned(
        model=label,
        output=str(destination) if destination else None,
        target=scheme.target.name,
        format=form,
        activation_type=_activation_type(scheme, form),
        weight_type=scheme.weight_type,
        dry_run=dry_run,
        nodes=[node for node in nodes if dry_run or node.weighted],
        other_float_nodes=dict(others.most_common()),
    )


def _activation_type(scheme: Scheme, form: Form) -> str | None:
    """Return the type in which the layers read their inputs, or None if that is float32 and cannot be chosen."""
    if form in ("weight-only", "stored") and not scheme.target.has_only_blocks:
        return "float16" if scheme.in_float16 else None
    return "uint8" if form == "dynamic" else scheme.activation_type


def _nodes(context: ModelContext, placements: Mapping[str, Placement]) -> Iterator[PlannedNode]:
    """Yield each node of one part, in the graph's order, with its mode and the reason for it."""
    weighted = {product.node for product in find_products(context.base) if product.weight is not None}
    weighted |= find_layers(context.base).keys()
    for node in context.base.graph.all_nodes():
        # A node has no placement if nothing needed its output.
        if placement := placements.get(name_of(node)):
            reason = placement.reason.text(context.scheme.target.name) if placement.reason else None
            yield PlannedNode(name_of(node), node.op_type, placement.precision.mode, reason, node in weighted)
