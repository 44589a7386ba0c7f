"""RMS norms and GELUs. Their arithmetic is run on test values, so any way of spelling it is recognised."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, replace
from quantkit.graph.fusion.probe import Probe, count_matches, require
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
    size_along,
    sole_reader,
)

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Tanh", "Cast")
# No exporter spells either in more nodes.
_MOST_NODES = 12
# Exporters round sqrt(2 / pi) and its like to this.
_TOLERANCE = 1e-4


def fuse_rms_norms(editor: Editor, probe: Probe) -> int:
    return count_matches(editor.model, "ReduceMean", partial(_fuse_rms_norm, editor, probe))


def fuse_tanh_gelus(editor: Editor, probe: Probe) -> int:
    return count_matches(editor.model, "Tanh", partial(_fuse_gelu, editor, probe))


def _fuse_rms_norm(editor: Editor, probe: Probe, mean: ir.Node) -> None:
    square = input_of(mean).producer()
    require(op(square) in ("Pow", "Mul"))
    assert square is not None
    source = input_of(square)
    # Behind a centring, it is a LayerNorm, which the runtime fuses by itself.
    require(op(source.producer()) != "Sub")
    nodes = _followers([square, mean], source, stops_at_source=True)
    epsilon = next(
        (scalar_of(value) for node in nodes if op(node) == "Add" for value in node.inputs if scalar_of(value)), 0
    )
    run = probe.runs_of(nodes[-1].outputs[0])[-1]
    shape = probe.shape(source, run)
    # Rows of several sizes, of which the smallest show the epsilon.
    test = np.random.default_rng(0).standard_normal((*[3] * (len(shape) - 1), shape[-1])).astype(np.float32)
    test *= np.float32(10) ** -np.arange(3 ** (len(shape) - 1), dtype=np.float32).reshape(*test.shape[:-1], 1).clip(
        0, 4
    )
    wanted = test / np.sqrt(np.square(test).mean(-1, keepdims=True) + epsilon)
    got = probe.replay(editor.model, nodes, nodes[-1].outputs[0], run)({source: test})
    require(got.shape == wanted.shape and np.allclose(got, wanted, _TOLERANCE, _TOLERANCE))
    last, scale = nodes[-1], None
    if (follower := sole_reader(last.outputs[0])) and op(follower) == "Mul":
        factor = other_input(follower, last.outputs[0])
        if is_constant(factor) and dims(factor) == shape[-1:]:
            last, scale = follower, factor
    require(scale or probe.is_exhaustive or size_along(source, -1))
    scale = scale or editor.constant(np.ones(shape[-1], np.float32), f"{last.name}_scale")
    _take_over(editor, nodes, last, "RMSNormalization", [source, scale], {"epsilon": float(epsilon or 0)})


def _fuse_gelu(editor: Editor, probe: Probe, tanh: ir.Node) -> None:
    nodes, pending, sources = {tanh}, [input_of(tanh)], set()
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and _is_pointwise(node) and all(reader in nodes for reader in readers(value)):
            nodes.add(node)
            pending += [each for each in node.inputs if each is not None and not is_constant(each)]
        else:
            sources.add(value)
    sources -= {node.outputs[0] for node in nodes}
    require(len(sources) == 1 and len(nodes) <= _MOST_NODES)
    [source] = sources
    # Half of the input may be taken before the rest is known.
    halves = [node for node in readers(source) if node not in nodes and _is_scaling(node)]
    assert tanh.graph is not None
    chain = _followers([tanh], source, also=[node.outputs[0] for node in halves])
    test = np.linspace(-6, 6, 97, dtype=np.float32)
    wanted = test / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (test + 0.044715 * test**3)))
    require(len(chain) > 2)
    piece = [node for node in tanh.graph if node in nodes or node in chain or node in halves]
    got = probe.replay(editor.model, piece, chain[-1].outputs[0], probe.runs_of(tanh.outputs[0])[-1])({source: test})
    require(np.allclose(got.ravel(), wanted, _TOLERANCE, _TOLERANCE))
    _take_over(editor, piece, chain[-1], "Gelu", [source], {"approximate": "tanh"})


def _is_pointwise(node: ir.Node) -> bool:
    return op(node) in _ARITHMETIC and all(scalar_of(each) is not None for each in node.inputs if is_constant(each))


def _is_scaling(node: ir.Node) -> bool:
    return op(node) in ("Mul", "Div") and _is_pointwise(node) and any(map(is_constant, node.inputs))


def _followers(
    start: list[ir.Node], source: ir.Value, also: Sequence[ir.Value] = (), stops_at_source: bool = False
) -> list[ir.Node]:
    """With the arithmetic that goes on from them, for as long as it reads only the source and single numbers."""
    nodes = list(start)
    while len(nodes) < _MOST_NODES and (node := sole_reader(nodes[-1].outputs[0])) and _is_pointwise(node):
        if not all(is_constant(each) or each in (source, nodes[-1].outputs[0], *also) for each in node.inputs):
            break
        nodes.append(node)
        if stops_at_source and source in node.inputs:
            break
    return nodes


def _take_over(
    editor: Editor, nodes: list[ir.Node], last: ir.Node, kind: str, inputs: list[ir.Value], settings: dict[str, Any]
) -> None:
    fused = editor.node(kind, inputs, name_of(last), settings)
    for node in nodes:
        inherit_names(fused, node)
    replace(last, fused)
