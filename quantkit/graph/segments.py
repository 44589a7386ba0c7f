"""Extracts part of a graph as a model of its own."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from quantkit.graph.nodes import is_constant, name_of, subgraphs_of


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the values that a node reads from its own graph or an outer one, including those that its bodies read."""
    yield from (value for value in node.inputs if value is not None)
    for body in subgraphs_of(node):
        for inner in body:
            yield from (value for value in reads(inner) if value.graph is not body)


def segment(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    types: Mapping[str, ir.TypeProtocol] | None = None,
) -> ir.Model:
    """Return a model of just these nodes.

    What they read from elsewhere becomes a constant, or an input of any shape. `types` overrides the types of those
    inputs, by name.
    """
    produced: set[ir.Value] = set()
    read: list[ir.Value] = []
    for node in nodes:
        produced.update(node.outputs)
        read.extend(reads(node))
    outside = [value for value in dict.fromkeys(read) if value not in produced]
    inputs = [value for value in outside if not is_constant(value)]
    constants = [value for value in outside if is_constant(value)]
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=constants, opset_imports=dict(model.opset_imports), name="segment"
    )
    graph = view.clone()
    for node in graph:
        for value in node.outputs:
            value.shape = None
    for value in graph.inputs:
        value.shape = None
        value.type = (types or {}).get(name_of(value), value.type)
    return ir.Model(graph, ir_version=model.ir_version)
