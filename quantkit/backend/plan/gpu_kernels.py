"""These tables say which operators ONNX Runtime's GPU providers have kernels for, and so what they leave to the CPU.

Each is the provider's own kernel registry: that of the plugin onnxruntime-ep-webgpu 0.4, which `make test-webgpu`
holds it to, and that of onnxruntime-gpu 1.32 (ORT: providers/cuda/cuda_execution_provider.cc, and
contrib_ops/cuda/cuda_contrib_kernels.cc).
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.nodes import is_constant, op, operator_of, opset_of, subgraphs_of
from quantkit.graph.operators import microsoft

_WEBGPU_STANDARD = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil Clip Concat Conv
    ConvTranspose Cos Cosh CumSum DFT DepthToSpace DequantizeLinear Div Einsum Elu Equal Erf Exp Expand Flatten Floor
    GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample
    HardSigmoid HardSwish Identity If InstanceNormalization LSTM LayerNormalization LeakyRelu Less LessOrEqual Log
    LpNormalization MatMul Max MaxPool Min Mul Neg Not PRelu Pad Pow RMSNormalization Range Reciprocal ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
    RotaryEmbedding ScatterElements ScatterND Shape Sigmoid SimplifiedLayerNormalization Sin Sinh Slice Softmax Softplus
    Split Sqrt Squeeze Sub Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where
"""
_WEBGPU_OWN = """
    Attention BiasAdd BiasGelu BiasSplitGelu CausalConvWithState EngramGate FastGelu FusedConv GatedAdd GatedRMSNorm
    GatherBlockQuantized Gelu GroupQueryAttention LinearAttention LinearAttentionGate MRotaryEmbedding MatMulBnb4
    MatMulNBits MatMulNBitsMlp MatMulNBitsQkv MultiHeadAttention NGramHashMapping PagedAttention QMoE QuickGelu
    RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization
"""
_WEBGPU_UP_TO_OPSET_21 = """
    Acos Acosh Asin Asinh Atan Atanh ConvTranspose Cos Cosh Elu GRU GlobalAveragePool GlobalMaxPool HardSigmoid
    HardSwish LSTM MaxPool Sin Sinh Tan ThresholdedRelu
"""
_CUDA_STANDARD = """
    Abs Add Affine And ArgMax ArgMin Attention AveragePool BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Clip Compress Concat ConcatFromSequence ConstantOfShape Conv ConvTranspose Cos Crop CumSum
    DeformConv DepthToSpace DequantizeLinear Div Dropout DynamicSlice Einsum Elu Equal Erf Exp Expand EyeLike Flatten
    Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample
    HardSigmoid HardSwish Identity If ImageScaler InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization
    LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization MatMul MatMulInteger Max MaxPool Min Mod Mul Neg
    NonMaxSuppression NonZero Not OneHot Or PRelu Pad ParametricSoftplus Pow QuantizeLinear RMSNormalization RNN
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
    ReverseSequence RoiAlign RotaryEmbedding Round ScaledTanh Scan Scatter ScatterElements ScatterND Selu SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid Sign
    SimplifiedLayerNormalization Sin Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh
    TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""
_CUDA_OWN = """
    Attention BeamSearch BiasAdd BiasDropout BiasGelu BiasSoftmax BiasSplitGelu BitmaskBiasDropout BitmaskDropout
    BranchwiseRMSNorm CausalConvWithState ComplexMul ComplexMulConj ConvTransposeWithDynamicPads DecoderAttention
    DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention DequantizeLinear DequantizeWithOrder
    DynamicSparseAttention DynamicTimeWarping EmbedLayerNormalization EngramGate FastGelu FusedConv FusedMatMul GatedAdd
    GatedDeltaNet GatedRMSNorm GatedRelativePositionBias GatherBlockQuantized GatherPacked Gelu GemmFloat8
    GemmaRotaryEmbedding GreedySearch GridSample GroupNorm GroupQueryAttention HyperConnectionLowRankMix
    HyperConnectionPostMix HyperConnectionPreMix Inverse Irfft LinearAttention LinearAttentionGate LongformerAttention
    MRotaryEmbedding MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight MatMulBnb4 MatMulNBits MatMulPacked MoE
    MoEGroupRouter MoEPacked MultiHeadAttention NGramHashMapping NGramRepeatBlock NhwcConv PackedAttention
    PackedMultiHeadAttention PackedSparseAttentionIndexer PackedSparseAttentionIndexerMerge PagedAttention QAttention
    QMoE QOrderedAttention QOrderedGelu QOrderedLayerNormalization QOrderedLongformerAttention QOrderedMatMul
    QuantizeLinear QuantizeWithOrder QuickGelu RMSNormRotary RelativePositionBias RemovePadding RestorePadding Rfft
    RotaryEmbedding RouterGateUpProj Sampling ScaledSiLU SkipGroupNorm SkipLayerNormalization
    SkipSimplifiedLayerNormalization SparseAttention SparseAttentionIndexer SparsePagedAttention SpeculativePrefixCommit
    SwiGLU TransposeMatMul Trilu UnfoldTensor VarlenCausalConvWithState VarlenNGramHashMapping WhisperBeamSearch
"""
_CUDA_UP_TO_OPSET_21 = "Dropout Elu EyeLike InstanceNormalization MaxPool Selu ThresholdedRelu"
# The runtime removes these at load, or replaces them by the simpler operators of their definitions.
_GONE_AT_LOAD = ("CastLike", "Constant", "Dropout", "GroupNormalization", "HardSwish", "Identity", "Mish", "Swish")


@dataclass(frozen=True, eq=False)
class GpuKernels:
    """This lists the kernels of one provider. Operators have the names that `op` gives."""

    operators: frozenset[str]
    # A later opset has another version of each of these operators, for which the provider has no kernel.
    last_opsets: Mapping[str, int]
    # These have a kernel for float32, and none for float16.
    only_float32: frozenset[str]
    has_float64: bool


def _operators(standard: str, own: str) -> frozenset[str]:
    return frozenset((*standard.split(), *map(microsoft, own.split())))


WEBGPU_KERNELS = GpuKernels(
    _operators(_WEBGPU_STANDARD, _WEBGPU_OWN),
    {
        "GridSample": 19,
        **dict.fromkeys(_WEBGPU_UP_TO_OPSET_21.split(), 21),
        **dict.fromkeys(("Flatten", "If"), 22),
        **dict.fromkeys(("DequantizeLinear", "Pad"), 23),
        **dict.fromkeys(("Shape", "Squeeze", "Transpose"), 24),
    },
    only_float32=frozenset({"GRU", "LSTM", "Range"}),
    has_float64=False,
)
CUDA_KERNELS = GpuKernels(
    _operators(_CUDA_STANDARD, _CUDA_OWN),
    {**dict.fromkeys(_CUDA_UP_TO_OPSET_21.split(), 21), "Attention": 24},
    only_float32=frozenset({"EyeLike", "GridSample", "Range"}),
    has_float64=True,
)


def left_to_cpu(model: ir.Model, kernels: GpuKernels, provider: str) -> dict[ir.Node, str]:
    """Return the nodes that compute on the model's activations and have no kernel, each with its reason.

    The arithmetic of shapes and indices is not counted: the runtime keeps that on the CPU in any model.
    """
    opset = opset_of(model)
    folded: set[ir.Value] = set()
    reasons = {}
    for node in model.graph.all_nodes():
        computed = [value for value in node.inputs if value is not None and not (is_constant(value) or value in folded)]
        if not computed and not subgraphs_of(node) and op(node) != "DequantizeLinear":
            folded.update(node.outputs)
            continue
        # A tensor behind one of the runtime's own operators may have no annotation, and is nearly always of floats.
        types = {value.dtype or ir.DataType.FLOAT for value in computed}
        reads_floats = any(dtype.is_floating_point() for dtype in types)
        if op(node) in _GONE_AT_LOAD or not (reads_floats or operator_of(node).computes_on_integers):
            continue
        if lacking := _lacking_kernel(node, types, opset, kernels):
            reasons[node] = f"{provider} has no {lacking}"
    return reasons


def _lacking_kernel(node: ir.Node, input_types: set[ir.DataType], opset: int, kernels: GpuKernels) -> str | None:
    """Describe the kernel that a node needs, if the provider lacks it."""
    name = op(node)
    if name not in kernels.operators:
        return node.op_type
    if opset > kernels.last_opsets.get(name, opset):
        return f"{node.op_type} after opset {kernels.last_opsets[name]}"
    if ir.DataType.FLOAT16 in input_types and name in kernels.only_float32:
        return f"{node.op_type} in float16"
    if ir.DataType.DOUBLE in input_types and not kernels.has_float64:
        return f"{node.op_type} in float64"
    return None
