"""This module lets a GPU provider that has no ConstantOfShape fill tensors itself, which spares a copy for each."""

import onnx_ir as ir

from quantkit.backend.plan.gpu_kernels import GpuKernels
from quantkit.graph.editor import Editor, replace
from quantkit.graph.nodes import attribute, input_of, name_of, op, tensor_array


def fill_on_gpu(model: ir.Model, kernels: GpuKernels) -> None:
    """Replace each ConstantOfShape of floats by an Expand of its value, if the provider runs all of its readers."""
    if "ConstantOfShape" in kernels.operators:
        return
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        fill = attribute(node, "value") if op(node) == "ConstantOfShape" else None
        if fill is None or fill.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            continue
        if all(op(reader) in kernels.operators for reader in node.outputs[0].consumers()):
            value = editor.constant(tensor_array(fill).reshape(()), f"{name_of(node)}_value")
            replace(node, editor.node("Expand", [value, input_of(node)], name_of(node)))
