"""Each weighted node runs as it was assigned, or else in the nearest way that the target has."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment, Choice
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.precision import IN_FLOAT, Precision, Reason
from quantkit.backend.plan.targets import Target
from quantkit.core.modes import Mode
from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import array_of, attribute, is_convolution, is_finite, op, optional_input, rank_of, readers
from quantkit.graph.operators import Family
from quantkit.graph.roles import is_multiplier

# An obstacle says why a tensor cannot be quantized, or returns None if it can.
Obstacle = Callable[[ir.Value], Reason | None]
# Weights that were written down by hand are few, so larger tensors are not examined.
_LARGEST_FORMULA = 256
# A patch embedding is cheap if it has less than this share of the matrix products' weights, and so of their time.
_CHEAP_SHARE = 0.04
# QAttention can honour only these attributes of Attention.
_ATTENTION_SETTINGS = {"num_heads", "unidirectional", "mask_filter_value", "scale", "qkv_hidden_sizes"}


def decide_layers(
    model: ir.Model,
    layers: dict[ir.Node, Layer],
    target: Target,
    assignment: Assignment,
    obstacle: Callable[[Layer], Reason | None],
) -> dict[ir.Node, Placement]:
    """Decide the precision of each layer. `obstacle` says why a layer's activations cannot be quantized."""
    decoded = _decoded_values(model, layers)
    matmul_weights = sum(math.prod(layer.weight.shape) for layer in layers.values() if not layer.has_bias_input)
    readers_of: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in layers.values():
        readers_of[layer.weight.value].append(layer)

    def decide(layer: Layer, choice: Choice) -> Placement:
        asked = choice.precision
        if asked.mode is Mode.FLOAT:
            return Placement(asked, choice.reason)
        if not all(is_finite(weight.value) for weight in layer.weights):
            return Placement(IN_FLOAT, Reason.NON_FINITE_WEIGHTS)
        if layer.source in decoded and _is_formula(layer.weight):
            return Placement(IN_FLOAT, Reason.DECODES)
        if target.has_only_blocks:
            return _in_blocks_or_float(layer, choice, readers_of[layer.weight.value], assignment)
        if layer.family is Family.TABLE:
            return Placement(asked.stored(), Reason.TABLE)
        match asked.mode:
            case Mode.INTEGER if target.spares_output_quantization and _embeds_patches(layer, matmul_weights):
                hindrance: Reason | None = Reason.PATCH_EMBEDDING
            case Mode.INTEGER if _is_too_wide_for_fp8(layer, asked, target):
                return Placement(IN_FLOAT, Reason.NO_FP8_KERNEL)
            case Mode.INTEGER:
                hindrance = _why_no_kernel(layer, target, target.weighted_ops) or obstacle(layer)
            case Mode.DYNAMIC:
                hindrance = _why_no_kernel(layer, target, target.dynamic_ops)
                if layer.family is not Family.MATRIX or not layer.is_linear:
                    # Such a layer has no tokens to give scales to.
                    asked = asked.dynamic()
            case Mode.BLOCKS:
                hindrance = _why_no_blocks(layer, layers, assignment) or _why_blocks_are_misread(layer, asked, target)
            case _:
                hindrance = None
        return fallback(layer, asked, target, hindrance) if hindrance else Placement(asked, choice.reason)

    return {node: decide(layer, assignment.of(node)) for node, layer in layers.items()}


def _in_blocks_or_float(layer: Layer, choice: Choice, sharers: list[Layer], assignment: Assignment) -> Placement:
    """Place a layer on a target that has only block-wise kernels. `sharers` are all the layers that read its weight."""
    if not _has_block_kernel(layer):
        return Placement(IN_FLOAT, Reason.NO_BLOCK_KERNEL)
    if not all(_has_block_kernel(other) and other.weight.order == layer.weight.order for other in sharers):
        return Placement(IN_FLOAT, Reason.TIED)
    # A tied weight is stored once, so it has 8 bits if any of its readers is to have more than the default.
    for other in (layer, *sharers):
        other_choice = assignment.of(other.node)
        if other_choice.precision not in (assignment.default, IN_FLOAT):
            return Placement(assignment.default.in_8_bit_blocks(), other_choice.reason)
    return Placement(choice.precision, choice.reason)


def _has_block_kernel(layer: Layer) -> bool:
    return op(layer.node) == "Gather" or (layer.family is Family.MATRIX and layer.is_linear)


def fallback(layer: Layer, asked: Precision, target: Target, reason: Reason) -> Placement:
    """Place a layer that cannot run as asked: on a dynamic kernel where that helps, or else with 8-bit storage only."""
    has_dynamic_kernel = _why_no_kernel(layer, target, target.dynamic_ops) is None
    if has_dynamic_kernel and reason is Reason.TIED:
        return Placement(asked.dynamic(per_token=layer.reads_tokens), reason)
    if has_dynamic_kernel and asked.mode is Mode.INTEGER and not is_convolution(layer.node):
        if layer.family in (Family.RECURRENT, Family.ATTENTION):
            return Placement(asked.dynamic(), Reason.ONLY_DYNAMIC)
        if reason is Reason.UNSEEN:
            return Placement(asked.dynamic(), reason)
    return Placement(asked.stored(), reason)


def _embeds_patches(layer: Layer, matmul_weights: int) -> bool:
    """Return whether this convolution only turns whole patches into tokens for far larger matrix products."""
    whole_patches = max(layer.kernel, default=1) > 1 and tuple(attribute(layer.node, "strides", ())) == layer.kernel
    to_tokens = all(op(node) in ("Reshape", "Flatten", "Transpose") for node in readers(layer.node.outputs[0]))
    return whole_patches and to_tokens and math.prod(layer.weight.shape) < _CHEAP_SHARE * matmul_weights


def _is_too_wide_for_fp8(layer: Layer, asked: Precision, target: Target) -> bool:
    """Return whether fp8 is asked of a convolution whose window is larger than the target's fp8 kernels take."""
    in_fp8 = asked.weights is not None and asked.weights.type.is_float
    return in_fp8 and math.prod(layer.kernel) > (target.largest_fp8_window or math.inf)


def _why_no_blocks(layer: Layer, layers: dict[ir.Node, Layer], assignment: Assignment) -> Reason | None:
    """Return why a layer cannot have block-wise weights, or None if it can."""
    if layer.family is not Family.MATRIX or not layer.is_linear:
        return Reason.NO_BLOCK_KERNEL
    precision = assignment.of(layer.node).precision
    # A tied weight is stored once, in a form that all of its readers can use.
    for reader in layer.weight.value.consumers():
        other = layers.get(reader)
        reads_alike = other is not None and other.is_linear and other.weight.order == layer.weight.order
        if not reads_alike or assignment.of(reader).precision not in (precision, IN_FLOAT):
            return Reason.TIED
    return None


def _why_blocks_are_misread(layer: Layer, asked: Precision, target: Target) -> Reason | None:
    """Return a reason if the layer's rows need padding, and the target cannot read padded blocks."""
    assert asked.weights is not None
    if target.built_by_tensorrt and layer.weight.rows == 1:
        # TensorRT refuses a blocked DequantizeLinear with a single scale, and one row saves next to nothing.
        return Reason.NO_BLOCK_KERNEL
    if target.built_by_tensorrt and layer.weight.columns % asked.weights.block_size:
        return Reason.SHORT_BLOCK
    is_padded = needs_padding(layer.weight.columns, asked.weights.block_size, asked.weights.type.bits)
    return Reason.PADDED_BLOCKS if is_padded and not target.pads_blocks else None


def needs_padding(columns: int, block_size: int, bits: int) -> bool:
    """Return whether a row leaves its last block short, or half of its last byte of zero points empty."""
    return columns % (block_size * 8 // bits) != 0


def _why_no_kernel(layer: Layer, target: Target, kernels: frozenset[str]) -> Reason | None:
    """Return why none of these integer kernels can run the layer, or None if one can."""
    node = layer.node
    rank = len(layer.weight.shape)
    if op(node) not in kernels:
        return Reason.NO_KERNEL
    if layer.weight.slot != 1:
        return Reason.WEIGHTS_FIRST
    match layer.family:
        case Family.CONVOLUTION | Family.TRANSPOSED_CONVOLUTION if rank not in target.conv_ranks:
            return Reason.NO_KERNEL_AT_RANK
        case Family.MATRIX if max(rank_of(layer.source) or 0, rank) > (target.largest_matmul_rank or math.inf):
            return Reason.NO_KERNEL_AT_RANK
        case Family.CONVOLUTION | Family.MATRIX if layer.has_bias_input and not layer.is_linear:
            return Reason.COMPUTED_BIAS
        case Family.RECURRENT if attribute(node, "layout"):
            return Reason.UNUSUAL_SETTINGS
        case Family.ATTENTION if not _fits_qattention(node):
            return Reason.UNUSUAL_SETTINGS
    return None


def _fits_qattention(node: ir.Node) -> bool:
    """Return whether QAttention can replace an Attention node. It needs a bias, and takes no input after the cache."""
    has_equal_widths = len(set(attribute(node, "qkv_hidden_sizes", ()))) <= 1
    has_known_attributes = set(node.attributes) <= _ATTENTION_SETTINGS
    has_bias = optional_input(node, 2) is not None
    return has_equal_widths and has_known_attributes and has_bias and not any(node.inputs[5:])


def _decoded_values(model: ir.Model, layers: dict[ir.Node, Layer]) -> set[ir.Value]:
    """Return the tensors that are computed from probabilities, up to the next weighted node."""
    decoded: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        makes_probabilities = op(node) in ("Softmax", "Sigmoid") and not is_multiplier(node.outputs[0])
        if makes_probabilities or (node not in layers and any(value in decoded for value in node.inputs)):
            decoded.update(node.outputs)
    return decoded


def _is_formula(weight: Weight) -> bool:
    """Return whether the weights are a few multiples of one half, and so were written down and not trained.

    An expectation over bins and a change of box format are such formulas.
    """
    if math.prod(weight.shape) > _LARGEST_FORMULA:
        return False
    doubled = array_of(weight.value) * 2
    return bool(np.array_equal(doubled, np.rint(doubled)))
