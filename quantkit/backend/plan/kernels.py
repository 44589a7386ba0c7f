"""How each weighted node runs: as it was assigned, or else in the nearest way that the target has."""

import math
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

# Why a tensor cannot be put on a grid, or None if it can.
Obstacle = Callable[[ir.Value], Reason | None]
_LARGEST_FORMULA = 256
# Of the matrix products' weights, and so of their time.
_CHEAP_SHARE = 0.04
_ATTENTION_SETTINGS = {"num_heads", "unidirectional", "mask_filter_value", "scale", "qkv_hidden_sizes"}


def decide_layers(
    model: ir.Model,
    layers: dict[ir.Node, Layer],
    target: Target,
    assignment: Assignment,
    obstacle: Callable[[Layer], Reason | None],
) -> dict[ir.Node, Placement]:
    decoded = _decoded_values(model, layers)
    total = sum(math.prod(layer.weight.shape) for layer in layers.values() if not layer.has_bias_input)

    def decide(layer: Layer, choice: Choice) -> Placement:
        asked = choice.precision
        if asked.mode is Mode.FLOAT:
            return Placement(asked, choice.reason)
        if not all(is_finite(weight.value) for weight in layer.weights):
            return Placement(IN_FLOAT, Reason.NON_FINITE_WEIGHTS)
        if layer.source in decoded and _is_formula(layer.weight):
            return Placement(IN_FLOAT, Reason.DECODES)
        if layer.family is Family.TABLE:
            return Placement(asked.stored(), Reason.TABLE)
        match asked.mode:
            case Mode.INTEGER if target.spares_output_quantization and _embeds_patches(layer, total):
                hindrance: Reason | None = Reason.PATCH_EMBEDDING
            case Mode.INTEGER if _is_too_wide_for_fp8(layer, asked, target):
                return Placement(IN_FLOAT, Reason.NO_FP8_KERNEL)
            case Mode.INTEGER:
                hindrance = _no_kernel(layer, target, target.weighted_ops) or obstacle(layer)
            case Mode.DYNAMIC:
                hindrance = _no_kernel(layer, target, target.dynamic_ops)
                if layer.family is not Family.MATRIX or not layer.is_linear:
                    asked = asked.dynamic()  # it has no rows to scale
            case Mode.BLOCKS:
                hindrance = _no_blocks(layer, layers, assignment) or _misread_blocks(layer, asked, target)
            case _:
                hindrance = None
        return fallback(layer, asked, target, hindrance) if hindrance else Placement(asked, choice.reason)

    return {node: decide(layer, assignment.of(node)) for node, layer in layers.items()}


def fallback(layer: Layer, asked: Precision, target: Target, reason: Reason) -> Placement:
    """For a layer that cannot run as asked."""
    if reason is Reason.TIED and not _no_kernel(layer, target, target.dynamic_ops):
        return Placement(asked.dynamic(layer.reads_tokens), reason)
    if (
        asked.mode is Mode.INTEGER
        and not is_convolution(layer.node)
        and not _no_kernel(layer, target, target.dynamic_ops)
    ):
        if layer.family in (Family.RECURRENT, Family.ATTENTION):
            return Placement(asked.dynamic(), Reason.ONLY_DYNAMIC)
        if reason is Reason.UNSEEN:
            return Placement(asked.dynamic(), reason)
    return Placement(asked.stored(), reason)


def _embeds_patches(layer: Layer, matmul_weights: int) -> bool:
    """A convolution over whole patches, whose output is only laid out as tokens for far larger matrix products."""
    whole_patches = max(layer.kernel, default=1) > 1 and tuple(attribute(layer.node, "strides", ())) == layer.kernel
    to_tokens = all(op(node) in ("Reshape", "Flatten", "Transpose") for node in readers(layer.node.outputs[0]))
    return whole_patches and to_tokens and math.prod(layer.weight.shape) < _CHEAP_SHARE * matmul_weights


def _is_too_wide_for_fp8(layer: Layer, asked: Precision, target: Target) -> bool:
    in_fp8 = asked.weights is not None and asked.weights.type.is_float
    return in_fp8 and math.prod(layer.kernel) > (target.largest_fp8_window or math.inf)


def _no_blocks(layer: Layer, layers: dict[ir.Node, Layer], assignment: Assignment) -> Reason | None:
    if layer.family is not Family.MATRIX or not layer.is_linear:
        return Reason.NO_BLOCK_KERNEL
    for node in layer.weight.value.consumers():
        other = layers.get(node)
        alike = other is not None and other.is_linear and other.weight.order == layer.weight.order
        if not alike or assignment.of(node).precision not in (assignment.of(layer.node).precision, IN_FLOAT):
            return Reason.TIED  # it is stored once, in the form that all of its readers can use
    return None


def _misread_blocks(layer: Layer, asked: Precision, target: Target) -> Reason | None:
    assert asked.weights is not None
    is_padded = needs_padding(layer.weight.columns, asked.weights.block_size, asked.weights.type.bits)
    return Reason.PADDED_BLOCKS if is_padded and not target.pads_blocks else None


def needs_padding(columns: int, block_size: int, bits: int) -> bool:
    """Whether a row leaves its last block short, or half of its last byte of zero points empty."""
    return columns % (block_size * 8 // bits) != 0


def _no_kernel(layer: Layer, target: Target, kernels: frozenset[str]) -> Reason | None:
    node, rank = layer.node, len(layer.weight.shape)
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
        case Family.ATTENTION:
            uneven = len(set(attribute(node, "qkv_hidden_sizes", ()))) > 1 or set(node.attributes) - _ATTENTION_SETTINGS
            if uneven or any(node.inputs[5:]) or optional_input(node, 2) is None:
                return Reason.UNUSUAL_SETTINGS
    return None


def _decoded_values(model: ir.Model, layers: dict[ir.Node, Layer]) -> set[ir.Value]:
    """What is computed from probabilities, up to the next weighted node."""
    decoded: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        starts = op(node) in ("Softmax", "Sigmoid") and not is_multiplier(node.outputs[0])
        if starts or (node not in layers and any(value in decoded for value in node.inputs)):
            decoded.update(node.outputs)
    return decoded


def _is_formula(weight: Weight) -> bool:
    """Whether these few numbers were written down, as for an expectation over bins or a change of box format."""
    if math.prod(weight.shape) > _LARGEST_FORMULA:
        return False
    doubled = array_of(weight.value) * 2
    return bool(np.array_equal(doubled, np.rint(doubled)))
