"""Make the CPU provider round a float16 model as a GPU does.

Left to itself, it computes whole runs of float16 nodes in float32 and never rounds between them, so that a model which
overflows on a GPU looks perfect.
"""

import onnx_ir as ir

from quantkit.graph.editor import Editor
from quantkit.graph.element_types import ElementTypes
from quantkit.graph.float16_hazards import selects
from quantkit.graph.nodes import op
from quantkit.passes.prepare.to_float32 import widen

_HALF = ir.DataType.FLOAT16


def computes_in_float16(model: ir.Model) -> bool:
    """Return whether a model uses float16 for more than its inputs and outputs."""
    if any(value.dtype == _HALF for value in model.graph.initializers.values()):
        return True
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.dtype == _HALF and not (op(node) == "Cast" and value.is_graph_output()):
                return True
    return False


def with_float16_rounding(model: ir.Model) -> ir.Model:
    """Return a copy that computes each node in float32, and rounds each result that is of float16 in the model.

    A result that is too large becomes infinite. Sums inside a node stay exact, as on a GPU that accumulates in float32.
    The copy must be run without optimisations, since the runtime's fusions swallow Casts.
    """
    model = model.clone()
    types = ElementTypes(model)
    results = []
    for node in model.graph.all_nodes():
        if op(node) == "Cast" or not selects(node):
            results += [value for value in node.outputs if value.name and types.of(value) == _HALF]
    widen(model, _HALF)
    editor = Editor(model)
    for value in results:
        narrow = editor.after(value, "Cast", [], "rounded", to=_HALF).outputs[0]
        editor.after(narrow, "Cast", [], "widened", to=ir.DataType.FLOAT)
        narrow.type = ir.TensorType(_HALF)
    return model
