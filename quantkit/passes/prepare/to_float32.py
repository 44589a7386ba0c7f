"""A float16 or float64 model, made to compute in float32, as integer kernels need. Its interface stays."""

import onnx_ir as ir

from quantkit.graph.editor import Editor, retype_attributes, set_constant
from quantkit.graph.nodes import IN_FLOAT32, all_values, name_of
from quantkit.graph.weighted import find_products
from quantkit.passes.prepare.folding import lazy_cast

_HALF, _FLOAT, _DOUBLE = ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE


def compute_in_float32(model: ir.Model) -> int:
    # A float32 model may use float64 for a few values on purpose.
    is_double = any(each.weight is not None and each.weight.dtype == _DOUBLE for each in find_products(model))
    return _retype(model, _HALF) + (_retype(model, _DOUBLE) if is_double else 0)


def _retype(model: ir.Model, kind: ir.DataType) -> int:
    values = [value for value in all_values(model) if value.dtype == kind]
    if not values:
        return 0
    editor = Editor(model)
    for node in model.graph.all_nodes():
        node.meta[IN_FLOAT32] = any(value.dtype == _FLOAT for value in node.outputs)
    inputs = [value for value in model.graph.inputs if value.dtype == kind]
    outputs = [value for value in model.graph.outputs if value.dtype == kind and value.producer()]
    for value in values:
        if value.const_value is not None and value not in inputs:
            set_constant(value, lazy_cast(value.const_value, _FLOAT))
        elif isinstance(value.type, ir.SequenceType | ir.OptionalType):
            value.type = type(value.type)(ir.TensorType(_FLOAT))
        elif value not in inputs:
            value.type = ir.TensorType(_FLOAT)
    for node in model.graph.all_nodes():
        retype_attributes(node, kind, _FLOAT)
    for value in inputs:
        uses = list(value.uses())
        wide = editor.before(model.graph[0], "Cast", [value], f"{name_of(value)}_float32", to=_FLOAT)
        wide.type, wide.shape = ir.TensorType(_FLOAT), value.shape
        for node, index in uses:
            node.replace_input_with(index, wide)
    for value in dict.fromkeys(outputs):
        uses = list(value.uses())
        editor.after(value, "Cast", [], kind.name.lower(), to=kind).outputs[0].type = ir.TensorType(kind)
        for node, index in uses:
            node.replace_input_with(index, value)
    return len(values)
