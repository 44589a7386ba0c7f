"""These rules say which models OpenVINO cannot compile. `make test-consumers` holds them to OpenVINO itself.

The operators are those of src/frontends/onnx/frontend/src/op/ in openvinotoolkit/openvino, as of release 2026.5.
"""

import math

import onnx_ir as ir

from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    input_of,
    is_constant,
    op,
    operator_of,
    optional_input,
    rank_of,
    subgraphs_of,
)
from quantkit.graph.operators import MICROSOFT

_LACKING = """
    Bernoulli BitCast CausalConvWithState CumProd DequantizePacked Det DynamicSlice Expm1 GeGLU GroupedMatMul
    ImageDecoder LinearAttention Log1p LogCumSumExp MelWeightMatrix Optional OptionalGetElement OptionalHasElement Pack
    ParametricSoftplus RegexFullMatch Scale ScaledTanh SequenceMap StringConcat StringNormalizer StringSplit SwiGLU
    TfIdfVectorizer Unpack
"""
_CONVERTED_MICROSOFT = """
    Attention BiasAdd BiasGelu BifurcationDetector DequantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul
    EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul GatherBlockQuantized GatherND Gelu GroupNorm
    GroupQueryAttention MatMulIntegerToFloat MatMulNBits MultiHeadAttention Pad QLinearAdd QLinearAveragePool
    QLinearConcat QLinearLeakyRelu QLinearMul QLinearReduceMean QLinearSigmoid QLinearSoftmax QLinearWhere
    QuantizeLinear QuickGelu Range RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization Trilu
"""
LACKING_OPERATORS = frozenset(_LACKING.split())
# Of these domains, it converts only the operators that are listed.
CONVERTED_OPERATORS = {MICROSOFT: frozenset(_CONVERTED_MICROSOFT.split()), "ai.onnx.ml": frozenset({"Normalizer"})}
# OpenVINO compiles these, but ONNX Runtime's provider does not hand them to it: providers/openvino/ov_versions/
# data_ops.cc, in microsoft/onnxruntime.
_NOT_HANDED_OVER = ("QLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
# The output of each of these has the rank of its first input.
_KEEPING_RANK = "Abs Cast Ceil Concat Exp Floor Identity Log Neg Not Relu Sign Slice Sqrt Transpose"
# The output of each of these has the highest rank among its inputs.
_BROADCASTING = "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Or Sub Where"


def why_openvino_provider_leaves(node: ir.Node, opset: int) -> str | None:
    """Return the reason that onnxruntime-openvino leaves a node to the CPU provider, or None if it takes it."""
    if node.op_type.startswith(_NOT_HANDED_OVER):
        return f"onnxruntime-openvino takes no {node.op_type}, although OpenVINO itself does"
    return None


def what_openvino_refuses(node: ir.Node) -> str | None:
    """Describe the node if OpenVINO cannot compile a model that holds it, or computes that model wrongly."""
    if node.domain in CONVERTED_OPERATORS and node.op_type not in CONVERTED_OPERATORS[node.domain]:
        return f"{node.op_type} of {node.domain}"
    if op(node) in LACKING_OPERATORS:
        return node.op_type
    # src/plugins/intel_cpu/src/node.cpp wants the rank of each tensor. An If whose branch is known is folded away.
    if op(node) == "If" and _branches_differ_in_rank(node) and _varies_between_runs(input_of(node)):
        return "an If whose branches return tensors of different ranks, or an empty constant"
    # OpenVINO applies a convolution's scales along the input channels, which is wrong where it compiles at all.
    if op(node) in ("QLinearConv", "QLinearMatMul") and _has_several_weight_scales(node):
        return f"a {node.op_type} that has a scale for each channel"
    # Fused layers that are scaled at run time have this form. A decoder of them compiles, and its logits are noise.
    # The form only marks such models: a standard QuantizeLinear does not mend them, and the cause is not known.
    quantizer = input_of(node).producer() if node.op_type == "MatMulIntegerToFloat" else None
    if quantizer is not None and quantizer.domain == MICROSOFT and quantizer.op_type == "QuantizeLinear":
        return "a MatMulIntegerToFloat behind ONNX Runtime's own QuantizeLinear"
    if quantizes_float64_input(node):
        return "a QuantizeLinear directly behind the Cast of a float64 input"
    return None


def quantizes_float64_input(node: ir.Node) -> bool:
    """Return whether a node quantizes a cast float64 input. OpenVINO drops that Cast, and then has no kernel."""
    cast = input_of(node).producer() if op(node) == "QuantizeLinear" else None
    if cast is None or op(cast) != "Cast":
        return False
    return input_of(cast).is_graph_input() and input_of(cast).dtype == ir.DataType.DOUBLE


def empty_constant_behind(value: ir.Value) -> ir.Value | None:
    """Return the constant with no elements that a tensor is, or is a copy of."""
    producer = value.producer()
    if producer is not None and op(producer) == "Identity":
        return empty_constant_behind(input_of(producer))
    return value if is_constant(value) and 0 in dims(value) else None


def _has_several_weight_scales(node: ir.Node) -> bool:
    weight_scales = input_of(node, 4)
    return is_constant(weight_scales) and math.prod(dims(weight_scales)) > 1


def _branches_differ_in_rank(node: ir.Node) -> bool:
    """Return whether OpenVINO finds two ranks for one of an If's outputs. It reads an empty constant as a scalar."""
    branches = subgraphs_of(node)
    ranks = [_ranks_in(branch) for branch in branches]
    for outputs in zip(*(branch.outputs for branch in branches), strict=False):
        are_empty = {empty_constant_behind(output) is not None for output in outputs}
        known_ranks = {found.get(output) for found, output in zip(ranks, outputs, strict=True)} - {None}
        if len(are_empty) > 1 or (not any(are_empty) and len(known_ranks) > 1):
            return True
    return False


def _ranks_in(branch: ir.Graph) -> dict[ir.Value, int | None]:
    """Return the rank of each tensor that a branch computes, or None where it is not known.

    ONNX's inference loses the rank at a Squeeze or an Unsqueeze in a branch, because their axes lie in the main graph.
    """
    ranks: dict[ir.Value, int | None] = {}
    for node in branch:
        input_ranks = [ranks.get(value, rank_of(value)) for value in node.inputs if value is not None]
        for output in node.outputs:
            ranks[output] = _output_rank(node, input_ranks) if output.shape is None else rank_of(output)
    return ranks


def _output_rank(node: ir.Node, input_ranks: list[int | None]) -> int | None:
    """Work out the rank of a node's output from those of its inputs, for the operators that make that simple."""
    known_ranks = [rank for rank in input_ranks if rank is not None]
    if not input_ranks or input_ranks[0] is None:
        return None
    axes = optional_input(node, 1)
    if op(node) in ("Squeeze", "Unsqueeze") and axes is not None and is_constant(axes):
        change = math.prod(dims(axes))
        return input_ranks[0] + (change if op(node) == "Unsqueeze" else -change)
    if op(node) in _KEEPING_RANK.split():
        return input_ranks[0]
    if op(node) in _BROADCASTING.split() and len(known_ranks) == len(input_ranks):
        return max(known_ranks)
    return None


def _varies_between_runs(condition: ir.Value) -> bool:
    """Return whether a tensor is seen to depend on an input's values or on a dynamic size."""
    pending = [condition]
    seen = set()
    while pending:
        value = pending.pop()
        producer = value.producer()
        if value.is_graph_input():
            return True
        if producer is None or producer in seen:
            continue
        seen.add(producer)
        sizes = _sizes_read_by(producer)
        if sizes is None:
            pending.extend(filter(None, producer.inputs))
        elif not all(isinstance(size, int) for size in sizes):
            return True
    return False


def _sizes_read_by(node: ir.Node) -> list[int | ir.SymbolicDim] | None:
    """Return the sizes that a Shape, or a Gather from a whole shape, gives. Return None for any other node."""
    if operator_of(node).reads_shape_only:
        sizes = list(input_of(node).shape or ())
        return sizes[attribute(node, "start") : attribute(node, "end")]
    source = input_of(node).producer() if op(node) == "Gather" else None
    if source is None or op(source) != "Shape" or not is_constant(input_of(node, 1)):
        return None
    sizes = _sizes_read_by(source) or []
    return [sizes[index] for index in array_of(input_of(node, 1)).ravel() if -len(sizes) <= index < len(sizes)]
