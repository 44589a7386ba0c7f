"""This pass writes a final 1x1 convolution as a matrix product.

An integer convolution rounds its output to 8 bits, and a detector's boxes pay for that with no later layer to average
it away. An integer matrix product can put out floats.
"""

from dataclasses import replace as changed

import numpy as np

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.precision import Precision
from quantkit.core.modes import Mode
from quantkit.graph.affine import is_padded
from quantkit.graph.editor import Editor, replace
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import attribute, leading_to, name_of


def lower_heads(draft: Draft) -> Changes:
    """Replace each 1x1 convolution that no other integer layer follows by a MatMul with a float output."""
    graph = draft.model.graph
    plan = draft.plan
    changes = Changes()
    if not plan.scheme.target.spares_output_quantization:
        return changes
    editor = Editor(draft.model)
    layers = {layer.node: layer for layer in plan.integer_layers()}
    feeds_a_layer = leading_to(layers, graph)
    for node, layer in layers.items():
        is_final = node.graph is graph and node not in feeds_a_layer
        if is_final and node not in plan.fused and _is_pointwise(layer):
            _write_as_matmul(editor, layer, draft, changes)
            changes.places += 1
    return changes


def _is_pointwise(layer: Layer) -> bool:
    if layer.kernel != (1, 1) or layer.groups != 1 or not layer.owns_weight:
        return False
    return set(attribute(layer.node, "strides", (1,))) == {1} and not is_padded(layer.node)


def _write_as_matmul(editor: Editor, layer: Layer, draft: Draft, changes: Changes) -> None:
    """Write the convolution as a Transpose to channels-last, a MatMul, an Add and a Transpose back."""
    plan = draft.plan
    conv = layer.node
    name = name_of(conv)
    bias = layer.bias().astype(np.float32)
    pixels = editor.before(conv, "Transpose", [layer.source], f"{name}_pixels", perm=[0, 2, 3, 1])
    transpose = pixels.producer()
    assert transpose is not None
    writer = plan.writers.get(layer.source)
    if writer is not None:
        # The input is already quantized, so the Transpose moves integers.
        precision = Precision(Mode.INTEGER, plan.activations(writer))
        changes.placements[transpose] = Placement(precision, quantized_inputs=(0,), rounds_output=True)
    if stats := draft.statistics.get(name_of(layer.source)):
        shape = stats.shape and tuple(stats.shape[axis] for axis in (0, 2, 3, 1))
        changes.statistics[name_of(pixels)] = changed(stats, shape=shape, axis=-1 if stats.axis == 1 else None)
    layer.weight.write(np.ascontiguousarray(layer.weight.matrix().T))
    product = editor.node("MatMul", [pixels, layer.weight.value], name)
    replace(conv, product)
    changes.placements[product] = changed(plan.placements[conv], rounds_output=False)
    maps = product.outputs[0]
    editor.after(maps, "Transpose", [], "maps", perm=[0, 3, 1, 2])
    maps.shape = None
    # The bias has the product's own rank, so that the runtime does not fuse the two into a float Gemm.
    editor.after(maps, "Add", [editor.constant(bias.reshape(1, 1, 1, -1), f"{name}_bias")], "bias")
