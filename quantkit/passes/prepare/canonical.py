"""Rewrites operators into the plain forms that integer kernels exist for. Tensors are added, and none is lost."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, insert, replace
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    inherit_names,
    inherit_type,
    input_of,
    is_constant,
    name_of,
    op,
    optional_input,
    rank_of,
)
from quantkit.graph.operators import microsoft
from quantkit.graph.shapes import infer_shapes

_FUSED_WITH_ACTIVATION = (microsoft("FusedConv"), microsoft("FusedGemm"))
# These are the activations that can be unfused, each with the names of its attributes. A Clip's bounds are inputs.
_ACTIVATION_PARAMETERS = {
    "Relu": (), "Sigmoid": (), "Tanh": (), "Clip": (), "LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"),
}  # fmt: skip


def canonicalise(model: ir.Model) -> int:
    """Undo the runtime's fusions, and give Gemm, HardSwish and RotaryEmbedding their plain forms.

    Return how many nodes were added.
    """
    editor = Editor(model)
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if op(node) in _FUSED_WITH_ACTIVATION and attribute(node, "activation") in _ACTIVATION_PARAMETERS:
            _unfuse_activation(editor, node)
        elif op(node) == microsoft("FusedMatMul"):
            _unfuse_matmul(editor, node)
        # A FusedGemm has become a Gemm by this point.
        if op(node) == "Gemm" and is_constant(node.inputs[1]) and input_of(node, 1).dtype == ir.DataType.FLOAT:
            _plain_gemm(editor, node)
        elif op(node) == "HardSwish":
            write_hard_swish(editor, input_of(node), node)
        elif op(node) == "RotaryEmbedding" and rank_of(input_of(node)) == 4:
            # The heads have their own axis here. Later steps know no ranks, and take this attribute for joined heads.
            node.attributes.pop("num_heads", None)
    added = sum(1 for _ in model.graph.all_nodes()) - len(nodes)
    if added:
        infer_shapes(model)
    return added


def write_hard_swish(editor: Editor, source: ir.Value, last: ir.Node) -> ir.Node:
    """Put x * HardSigmoid(x) in the place of the node that ends a hard swish, and return the HardSigmoid."""
    multiplier = editor.node("HardSigmoid", [source], f"{last.name}_gate", {"alpha": 1 / 6, "beta": 0.5})
    inherit_names(multiplier, last)
    inherit_type(multiplier, last)
    output = insert(last, multiplier)
    output.type = source.type
    output.shape = source.shape
    replace(last, editor.node("Mul", [source, output], name_of(last)))
    return multiplier


def _unfuse_activation(editor: Editor, node: ir.Node) -> None:
    """Turn a FusedConv or FusedGemm into the standard operator, followed by any residual Add and its activation."""
    kind = attribute(node, "activation")
    parameters = list(attribute(node, "activation_params", ()))
    parameters += [attribute(node, name) for name in ("activation_alpha", "activation_beta") if name in node.attributes]
    for name in list(node.attributes):
        if name.startswith("activation"):
            del node.attributes[name]
    bounds = []
    if kind == "Clip":
        bounds = [editor.constant(np.float32(bound), f"{node.name}_bound") for bound in parameters]
    attributes = dict(zip(_ACTIVATION_PARAMETERS[kind], parameters, strict=False))
    editor.after(node.outputs[0], kind, bounds, kind, **attributes)
    residual = optional_input(node, 3)
    if residual is not None:
        # This goes directly behind the node, and so in front of the activation.
        editor.after(node.outputs[0], "Add", [residual], "sum")
        node.resize_inputs(3)
    inherit_type(node, node)
    node.op_type = node.op_type.removeprefix("Fused")
    node.domain = ""


def _unfuse_matmul(editor: Editor, node: ir.Node) -> None:
    """Turn a FusedMatMul by a constant matrix into a MatMul, with `alpha` and `transB` applied to the matrix."""
    weight = input_of(node, 1)
    if not is_constant(weight) or len(dims(weight)) != 2:
        return
    if any(attribute(node, name) for name in ("transA", "transBatchA", "transBatchB")):
        return
    array = array_of(weight) * np.float32(attribute(node, "alpha", 1.0))
    editor.set_input(node, 1, array.T if attribute(node, "transB") else array, name_of(weight))
    node.attributes.clear()
    inherit_type(node, node)
    node.op_type = "MatMul"
    node.domain = ""


def _plain_gemm(editor: Editor, node: ir.Node) -> None:
    """Reduce a Gemm to x @ W + b with one constant bias for each column, which is all that QGemm computes."""
    alpha = attribute(node, "alpha", 1.0)
    beta = attribute(node, "beta", 1.0)
    weight = input_of(node, 1)
    bias = optional_input(node, 2)
    columns = dims(weight)[0 if attribute(node, "transB") else 1]
    if attribute(node, "transA"):
        node.replace_input_with(0, editor.before(node, "Transpose", [input_of(node)], f"{node.name}_rows", perm=[1, 0]))
    for name in ("alpha", "beta", "transA"):
        node.attributes.pop(name, None)
    if alpha != 1:
        editor.set_input(node, 1, array_of(weight) * np.float32(alpha), name_of(weight))
    if bias is None:
        return
    if is_constant(bias) and (rank_of(bias) != 2 or dims(bias)[0] == 1):
        if beta != 1 or dims(bias) != (columns,):
            row = np.broadcast_to(array_of(bias).reshape(-1), columns) * np.float32(beta)
            editor.set_input(node, 2, row, name_of(bias))
        return
    # A bias that is computed, or that differs between rows, becomes an Add of its own.
    if beta != 1:
        factor = editor.constant(np.float32(beta), f"{node.name}_beta")
        bias = editor.before(node, "Mul", [bias, factor], f"{node.name}_addend")
    editor.after(node.outputs[0], "Add", [bias], "sum")
    node.resize_inputs(2)
