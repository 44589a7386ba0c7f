"""A quantized model that was widened from float16, put back: scales, and every node that computed in float16."""

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, absorb, bypass, prune, retype_attributes
from quantkit.graph.nodes import IN_FLOAT32, all_values, array_of, attribute, input_of, is_constant, op, subgraphs_of
from quantkit.graph.shapes import infer_shapes

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def restore_float16(model: ir.Model) -> None:
    """What the model itself computed in float32, such as a norm, stays so."""
    infer_shapes(model)
    editor, nodes = Editor(model), list(model.graph.all_nodes())
    types: dict[ir.Node, ir.DataType] = {}
    for node in reversed(nodes):
        # A conversion has the type of what it serves.
        follows = op(node) in ("QuantizeLinear", "DequantizeLinear") and node.outputs[0].consumers()
        if follows:
            types[node] = types[follows[0]]
        else:
            types[node] = _FLOAT if node.meta.get(IN_FLOAT32) else _HALF
    floats = {value for value in all_values(model) if value.dtype == _FLOAT and not is_constant(value)}
    declared = {value: value.dtype for value in model.graph.outputs}
    for node in nodes:
        for body in subgraphs_of(node):
            for value in floats.intersection(body.inputs):
                value.dtype = types[node]
    made: dict[tuple[ir.Value, ir.DataType, object], ir.Value] = {}

    def converted(value: ir.Value, dtype: ir.DataType, anchor: ir.Node | ir.Graph) -> ir.Value:
        key = (value, dtype, None if is_constant(value) else getattr(anchor, "graph", anchor))
        if value.dtype != dtype and key not in made:
            if is_constant(value):
                made[key] = editor.constant(_as_float16(array_of(value)), f"{value.name}_float16")
            else:
                made[key] = editor.before(anchor, "Cast", [value], f"{value.name}_cast", to=dtype)
                made[key].type, made[key].shape = ir.TensorType(dtype), value.shape
        return made.get(key, value)

    for node in nodes:
        for slot, read in enumerate(node.inputs):
            if read is not None and (read in floats or read.dtype == _FLOAT) and op(node) != "Cast":
                dtype = _FLOAT if _takes_only_float32(node, slot) else types[node]
                node.replace_input_with(slot, converted(read, dtype, node))
        if types[node] == _HALF:
            retype_attributes(node, _FLOAT, _HALF)
            for value in floats.intersection(node.outputs):
                value.dtype = _HALF
    owners = {body: types[node] for node in nodes for body in subgraphs_of(node)}
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            if value in floats and value.dtype != (dtype := owners.get(graph) or declared[value] or _FLOAT):
                graph.outputs[index] = result = converted(value, dtype, graph)
                value.name, result.name = result.name, value.name
    for node in nodes:
        if op(node) == "Cast" and input_of(node).dtype == attribute(node, "to"):
            _drop(node)
    prune(model)


def _as_float16(array: Array) -> Array:
    most = np.finfo(np.float16).max
    return np.where(np.isfinite(array), np.clip(array, -most, most), array).astype(np.float16)


def _takes_only_float32(node: ir.Node, slot: int) -> bool:
    if not onnx.defs.has(node.op_type, node.domain):
        return False
    inputs = onnx.defs.get_schema(node.op_type, node.domain).inputs
    return inputs[min(slot, len(inputs) - 1)].type_str == "tensor(float)"


def _drop(cast: ir.Node) -> None:
    source, result = input_of(cast), cast.outputs[0]
    if not result.is_graph_output():
        bypass(cast)
    elif (
        (producer := source.producer())
        and source.graph is result.graph
        and not source.is_graph_output()
        and len(producer.outputs) == 1
    ):
        absorb(producer, cast)
