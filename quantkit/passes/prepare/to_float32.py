"""Makes a float16 or float64 model compute in float32, as integer kernels need."""

import onnx_ir as ir

from quantkit.graph.editor import Editor, retype_attributes, set_constant
from quantkit.graph.nodes import IN_FLOAT32, all_values, name_of
from quantkit.graph.weighted import find_products
from quantkit.passes.prepare.folding import lazy_cast

_FLOAT = ir.DataType.FLOAT


def compute_in_float32(model: ir.Model) -> int:
    """Convert the model's inner tensors to float32, and return how many. Its inputs and outputs keep their types."""
    # A float32 model may use float64 for a few values on purpose, so only float64 weights make it a float64 model.
    weights = (product.weight for product in find_products(model))
    has_double_weights = any(weight is not None and weight.dtype == ir.DataType.DOUBLE for weight in weights)
    converted = widen(model, ir.DataType.FLOAT16)
    if has_double_weights:
        converted += widen(model, ir.DataType.DOUBLE)
    return converted


def widen(model: ir.Model, dtype: ir.DataType) -> int:
    """Turn every tensor of this type into float32, with Casts at the model's inputs and outputs."""
    values = [value for value in all_values(model) if value.dtype == dtype]
    if not values:
        return 0
    editor = Editor(model)
    for node in model.graph.all_nodes():
        node.meta[IN_FLOAT32] = any(value.dtype == _FLOAT for value in node.outputs)
    inputs = [value for value in model.graph.inputs if value.dtype == dtype]
    outputs = [value for value in model.graph.outputs if value.dtype == dtype and value.producer()]
    for value in values:
        if value.const_value is not None and value not in inputs:
            set_constant(value, lazy_cast(value.const_value, _FLOAT))
        elif isinstance(value.type, ir.SequenceType | ir.OptionalType):
            value.type = type(value.type)(ir.TensorType(_FLOAT))
        elif value not in inputs:
            value.type = ir.TensorType(_FLOAT)
    for node in model.graph.all_nodes():
        retype_attributes(node, dtype, _FLOAT)
    for value in inputs:
        uses = list(value.uses())
        as_float32 = editor.before(model.graph[0], "Cast", [value], f"{name_of(value)}_float32", to=_FLOAT)
        as_float32.type = ir.TensorType(_FLOAT)
        as_float32.shape = value.shape
        for node, index in uses:
            node.replace_input_with(index, as_float32)
    for value in dict.fromkeys(outputs):
        uses = list(value.uses())
        cast = editor.after(value, "Cast", [], dtype.name.lower(), to=dtype)
        cast.outputs[0].type = ir.TensorType(dtype)
        # Only the output is cast back. The nodes that read it go on in float32.
        for node, index in uses:
            node.replace_input_with(index, value)
    for node in model.graph.all_nodes():
        # Only the Casts at the model's ends have no mark yet.
        node.meta.setdefault(IN_FLOAT32, False)
    return len(values)
