"""What each node takes on the real kernels, in float and on integers, by the runtime's own profiler."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.placement import landing
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import Reason
from quantkit.core.types import Feed
from quantkit.evaluate.profile import profiling
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import HELPER, name_of
from quantkit.pipeline.build import Built
from quantkit.runtime.handover import hand_over

# What the runtime appends to the name of a node, or of its output, when it fuses it or changes its layout.
_SUFFIXES = re.compile(r"(_token_\d+|_nchwc|_nhwc|/MatMulAddFusion.*|_quant|_(de)?quantized(_\d+)?|/duplicated)+$")
# A region has to lose by more than the profiler's noise.
_CLEARLY_SLOWER = 1.2


@dataclass(frozen=True)
class NodeTimes:
    """Milliseconds by the name of the model's own node. Conversions count towards the node that they serve."""

    floats: Mapping[str, float]
    integers: Mapping[str, float]
    total: float


def node_times(context: ModelContext, plan: Plan, built: Built, feed: Feed) -> NodeTimes:
    owners: dict[str, str] = {}
    for node in plan.placements:
        written = (plan.fused.get(node) or node).outputs
        owners |= {name_of(value): name_of(node) for value in written if name_of(value) not in owners}
    for node in plan.quantized_inputs:
        owners |= {name_of(value): name_of(node) for value in node.inputs[:1] if value and value not in plan.writers}
    names = {name_of(node) for node in plan.placements}
    outputs = {name_of(landing(node, context.assignment)): name_of(node) for node in find_layers(context.base)}

    def by_node(model: ir.Model, others: Mapping[str, str]) -> dict[str, float]:
        spent: defaultdict[str, float] = defaultdict(float)
        with profiling(context.runtime) as profiler:
            times = profiler.time(partial(profiler.open(hand_over(model), context.source.label).run, feed))
        for (name, _), milliseconds in times.items():
            stem = _SUFFIXES.sub("", name).removeprefix("fused ")
            spent[stem if stem in names else others.get(stem, stem)] += milliseconds
        return dict(spent)

    integers = by_node(built.model, owners)
    return NodeTimes(by_node(context.base, outputs), integers, sum(integers.values()) or 1.0)


def slower_in_integers(plan: Plan, times: NodeTimes) -> dict[str, Choice]:
    """The layers of each integer region that, with the conversions at its edges, loses to float."""
    choices: dict[str, Choice] = {}
    for region in _regions(plan):
        layers = [node for node in region if node in plan.layers and node.doc_string != HELPER]
        before, after = (sum(side.get(name_of(node), 0) for node in region) for side in (times.floats, times.integers))
        if all(name_of(node) in times.floats for node in layers) and after > _CLEARLY_SLOWER * before:
            choices |= {name_of(node): Choice(plan.precision(node).stored(), Reason.PLAN) for node in layers}
    return choices


def _regions(plan: Plan) -> Iterator[list[ir.Node]]:
    """Nodes that pass integers to each other."""
    unseen = dict.fromkeys(plan.quantized_inputs)
    while unseen:
        region = [unseen.popitem()[0]]
        for node in region:
            writers = (plan.writers.get(value) for value in node.inputs if value)
            users = (user for value in plan.quantized_outputs.get(node, ()) for user in value.consumers())
            for other in (*writers, *users):
                if other is not None and other in unseen:
                    del unseen[other]
                    region.append(other)
        yield region
