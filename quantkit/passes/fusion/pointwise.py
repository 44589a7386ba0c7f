"""Fuses RMS norms and GELUs. Their arithmetic is run on test values, so any way of spelling it is recognised."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, replace
from quantkit.graph.nodes import (
    dims,
    inherit_names,
    input_of,
    is_constant,
    name_of,
    op,
    other_input,
    readers,
    scalar_of,
    sole_reader,
)
from quantkit.graph.segments import segment
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.sizes import Shape
from quantkit.passes.fusion.matching import NoMatch, nodes_of_type, rewrite_each
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure, Settings

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Tanh", "Cast")
# No exporter spells either in more nodes.
_MOST_NODES = 12
# Exporters round sqrt(2 / pi) and its like to this.
_TOLERANCE = 1e-4


def fuse_rms_norms(editor: Editor, facts: Facts) -> int:
    """Replace each spelled-out RMS norm with an RMSNormalization, and return how many there were."""
    return rewrite_each(nodes_of_type(editor.model, "ReduceMean"), partial(_fuse_rms_norm, editor, facts)).count


def fuse_tanh_gelus(editor: Editor) -> int:
    """Replace each spelled-out tanh approximation of GELU with a Gelu, and return how many there were."""
    return rewrite_each(nodes_of_type(editor.model, "Tanh"), partial(_fuse_gelu, editor)).count


def _fuse_rms_norm(editor: Editor, facts: Facts, mean: ir.Node) -> None:
    """Fuse x / sqrt(mean(x ** 2) + epsilon), and any scale behind it, starting from its ReduceMean."""
    square = input_of(mean).producer()
    if square is None or op(square) not in ("Pow", "Mul"):
        raise NoMatch("the mean is not of squares")
    source = input_of(square)
    if op(source.producer()) == "Sub":
        raise NoMatch("it is a LayerNorm, which the runtime fuses by itself")
    nodes = _followers([square, mean], source, stops_at_source=True)
    epsilon = _first_addend(nodes)
    shape = facts.shape(source)
    last = nodes[-1]
    scale = _scale_behind(last, shape)
    if scale is not None:
        last = readers(last.outputs[0])[0]
    width = shape[-1] if scale is None else dims(scale)[0]
    if not isinstance(width, int):
        raise NoMatch("the graph does not fix the width of the norm")
    rows = _rows_of_several_sizes(len(shape), width)
    wanted = rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + epsilon)
    _require_function(editor.model, nodes, source, rows, wanted)
    scale = scale or editor.constant(np.ones(width, np.float32), f"{last.name}_scale")
    _take_over(editor, nodes, last, "RMSNormalization", [source, scale], {"epsilon": epsilon})


def _first_addend(nodes: list[ir.Node]) -> float:
    """Return the first nonzero number that one of these nodes adds, or zero if there is none."""
    for node in nodes:
        if op(node) != "Add":
            continue
        for value in node.inputs:
            if addend := scalar_of(value):
                return addend
    return 0.0


def _scale_behind(node: ir.Node, shape: Shape) -> ir.Value | None:
    """Return the constant by which the next node multiplies each channel, if it does."""
    follower = sole_reader(node.outputs[0])
    if follower is None or op(follower) != "Mul":
        return None
    factor = other_input(follower, node.outputs[0])
    is_vector = is_constant(factor) and len(dims(factor)) == 1 and dims(factor)[0] > 1
    # With a single channel, the vector would broadcast it to several.
    return factor if is_vector and shape[-1] != 1 else None


def _rows_of_several_sizes(rank: int, width: int) -> Array:
    """Return random rows, of which the smallest show the epsilon of a norm."""
    leading = [3] * (rank - 1)
    exponents = np.arange(math.prod(leading)).clip(0, 4).reshape(*leading, 1)
    rows = np.random.default_rng(0).standard_normal((*leading, width)) / 10.0**exponents
    return np.asarray(rows, np.float32)


def _formula_before(tanh: ir.Node) -> tuple[set[ir.Node], ir.Value]:
    """Return the Tanh with the pointwise nodes that compute its argument, and the one tensor that they start from."""
    nodes = {tanh}
    sources = set()
    pending = [input_of(tanh)]
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and _is_pointwise(node) and all(reader in nodes for reader in readers(value)):
            nodes.add(node)
            pending += [operand for operand in node.inputs if operand is not None and not is_constant(operand)]
        else:
            sources.add(value)
    sources -= {node.outputs[0] for node in nodes}
    if len(sources) != 1 or len(nodes) > _MOST_NODES:
        raise NoMatch("the Tanh is not of a short formula in one tensor")
    [source] = sources
    return nodes, source


def _fuse_gelu(editor: Editor, tanh: ir.Node) -> None:
    """Fuse x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), starting from its Tanh."""
    nodes, source = _formula_before(tanh)
    # The factor x / 2 may be computed on a branch of its own.
    halves = [node for node in readers(source) if node not in nodes and _is_scaling(node)]
    chain = _followers([tanh], source, also=[node.outputs[0] for node in halves])
    if len(chain) <= 2:
        raise NoMatch("too little follows the Tanh for a GELU")
    assert tanh.graph is not None
    members = {*nodes, *halves, *chain[:-1]}
    piece = [*(node for node in tanh.graph if node in members), chain[-1]]
    # Outside this range a GELU is zero or the identity, to within the tolerance.
    points = np.linspace(-6, 6, 97, dtype=np.float32)
    wanted = points / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (points + 0.044715 * points**3)))
    _require_function(editor.model, piece, source, points, wanted)
    _take_over(editor, piece, chain[-1], "Gelu", [source], {"approximate": "tanh"})


def _require_function(model: ir.Model, nodes: list[ir.Node], source: ir.Value, given: Array, wanted: Array) -> None:
    """Run nodes that read only the source and constants, and require that the last one gives what is wanted."""
    result = nodes[-1].outputs[0]
    piece = segment(model, nodes, [result], {name_of(source): ir.TensorType(ir.DataType.FLOAT)})
    try:
        session = open_session(piece, Runtime(threads=1), "a piece", Settings("none", arena=False))
        actual = session.run({name_of(source): given})[name_of(result)]
    except RuntimeFailure as error:
        raise NoMatch("the arithmetic reads more than one tensor") from error
    # A constant with axes of its own gives the result more axes than a vector has.
    if actual.shape[-wanted.ndim :] != wanted.shape or not np.allclose(actual, wanted, _TOLERANCE, _TOLERANCE):
        raise NoMatch("the arithmetic computes another function")


def _is_pointwise(node: ir.Node) -> bool:
    """Return whether the node is elementwise arithmetic whose constants are all single numbers."""
    return op(node) in _ARITHMETIC and all(scalar_of(value) is not None for value in node.inputs if is_constant(value))


def _is_scaling(node: ir.Node) -> bool:
    return op(node) in ("Mul", "Div") and _is_pointwise(node) and any(map(is_constant, node.inputs))


def _followers(
    start: list[ir.Node], source: ir.Value, also: Sequence[ir.Value] = (), stops_at_source: bool = False
) -> list[ir.Node]:
    """Extend these nodes with the chain of pointwise arithmetic behind them.

    The chain may read single numbers, the source and the values in `also`. With `stops_at_source`, it ends at the
    first node that reads the source.
    """
    nodes = list(start)
    while len(nodes) < _MOST_NODES:
        result = nodes[-1].outputs[0]
        node = sole_reader(result)
        if node is None or not _is_pointwise(node):
            break
        if not all(is_constant(value) or value in (source, result, *also) for value in node.inputs):
            break
        nodes.append(node)
        if stops_at_source and source in node.inputs:
            break
    return nodes


def _take_over(
    editor: Editor, nodes: list[ir.Node], last: ir.Node, kind: str, inputs: list[ir.Value], settings: dict[str, Any]
) -> None:
    """Put one node of type `kind` in the place of `last`. It inherits the names of all the nodes that it fuses."""
    fused = editor.node(kind, inputs, name_of(last), settings)
    for node in nodes:
        inherit_names(fused, node)
    replace(last, fused)
