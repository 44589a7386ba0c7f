"""The runtime's profiler measures how long each node takes on the real kernels, in float and on integers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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

# The runtime appends these to the name of a node, or of its output, when it fuses it or changes its layout.
_SUFFIXES = re.compile(r"(_token_\d+|_nchwc|_nhwc|/MatMulAddFusion.*|_quant|_(de)?quantized(_\d+)?|/duplicated)+$")
# A region has to lose by more than the profiler's noise.
_SLOWER_REGION = 1.2
# A single layer has to lose by more, since float adds a conversion on each side of it.
_SLOWER_LAYER = 1.6
# A single layer is changed only if that saves this share of the model's time.
_LEAST_SAVING_OF_A_LAYER = 0.02
# All the changes together must save this share, or another model is not worth building.
_LEAST_SAVING = 0.06


@dataclass(frozen=True)
class NodeTimes:
    """The times are milliseconds, by the name of the model's own node. A conversion counts towards its node."""

    floats: Mapping[str, float]
    integers: Mapping[str, float]
    # The time of the whole quantized model. It is never zero.
    total: float


def node_times(context: ModelContext, plan: Plan, built: Built, feed: Feed) -> NodeTimes:
    """Profile the float model and the quantized one on the same feed."""
    node_names = {name_of(node) for node in plan.placements}
    integer_owners = _tensor_owners(plan)
    float_owners = {name_of(landing(node, context.assignment)): name_of(node) for node in find_layers(context.base)}

    def profile(model: ir.Model, owners: Mapping[str, str]) -> dict[str, float]:
        spent: defaultdict[str, float] = defaultdict(float)
        with profiling(context.runtime) as profiler:
            times = profiler.time(partial(profiler.open(hand_over(model), context.source.label).run, feed))
        for (kernel_name, _), milliseconds in times.items():
            name = _SUFFIXES.sub("", kernel_name).removeprefix("fused ")
            if name not in node_names:
                # The runtime names some kernels after a tensor.
                name = owners.get(name, name)
            spent[name] += milliseconds
        return dict(spent)

    integer_times = profile(built.model, integer_owners)
    float_times = profile(context.base, float_owners)
    return NodeTimes(float_times, integer_times, total=sum(integer_times.values()) or 1.0)


def _tensor_owners(plan: Plan) -> dict[str, str]:
    """Map each tensor's name to the name of the node that is charged for quantizing or dequantizing it."""
    owners: dict[str, str] = {}
    for node in plan.placements:
        last_node = plan.fused.get(node) or node
        for value in last_node.outputs:
            owners.setdefault(name_of(value), name_of(node))
    # A tensor that is written in float is quantized for its reader's sake.
    for node in plan.quantized_inputs:
        source = node.inputs[0] if node.inputs else None
        if source and source not in plan.writers:
            owners[name_of(source)] = name_of(node)
    return owners


def slower_in_integers(plan: Plan, times: NodeTimes) -> dict[str, Choice]:
    """Choose float arithmetic where integers are clearly slower, if that should save a noticeable share of the time.

    That holds for whole integer regions, with the conversions at their edges, and for single layers within the others.
    """

    def saved_time(nodes: Sequence[ir.Node], least_ratio: float) -> float:
        float_time = sum(times.floats.get(name_of(node), 0) for node in nodes)
        integer_time = sum(times.integers.get(name_of(node), 0) for node in nodes)
        return integer_time - float_time if integer_time > least_ratio * float_time else 0.0

    slow_layers = []
    saved = 0.0
    for region in _integer_regions(plan):
        layers = [node for node in region if node in plan.layers and node.doc_string != HELPER]
        timed_layers = [node for node in layers if name_of(node) in times.floats]
        if timed_layers == layers and (gain := saved_time(region, _SLOWER_REGION)):
            slow_layers += layers
            saved += gain
            continue
        for node in timed_layers:
            gain = saved_time([node], _SLOWER_LAYER)
            if gain > _LEAST_SAVING_OF_A_LAYER * times.total:
                slow_layers.append(node)
                saved += gain
    return in_float_arithmetic(plan, slow_layers) if saved > _LEAST_SAVING * times.total else {}


def in_float_arithmetic(plan: Plan, layers: Sequence[ir.Node]) -> dict[str, Choice]:
    """Choose float kernels for these layers, whose weights stay in 8 bits."""
    return {name_of(node): Choice(plan.precision(node).stored(), Reason.PLAN) for node in layers}


def _integer_regions(plan: Plan) -> Iterator[list[ir.Node]]:
    """Yield each connected set of nodes that pass integers to each other."""
    unseen = dict.fromkeys(plan.quantized_inputs)
    while unseen:
        first, _ = unseen.popitem()
        region = [first]
        # The region grows while it is walked, which makes this a breadth-first search.
        for node in region:
            neighbours = [plan.writers.get(value) for value in node.inputs if value]
            for value in plan.quantized_outputs.get(node, ()):
                neighbours.extend(value.consumers())
            for neighbour in neighbours:
                if neighbour is not None and neighbour in unseen:
                    del unseen[neighbour]
                    region.append(neighbour)
        yield region
