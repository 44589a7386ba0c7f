"""Finds arithmetic that float16 cannot carry, by the graph's structure alone.

Float16 holds magnitudes from 6e-5 to 65,504 with three decimal digits, and whole numbers exactly up to 2,048.
"""

import math

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.dataflow import Dataflow
from quantkit.graph.nodes import (
    attribute,
    dims,
    input_of,
    is_constant,
    op,
    operator_of,
    scalar_of,
    sole_reader,
    subgraphs_of,
)
from quantkit.graph.operators import Family
from quantkit.graph.weighted import constant_behind

FLOAT16_LARGEST = 65504.0
# Below this, float16 has fewer digits, and some GPUs flush it to zero.
FLOAT16_SMALLEST = 2.0**-14
# A smaller constant is a bias or a setting.
_SMALLEST_WEIGHTS = 1024
_SELECTIONS = ("Cast", "CastLike", "Concat", "Gather", "GatherElements", "GatherND", "ScatterND", "Trilu", "Where")
_ARITHMETIC = ("Abs", "Add", "Clip", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Relu", "Sub", "Sum")
_SUMS = ("CumSum", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd", "ReduceSum")
_SUMS_INSIDE = ("DFT", "Det", "LpNormalization", "LpPool", "MeanVarianceNormalization", "ReduceSumSquare", "STFT")
_EXTREMES = ("LogSoftmax", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK")
# These operators read angles, counts or coordinates in these inputs.
_EXACT_INPUTS = {
    **dict.fromkeys(("Sin", "Cos", "Tan", "Floor", "Ceil", "Round", "Mod", "NonMaxSuppression", "OneHot"), (0,)),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool"), (1,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
}


def finite_peak(array: Array) -> float:
    """Return the largest finite magnitude in an array. Float16 holds infinity and NaN as well as float32 does."""
    extremes = float(array.max(initial=0)), -float(array.min(initial=0))
    if all(map(math.isfinite, extremes)):
        return max(extremes)
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def selects(node: ir.Node) -> bool:
    """Return whether the node only moves or picks values, and computes none."""
    return op(node) in _SELECTIONS or (operator_of(node).moves_values and op(node) != "Resize")


def _is_arithmetic(node: ir.Node) -> bool:
    """Return whether the node only picks values, or does simple arithmetic on them element by element."""
    return selects(node) or op(node) in _ARITHMETIC


def passes_large_values(node: ir.Node, slot: int) -> bool:
    """Return whether an enormous value in this input, such as a mask's, can come out as large."""
    if op(node) in ("Clip", "Max", "Min"):
        # A constant is a bound here.
        return not is_constant(node.inputs[slot])
    if op(node) in ("Div", "CastLike"):
        return slot == 0
    return _is_arithmetic(node) or op(node) in (*_SUMS, *_EXTREMES, "ReduceMean")


def constant_nodes(flow: Dataflow) -> set[ir.Node]:
    """Return the nodes that read nothing but constants, such as those that dequantize weights."""
    found: set[ir.Node] = set()
    for node in flow.nodes:
        inputs = [value for value in node.inputs if value is not None]
        is_fixed = all(is_constant(value) or value.producer() in found for value in inputs)
        if inputs and is_fixed and not subgraphs_of(node) and op(node) != "ConstantOfShape":
            found.add(node)
    return found


def heavy_nodes(flow: Dataflow) -> set[ir.Node]:
    """Return the nodes for whose sake a model is narrowed: those with weights, and the products behind those."""
    weighted = {node for node in flow.nodes if _has_weights(node)} - constant_nodes(flow)
    candidates = flow.downstream(weighted) if weighted else flow.nodes
    return weighted | {node for node in candidates if _is_product(node)}


def _is_product(node: ir.Node) -> bool:
    is_attention = node.op_type.endswith("Attention")
    return is_attention or op(node) == "Einsum" or operator_of(node).family not in (None, Family.TABLE)


def _has_weights(node: ir.Node) -> bool:
    """Return whether the node multiplies by a constant, or looks values up in one, or has a large one otherwise."""
    if op(node) in _ARITHMETIC or op(node) in ("Where", "Concat") or operator_of(node).reads_shape_only:
        return False
    for slot, value in enumerate(node.inputs):
        constant = constant_behind(value)[0] if value is not None else None
        if value is None or constant is None or (selects(node) and slot > 0):
            continue
        is_number = value.dtype is None or value.dtype.is_floating_point() or "Quantized" in node.op_type
        if _is_product(node) or (is_number and math.prod(dims(constant)) >= _SMALLEST_WEIGHTS):
            return True
    return False


def exact_arithmetic(flow: Dataflow, heavy: set[ir.Node]) -> set[ir.Node]:
    """Return the nodes that compute angles, indices, sizes or coordinates, and those that use them as such."""
    behind_a_layer = flow.downstream(reader for node in heavy for reader in flow.readers[node])
    users = set()
    inputs = []
    for node in flow.nodes:
        to_integers = op(node) == "Cast" and ir.DataType(attribute(node, "to")).is_integer()
        slots = (0,) if to_integers else _EXACT_INPUTS.get(op(node), ())
        inputs += [value for slot, value in enumerate(node.inputs) if slot in slots and value is not None]
        # A Resize takes its scales in float32, whatever it computes in.
        if slots and op(node) != "Resize":
            users.add(node)

    def passes(node: ir.Node) -> bool:
        if node in heavy:
            # A first product is one of positions and frequencies, and a first table one of codes.
            return node not in behind_a_layer and operator_of(node).family is not Family.CONVOLUTION
        return _is_arithmetic(node) or op(node) in ("CumSum", "Exp", "Log", "Pow", "Sqrt", "MatMul", "Einsum")

    producers = [producer for value in inputs if (producer := value.producer()) and passes(producer)]
    return users | flow.upstream(producers, passes)


def sums(flow: Dataflow) -> set[ir.Node]:
    """Return the nodes that add up any number of terms, or exponentiate."""
    return {node for node in flow.nodes if op(node) in (*_SUMS, *_SUMS_INSIDE, "Exp", "Cosh", "Sinh")}


def steep_arithmetic(flow: Dataflow, heavy: set[ir.Node]) -> set[ir.Node]:
    """Return the roots, logarithms and divisions, with the squares and sums that lead to them.

    A norm that is written out is the usual case. It is taken whole, so that a runtime can still fuse it.
    """
    steep = _steep_nodes(flow, heavy)
    growing = {node for node in flow.nodes if _grows(node)}
    found = steep | _leading_to_steep(flow, heavy, steep, growing)
    for node in found - steep:
        found.update(source for source in flow.sources[node] if source in growing)
    for node in found & growing:
        found |= _centring(node)
    for node in steep:
        found |= _scaling(node, flow)
    return found - heavy


def _steep_nodes(flow: Dataflow, heavy: set[ir.Node]) -> set[ir.Node]:
    """Return the roots, logarithms and divisions whose steep input varies with the contents of the model's inputs."""
    # A divisor that follows from shapes alone, such as the root of a head's width, is of moderate size.
    reads_inputs = (node for node in flow.nodes if _reads_an_input(node))
    varying = flow.downstream([*heavy, *reads_inputs])
    steep = set()
    for node in flow.nodes:
        value = _steep_input(node)
        if value is not None and (value.producer() is None or value.producer() in varying):
            steep.add(node)
    return steep


def _leading_to_steep(flow: Dataflow, heavy: set[ir.Node], steep: set[ir.Node], growing: set[ir.Node]) -> set[ir.Node]:
    """Return the nodes that write a steep input, those that keep it from zero, and those between it and a square."""

    def carries(node: ir.Node) -> bool:
        is_light = node not in heavy and node not in steep
        return is_light and (_is_arithmetic(node) or op(node) in (*_SUMS, "ReduceMean"))

    def comes_before_steep(node: ir.Node) -> bool:
        # A square is the start. Whatever it squares is of ordinary size.
        return carries(node) and node not in growing

    producers = set()
    for node in steep:
        value = _steep_input(node)
        producer = value.producer() if value else None
        if producer is not None and producer not in heavy:
            producers.add(producer)
    # These chains hand a single activation on to a steep node, as a mean and the Add of an epsilon do.
    chains = flow.upstream(producers, lambda node: comes_before_steep(node) and _has_one_source(node, flow))
    guards = {node for node in chains if _is_guard(node)}
    behind_growth = flow.downstream(growing, carries)
    before_chains = flow.upstream((chains & behind_growth) - growing, comes_before_steep)
    return producers | guards | (before_chains & behind_growth)


def residual_sums(flow: Dataflow, norms: set[ir.Node]) -> set[ir.Node]:
    """Return each sum of two activations that one of these nodes reads. Its values grow from layer to layer."""
    found = set()
    for node in flow.nodes:
        is_sum = op(node) == "Add" and not any(map(is_constant, node.inputs))
        if is_sum and any(reader in norms for reader in flow.readers[node]):
            found.add(node)
    return found


def _reads_an_input(node: ir.Node) -> bool:
    is_fed = any(value is not None and value.is_graph_input() for value in node.inputs)
    return is_fed and not operator_of(node).reads_shape_only


def _has_one_source(node: ir.Node, flow: Dataflow) -> bool:
    """Return whether the node transforms a single activation. An Expand's other source is only a shape."""
    return len(flow.sources[node]) == 1 or operator_of(node).moves_values


def _is_guard(node: ir.Node) -> bool:
    """Return whether the node keeps a value from zero, or only hands on one that was."""
    return op(node) in ("Add", "Clip", "Max") or selects(node)


def _steep_input(node: ir.Node) -> ir.Value | None:
    """Return the input whose smallest and largest values decide the node's result, if it has one."""
    if op(node) in ("Log", "Sqrt", "Reciprocal"):
        return input_of(node)
    if op(node) == "Pow" and (scalar_of(node.inputs[1]) or 0) < 1:
        return input_of(node)
    if op(node) == "Div" and not is_constant(node.inputs[1]):
        return input_of(node, 1)
    return None


def _grows(node: ir.Node) -> bool:
    """Return whether the node is a square, a higher power or an exponential."""
    if op(node) == "Pow":
        return (scalar_of(node.inputs[1]) or 0) > 1
    return op(node) == "Exp" or (op(node) == "Mul" and node.inputs[0] is node.inputs[1])


def _centring(square: ir.Node) -> set[ir.Node]:
    """Return the two nodes that subtract a mean before this square, if there are any."""
    difference = input_of(square).producer()
    if difference is None or op(difference) != "Sub":
        return set()
    mean = input_of(difference, 1).producer()
    return {difference, mean} if mean is not None and op(mean) == "ReduceMean" else set()


def _scaling(steep: ir.Node, flow: Dataflow) -> set[ir.Node]:
    """Return the products with a reciprocal, which may be tiny, and the constant scale and bias that end a norm."""
    is_reciprocal = op(steep) in ("Reciprocal", "Pow") or (op(steep) == "Div" and is_constant(steep.inputs[0]))
    found = {steep}
    if is_reciprocal:
        moved = flow.downstream([steep], selects)
        found = moved | {reader for node in moved for reader in flow.readers[node] if op(reader) == "Mul"}
    for node in list(found):
        follower = sole_reader(node.outputs[0])
        while follower is not None and op(follower) in ("Mul", "Add", "Cast") and len(flow.sources[follower]) == 1:
            found.add(follower)
            follower = sole_reader(follower.outputs[0])
    return found
