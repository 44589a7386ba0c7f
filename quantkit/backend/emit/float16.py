"""A float16 model is widened to float32 to be quantized. This module narrows the result again, with its scales."""

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, absorb, bypass, prune, retype_attributes
from quantkit.graph.nodes import IN_FLOAT32, all_values, array_of, attribute, input_of, is_constant, op, subgraphs_of
from quantkit.graph.shapes import infer_shapes

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT


def restore_float16(model: ir.Model) -> None:
    """Put the model back into float16. What it computed in float32 to begin with, such as a norm, stays so."""
    infer_shapes(model)
    converter = _Converter(Editor(model))
    nodes = list(model.graph.all_nodes())
    node_types = _compute_types(nodes)
    body_types = {}
    for node in nodes:
        for body in subgraphs_of(node):
            body_types[body] = node_types[node]
    # These are noted first, because the types change below.
    floats = {value for value in all_values(model) if value.dtype == _FLOAT and not is_constant(value)}
    declared_types = {value: value.dtype for value in model.graph.outputs}
    for body, body_type in body_types.items():
        for value in floats.intersection(body.inputs):
            value.dtype = body_type
    for node in nodes:
        _retype_node(node, node_types[node], floats, converter)
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            if value not in floats:
                continue
            dtype = body_types.get(graph) or declared_types[value] or _FLOAT
            if value.dtype != dtype:
                result = converter.converted(value, dtype, graph)
                graph.outputs[index] = result
                # The output keeps its name.
                value.name, result.name = result.name, value.name
    for node in nodes:
        if op(node) == "Cast" and input_of(node).dtype == attribute(node, "to"):
            _drop_cast(node)
    prune(model)


def _compute_types(nodes: list[ir.Node]) -> dict[ir.Node, ir.DataType]:
    """Return the float type in which each node is to compute. A Q or DQ node has that of its first reader."""
    types: dict[ir.Node, ir.DataType] = {}
    for node in reversed(nodes):
        if op(node) in ("QuantizeLinear", "DequantizeLinear") and node.outputs[0].consumers():
            types[node] = types[node.outputs[0].consumers()[0]]
        else:
            types[node] = _FLOAT if node.meta.get(IN_FLOAT32) else _HALF
    return types


class _Converter:
    """The converter gives tensors another float type. It converts a constant once, and others once in each graph."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._copies: dict[tuple[ir.Value, ir.DataType, object], ir.Value] = {}

    def converted(self, value: ir.Value, dtype: ir.DataType, anchor: ir.Node | ir.Graph) -> ir.Value:
        """Return the value in this type. A new Cast goes before the anchor, or at the end of it if that is a graph."""
        graph = anchor if isinstance(anchor, ir.Graph) else anchor.graph
        key = (value, dtype, None if is_constant(value) else graph)
        if key in self._copies:
            return self._copies[key]
        if value.dtype == dtype:
            return value
        if is_constant(value):
            copy = self._editor.constant(_as_float16(array_of(value)), f"{value.name}_float16")
        else:
            copy = self._editor.before(anchor, "Cast", [value], f"{value.name}_cast", to=dtype)
            copy.type = ir.TensorType(dtype)
            copy.shape = value.shape
        self._copies[key] = copy
        return copy


def _retype_node(node: ir.Node, dtype: ir.DataType, floats: set[ir.Value], converter: _Converter) -> None:
    """Make a node read and write this float type. `floats` holds the activations that were float32."""
    for slot, value in enumerate(node.inputs):
        if value is not None and (value in floats or value.dtype == _FLOAT) and op(node) != "Cast":
            input_type = _FLOAT if _takes_only_float32(node, slot) else dtype
            node.replace_input_with(slot, converter.converted(value, input_type, node))
    if dtype == _HALF:
        retype_attributes(node, _FLOAT, _HALF)
        for output in floats.intersection(node.outputs):
            output.dtype = _HALF


def _as_float16(array: Array) -> Array:
    """Convert to float16. A finite value that is too large saturates, and does not become infinite."""
    largest = np.finfo(np.float16).max
    return np.where(np.isfinite(array), np.clip(array, -largest, largest), array).astype(np.float16)


def _takes_only_float32(node: ir.Node, slot: int) -> bool:
    """Return whether the operator's schema allows nothing but float32 for this input."""
    if not onnx.defs.has(node.op_type, node.domain):
        return False
    inputs = onnx.defs.get_schema(node.op_type, node.domain).inputs
    return inputs[min(slot, len(inputs) - 1)].type_str == "tensor(float)"


def _drop_cast(cast: ir.Node) -> None:
    """Remove a Cast that changes nothing, as many do once the model is narrowed back to float16.

    Before a graph output, its producer must be able to take over the name.
    """
    source = input_of(cast)
    result = cast.outputs[0]
    if not result.is_graph_output():
        bypass(cast)
        return
    producer = source.producer()
    can_be_renamed = source.graph is result.graph and not source.is_graph_output()
    if producer is not None and can_be_renamed and len(producer.outputs) == 1:
        absorb(producer, cast)
