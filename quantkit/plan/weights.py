"""How each weighted node runs, and the format of its weights."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import array_of, attribute, is_finite, op, optional_input, rank_of, readers
from quantkit.graph.roles import is_gate
from quantkit.plan.plan import Decision, WeightFormat
from quantkit.plan.scheme import Scheme
from quantkit.plan.selection import Selection

# Why a tensor cannot be put on a grid, or None if it can.
Obstacle = Callable[[ir.Value], str | None]
UNSEEN = "no range is known for its input or output"
_LARGEST_FORMULA = 256
# Of the matrix products' weights, and so of their time.
_CHEAP_SHARE = 0.04
_TABLES = ("Gather", "EmbedLayerNormalization")
_ATTENTION_SETTINGS = {"num_heads", "unidirectional", "mask_filter_value", "scale", "qkv_hidden_sizes"}


def decide_layers(
    model: ir.Model,
    layers: dict[ir.Node, Layer],
    scheme: Scheme,
    selection: Selection,
    obstacle: Callable[[Layer], str | None],
) -> dict[ir.Node, Decision]:
    decoded = _decoded_values(model, layers)
    total = sum(math.prod(layer.weight.shape) for layer in layers.values() if op(layer.node) == "MatMul")
    decisions = {}
    for node, layer in layers.items():
        if refusal := selection.refusal(node):
            decisions[node] = Decision("float", refusal)
        elif not all(is_finite(weight.value) for weight in layer.weights):
            decisions[node] = Decision("float", "its weights are not all finite")
        elif layer.source in decoded and _is_formula(layer.weight):
            decisions[node] = Decision("float", "it decodes the model's predictions")
        elif op(node) in _TABLES:
            decisions[node] = Decision("stored", "an embedding table")
        elif scheme.is_static and scheme.target.spares_output_grids and _embeds_patches(layer, total):
            decisions[node] = Decision(
                "stored", "a patch embedding, which is cheap and would lose most to an output grid"
            )
        elif scheme.kind == "weight-only":
            decisions[node] = _blocks(layer, layers)
        elif scheme.kind == "dynamic":
            decisions[node] = _dynamic(layer, scheme, selection)
        else:
            decisions[node] = _static(layer, scheme, selection, obstacle(layer))
    return decisions


def _embeds_patches(layer: Layer, matmul_weights: int) -> bool:
    """A convolution over whole patches, whose output is only laid out as tokens for far larger matrix products."""
    whole_patches = max(layer.kernel, default=1) > 1 and tuple(attribute(layer.node, "strides", ())) == layer.kernel
    to_tokens = all(op(node) in ("Reshape", "Flatten", "Transpose") for node in readers(layer.node.outputs[0]))
    return whole_patches and to_tokens and math.prod(layer.weight.shape) < _CHEAP_SHARE * matmul_weights


def _blocks(layer: Layer, layers: dict[ir.Node, Layer]) -> Decision:
    if op(layer.node) == "Conv" or not layer.is_linear:
        return Decision("stored", "it has no block-wise kernel")
    others = [layers.get(node) for node in layer.weight.value.consumers()]
    if all(other and other.is_linear and other.weight.order == layer.weight.order for other in others):
        return Decision("blocks")
    # A tied table is stored once, in the form that both of its readers can use.
    return Decision("stored", "its weights are tied to another kind of node")


def _no_kernel(layer: Layer, scheme: Scheme, kernels: frozenset[str]) -> str | None:
    node, target = layer.node, scheme.target
    if op(node) not in kernels:
        return f"{target.name} has no integer kernel for it"
    if layer.weight.slot != 1:
        return "its weights are its first operand"
    if op(node) in ("Conv", "ConvTranspose") and len(layer.weight.shape) not in target.conv_ranks:
        return f"{target.name} has no integer {len(layer.weight.shape) - 2}-D convolution"
    rank = max(rank_of(layer.source) or 0, len(layer.weight.shape))
    if op(node) == "MatMul" and rank > (target.largest_matmul_rank or rank):
        return f"{target.name} has no integer MatMul above rank {target.largest_matmul_rank}"
    if op(node) in ("Conv", "Gemm") and not layer.is_linear:
        return "its bias is computed"
    if op(node) == "LSTM" and attribute(node, "layout"):
        return "the integer LSTM has no batch-first layout"
    if op(node) == "Attention":
        uneven = len(set(attribute(node, "qkv_hidden_sizes", ()))) > 1 or set(node.attributes) - _ATTENTION_SETTINGS
        if uneven or any(node.inputs[5:]) or optional_input(node, 2) is None:
            return "the integer Attention lacks some of its settings"
    return None


def _dynamic(layer: Layer, scheme: Scheme, selection: Selection) -> Decision:
    if op(layer.node) == "Conv" and "Conv" not in selection.op_types:
        return Decision("stored", "ConvInteger is slower than float; --op-types Conv asks for it")
    missing = _no_kernel(layer, scheme, scheme.target.dynamic_ops)
    return Decision("stored", missing) if missing else Decision("dynamic")


def _static(layer: Layer, scheme: Scheme, selection: Selection, obstacle: str | None) -> Decision:
    reason = _no_kernel(layer, scheme, scheme.target.weighted_ops) or obstacle
    if reason is None:
        return Decision("integer")
    only_dynamic = op(layer.node) in ("LSTM", "Attention")
    runs_dynamically = _dynamic(layer, scheme, replace(selection, op_types=())).mode == "dynamic"
    if runs_dynamically and (only_dynamic or reason == UNSEEN):
        return Decision("dynamic", "its only integer kernel is dynamic" if only_dynamic else reason)
    return Decision("stored", reason)


def _decoded_values(model: ir.Model, layers: dict[ir.Node, Layer]) -> set[ir.Value]:
    """What is computed from probabilities, up to the next weighted node."""
    decoded: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        starts = op(node) in ("Softmax", "Sigmoid") and not is_gate(node.outputs[0])
        if starts or (node not in layers and any(value in decoded for value in node.inputs)):
            decoded.update(node.outputs)
    return decoded


def _is_formula(weight: Weight) -> bool:
    """Whether these few numbers were written down, as for an expectation over bins or a change of box format."""
    if math.prod(weight.shape) > _LARGEST_FORMULA:
        return False
    doubled = array_of(weight.value) * 2
    return bool(np.array_equal(doubled, np.rint(doubled)))


def choose_formats(
    layers: dict[ir.Node, Layer], decisions: dict[ir.Node, Decision], scheme: Scheme
) -> dict[ir.Value, WeightFormat]:
    """One format for each stored weight, which has to suit every node that reads it."""
    formats: dict[ir.Value, WeightFormat] = {}
    for node, layer in layers.items():
        for weight in layer.weights:
            wanted = _format(layer, weight, decisions[node], scheme)
            formats[weight.value] = _common(formats.get(weight.value, wanted), wanted)
    return formats


def _format(layer: Layer, weight: Weight, decision: Decision, scheme: Scheme) -> WeightFormat:
    kind, limit = op(layer.node), scheme.target.weight_limit
    wide = scheme.levels > 255 and decision.mode == "integer"
    if decision.mode in ("stored", "blocks") or scheme.weight_type == "uint8" or wide:
        limit = "full"
    elif limit == "pairs" and decision.mode == "integer" and layer.is_depthwise:
        limit = "full"  # depthwise kernels add in 32 bits
    elif limit == "pairs" and ("pair-limit" in scheme.skip or (kind, decision.mode) == ("Conv", "dynamic")):
        limit = "7-bit"  # ConvInteger sums in another order
    # A Q/DQ scale runs along one axis; Cast and Mul, and the integer LSTM, take any.
    any_axes = (decision.mode == "stored" and scheme.target.folds_casts) or (kind, decision.mode) == ("LSTM", "dynamic")
    per_channel = scheme.per_channel and weight.rows > 1 and (weight.row_axes == 1 or any_axes)
    return WeightFormat(weight, per_channel, "7-bit" if scheme.reduce_range else limit, decision.mode == "blocks")


def _common(a: WeightFormat, b: WeightFormat) -> WeightFormat:
    limit = max(a.limit, b.limit, key=("full", "pairs", "7-bit").index)
    if (a.weight.order, a.weight.row_axes) == (b.weight.order, b.weight.row_axes):
        return replace(a, per_channel=a.per_channel and b.per_channel, limit=limit)
    return replace(a, per_channel=False, limit="full" if limit == "full" else "7-bit")
