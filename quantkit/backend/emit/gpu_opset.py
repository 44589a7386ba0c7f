"""This module brings a finished model down to the opset that the GPU providers cover.

A kernel serves one version of its operator, and the providers lag behind the later ones. At opset 23, WebGPU leaves
ConvTranspose, most pools, Sin and Cos to the CPU. The runtime's own norm and rotary embedding need no such opset.
"""

import numpy as np
import onnx
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on, insert, prune, replace
from quantkit.graph.nodes import attribute, input_of, name_of, op, opset_of, optional_input
from quantkit.graph.operators import MICROSOFT

_GPU_OPSET = 21
# This version of the IR came with opset 21.
_GPU_IR_VERSION = 10
# Up to this opset, the operators that opset 21 has gain only types and attributes, and compute what they did.
_LAST_ALIKE_OPSET = 24
_REWRITTEN = ("RMSNormalization", "RotaryEmbedding")
# Opset 21 has none of the types that came after this one.
_LAST_TYPE = ir.DataType.INT4


def lower_opset_for_gpu(model: ir.Model) -> None:
    """Rewrite a model in opset 21, in place. One that has a node with no form there stays as it is."""
    nodes = list(model.graph.all_nodes())
    if not _GPU_OPSET < opset_of(model) <= _LAST_ALIKE_OPSET or not all(map(_has_older_form, nodes)):
        return
    editor = Editor(model)
    for node in nodes:
        if op(node) == "RMSNormalization":
            _write_norm(editor, node)
        elif op(node) == "RotaryEmbedding":
            _write_rotary_embedding(editor, node)
    prune(model)
    model.opset_imports[""] = _GPU_OPSET
    model.ir_version = _GPU_IR_VERSION
    for node in model.graph.all_nodes():
        node.version = None


def _has_older_form(node: ir.Node) -> bool:
    """Return whether the node means the same in opset 21, or can be rewritten for it."""
    if any(value is not None and (value.dtype or 0) > _LAST_TYPE for value in (*node.inputs, *node.outputs)):
        return False
    if op(node) == "RotaryEmbedding":
        # In a prepared model, only an input of [batch, tokens, channels] has a number of heads.
        return optional_input(node, 3) is not None or bool(attribute(node, "num_heads"))
    if node.domain or op(node) in _REWRITTEN or not onnx.defs.has(node.op_type):
        return True
    if not onnx.defs.has(node.op_type, _GPU_OPSET):
        return False
    schema = onnx.defs.get_schema(node.op_type, _GPU_OPSET)
    return set(node.attributes) <= set(schema.attributes) and len(node.inputs) <= schema.max_input


def _write_norm(editor: Editor, node: ir.Node) -> None:
    settings = {"axis": attribute(node, "axis", -1), "epsilon": attribute(node, "epsilon", 1e-5), "stash_type": 1}
    replace(node, editor.node("SimplifiedLayerNormalization", node.inputs, name_of(node), settings))


def _write_rotary_embedding(editor: Editor, node: ir.Node) -> None:
    """Write the runtime's RotaryEmbedding, which looks its angles up by position.

    Where each token has its own row of angles instead, the batch is laid out as one sequence that starts at zero.
    """
    name = name_of(node)
    source = input_of(node)
    cos = input_of(node, 1)
    sin = input_of(node, 2)
    if (positions := optional_input(node, 3)) is not None:
        replace(node, editor.node("RotaryEmbedding", [source, positions, cos, sin], name, node.attributes, MICROSOFT))
        return

    zero = editor.constant(np.array([0]), f"{name}_zero")
    tokens = editor.before(node, "Flatten", [source], f"{name}_rows", axis=2)
    tables = [editor.before(node, "Flatten", [table], f"{name}_rows", axis=2) for table in (cos, sin)]
    sequence = editor.before(node, "Unsqueeze", [tokens, zero], f"{name}_sequence")
    inputs = [sequence, zero, *tables]
    turned = insert(node, editor.node("RotaryEmbedding", inputs, f"{name}_turned", node.attributes, MICROSOFT))
    shape = editor.before(node, "Shape", [source], f"{name}_shape")
    hand_on(node.outputs[0], editor.before(node, "Reshape", [turned, shape], f"{name}_by_sample"))
