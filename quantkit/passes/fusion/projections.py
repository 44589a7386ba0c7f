"""Frees the matrix products of tokens from the reshapes and the picking of channels around them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, hand_on, insert, set_constant
from quantkit.graph.layers import Layer, find_layers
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
    readers,
    sole_reader,
    tensor_array,
)
from quantkit.graph.operators import Family
from quantkit.graph.symbolic.facts import Facts
from quantkit.passes.fusion.matching import NoMatch, nodes_of_type, rewrite_each
from quantkit.passes.fusion.operands import PICKS_HEADS


@dataclass(frozen=True)
class _PackedProduct:
    """A MatMul that computes several projections at once, and the Gather nodes that pick each one's channels."""

    layer: Layer
    gathers: list[ir.Node]

    def channel_order(self) -> Array:
        """Return the output channels in the order in which the Gather nodes pick them."""
        return np.concatenate([array_of(input_of(gather, 1)).ravel() for gather in self.gathers])


def unflatten_products(editor: Editor, facts: Facts) -> None:
    """Turn each Gemm into a MatMul of tokens, where a model lays its tokens out as a matrix for it and back again."""
    layers = find_layers(editor.model)

    def unflatten(gemm: ir.Node) -> None:
        if gemm not in layers or not layers[gemm].is_linear or attribute(gemm, "transB"):
            raise NoMatch("the Gemm is no plain linear layer")
        before = input_of(gemm).producer()
        after = sole_reader(gemm.outputs[0])
        if before is None or after is None or not op(before) == op(after) == "Reshape":
            raise NoMatch("the Gemm is not between two Reshape nodes")
        weight = layers[gemm].weight
        tokens = input_of(before)
        result = after.outputs[0]
        *leading, channels = facts.shape(tokens)
        if channels != weight.columns or facts.shape(result) != (*leading, weight.rows):
            raise NoMatch("the result does not get the tokens' layout back")
        product = editor.node("MatMul", [tokens, gemm.inputs[1]], name_of(gemm))
        value = insert(after, product)
        # The MatMul takes over the layer's name. The Gemm, which is left unused, takes the spare one.
        spare_name = product.name
        product.name = gemm.name
        gemm.name = spare_name
        inherit_names(product, gemm)
        inherit_type(product, gemm)
        if bias := optional_input(gemm, 2):
            value = editor.before(after, "Add", [value, bias], f"{product.name}_bias")
        hand_on(result, value)

    rewrite_each(nodes_of_type(editor.model, "Gemm"), unflatten)


def fix_head_shapes(editor: Editor, facts: Facts) -> None:
    """Give a constant shape to each Reshape that cuts a projection into heads. Its width is that of its weights."""
    results = {layer.result for layer in find_layers(editor.model).values() if layer.family is Family.MATRIX}

    def fix(reshape: ir.Node) -> None:
        source = input_of(reshape)
        if source not in results or is_constant(reshape.inputs[1]):
            raise NoMatch("the Reshape has no computed shape for a projection")
        leading = facts.shape(source)[:-1]
        shape = facts.shape(reshape.outputs[0])
        heads = shape[len(leading) :]
        if shape[: len(leading)] != leading or not all(isinstance(size, int) for size in heads):
            raise NoMatch("the Reshape does more than cut the last axis")
        editor.set_input(reshape, 1, np.array([*[0] * len(leading), *heads]), f"{reshape.name}_shape")
        reshape.attributes.pop("allowzero", None)

    rewrite_each(nodes_of_type(editor.model, "Reshape"), fix)


def split_packed_products(editor: Editor) -> None:
    """Replace the Gather nodes that pick queries, keys and values out of one product with a single Split.

    The weights' columns are first put in the order in which they are picked.
    """
    products_by_weight: dict[ir.Value, list[_PackedProduct]] = defaultdict(list)
    for layer in find_layers(editor.model).values():
        if op(layer.node) != "MatMul" or not layer.is_linear or layer.result.is_graph_output():
            continue
        gathers = readers(layer.result)
        if len(gathers) > 1 and all(map(_picks_channels, gathers)):
            products_by_weight[layer.weight.value].append(_PackedProduct(layer, gathers))
    for weight, products in products_by_weight.items():
        order = products[0].channel_order()
        all_channels = np.arange(products[0].layer.weight.rows)
        if not np.array_equal(np.sort(order), all_channels):
            continue
        # The branches of a merged model share their weights, so every reader must want the same order.
        if len(products) != len(weight.uses()):
            continue
        if not all(np.array_equal(product.channel_order(), order) for product in products):
            continue
        if not np.array_equal(order, all_channels):
            _reorder_columns(weight, order)
        for product in products:
            layer = product.layer
            if layer.bias_site():
                layer.write_bias(editor, layer.bias()[order])
            _split(editor, layer.result, product.gathers)


def gather_in_runs(editor: Editor) -> None:
    """Make each Gather that still picks heads out of [batch, tokens, channels] copy whole runs of channels.

    Along the last axis, the runtime copies one value at a time, which can take longer than the attention itself.
    """
    for gather in nodes_of_type(editor.model, "Gather"):
        if not gather.meta.get(PICKS_HEADS):
            continue
        channels = array_of(input_of(gather, 1))
        breaks = np.flatnonzero(np.diff(channels) != 1) + 1
        run_starts = channels[[0, *breaks]]
        run_length = int(np.gcd.reduce([*run_starts, *breaks, len(channels)]))
        if run_length == 1:
            continue
        _copy_in_runs(editor, gather, channels, run_length)


def _copy_in_runs(editor: Editor, gather: ir.Node, channels: Array, run_length: int) -> None:
    """Replace a Gather of channels by one of runs, for which the last axis is cut into [runs, run_length]."""
    name = name_of(gather)

    def add(op_type: str, value: ir.Value, *operands: Array | list[int], **attributes: int) -> ir.Value:
        constants = [editor.constant(np.array(operand, np.int64), f"{name}_runs") for operand in operands]
        return editor.before(gather, op_type, [value, *constants], f"{name}_{op_type.lower()}", **attributes)

    used_channels = int(channels.max()) + 1
    trimmed = add("Slice", input_of(gather), [0], [used_channels], [-1])
    runs = add("Reshape", trimmed, [0, 0, used_channels // run_length, run_length])
    picked_runs = add("Gather", runs, channels[::run_length] // run_length, axis=2)
    hand_on(gather.outputs[0], add("Reshape", picked_runs, [0, 0, len(channels)]))


def _picks_channels(node: ir.Node) -> bool:
    return op(node) == "Gather" and attribute(node, "axis") == -1 and is_constant(node.inputs[1])


def _reorder_columns(weight: ir.Value, order: Array) -> None:
    """Permute a constant matrix's columns lazily, so that no second copy of it is held."""
    tensor = weight.const_value
    assert tensor is not None
    reordered = ir.LazyTensor(lambda: ir.Tensor(tensor_array(tensor)[:, order]), tensor.dtype, ir.Shape(dims(weight)))
    set_constant(weight, reordered)


def _split(editor: Editor, packed: ir.Value, gathers: list[ir.Node]) -> None:
    """Cut the packed result into consecutive pieces, and put each in the place of one Gather's output.

    The caller has put the weights in the order of the Gathers' indices, so one cheap Split can replace them all.
    """
    widths = editor.constant(np.array([dims(input_of(node, 1))[0] for node in gathers]), f"{packed.name}_widths")
    split = editor.node("Split", [packed, widths], f"{packed.name}_split", {"axis": -1}, outputs=len(gathers))
    insert(gathers[0], split)
    for node, piece in zip(gathers, split.outputs, strict=True):
        hand_on(node.outputs[0], piece)
