"""What lies between attention's two products: the scale, any soft cap, the masks and the Softmax."""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from quantkit.graph.attention import MASKING
from quantkit.graph.fusion.probe import Probe, require
from quantkit.graph.nodes import attribute, input_of, op, readers, scalar_of

_RESHAPES = ("Reshape", "Flatten", "Cast", "Identity")


@dataclass
class Scores:
    """softmax(cap(queries @ keys * scale) + the addends) @ values"""

    first: ir.Node
    second: ir.Node
    nodes: list[ir.Node]
    scale: float = 1.0
    cap: float = 0.0
    addends: list[ir.Value] = field(default_factory=list)
    # Each Where that puts a constant in the place of some scores, and its input that holds the scores.
    fills: list[tuple[ir.Node, int]] = field(default_factory=list)
    # Whether rows that are all masked, and so come out as NaN, are set to zero.
    is_guarded: bool = False


def find_scores(probe: Probe, softmax: ir.Node) -> Scores:
    run = probe.runs_of(softmax.outputs[0])[-1]
    shape = probe.shape(softmax.outputs[0], run)
    require(attribute(softmax, "axis", -1) in (-1, len(shape) - 1))
    before: list[tuple[ir.Node, int]] = []
    value = input_of(softmax)
    while op(node := value.producer()) != "MatMul":
        require(node is not None and len(readers(value)) == 1 and not value.is_graph_output())
        assert node is not None
        slots = [slot for slot, each in enumerate(node.inputs) if probe.is_data(each)]
        require(len(slots) == 1)
        before.insert(0, (node, slots[0]))
        value = input_of(node, slots[0])
    assert node is not None
    require(probe.shape(value, run)[-1] == shape[-1] and math.prod(probe.shape(value, run)) == math.prod(shape))
    after, is_guarded = _after(softmax)
    require(len(readers(value)) == 1 and all(map(probe.is_data, (*node.inputs, *after[-1].inputs))))
    scores = Scores(node, after[-1], [node, *(each for each, _ in before), softmax, *after], is_guarded=is_guarded)
    _follow(probe, scores, before)
    return scores


def _after(softmax: ir.Node) -> tuple[list[ir.Node], bool]:
    """The nodes up to the product with the values, and whether one of them takes NaN away."""
    nodes: list[ir.Node] = []
    value = softmax.outputs[0]
    while True:
        found = {op(node): node for node in readers(value)}
        require(len(found) == len(readers(value)) and not value.is_graph_output())
        if found.keys() == {"IsNaN", "Where"}:
            where = found["Where"]
            require(where.inputs[0] is found["IsNaN"].outputs[0] and scalar_of(where.inputs[1]) == 0)
            nodes += [found["IsNaN"], where]
        else:
            require(len(found) == 1 and found.keys() <= {"MatMul", *_RESHAPES})
            nodes += found.values()
        if op(nodes[-1]) == "MatMul":
            require(nodes[-1].inputs[0] is value)
            return nodes, any(op(node) == "IsNaN" for node in nodes)
        value = nodes[-1].outputs[0]


def _follow(probe: Probe, scores: Scores, steps: list[tuple[ir.Node, int]]) -> None:
    # The factor that the scores had when they met a Tanh, and the one since.
    inner, factor = None, 1.0
    for node, slot in steps:
        other = input_of(node, 1 - slot) if op(node) in ("Mul", "Div", "Add", "Max") else None
        number = probe.number(other)
        is_masked = bool(scores.addends or scores.fills)
        if op(node) in ("Mul", "Div"):
            require(number and (number == 1 or not is_masked) and (op(node) == "Mul" or slot == 0))
            assert number
            factor *= number if op(node) == "Mul" else 1 / number
        elif op(node) == "Tanh":
            require(inner is None and not is_masked)
            inner, factor = factor, 1.0
        elif op(node) == "Add":
            assert other is not None
            scores.addends += [] if number == 0 else [other]
        elif op(node) == "Where":
            require(slot and (probe.number(input_of(node, 3 - slot)) or 0) <= MASKING)
            scores.fills.append((node, slot))
        elif op(node) == "Max":  # it keeps the sum of two masks finite
            require((number or 0) < -1e30)
        else:
            require(op(node) in _RESHAPES)
    require(factor > 0 and (inner is None or inner > 0))
    scores.scale = factor if inner is None else inner * factor
    scores.cap = 0.0 if inner is None else factor
