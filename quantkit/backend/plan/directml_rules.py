"""These rules say which nodes ONNX Runtime's DirectML provider leaves to the CPU. They have not run on DirectML.

They follow OperatorRegistration.cpp, in providers/dml/DmlExecutionProvider/src/Operators/ of microsoft/onnxruntime.
"""

import onnx
import onnx_ir as ir

from quantkit.graph.nodes import attribute, op
from quantkit.graph.operators import MICROSOFT

_REGISTERED = """
    Abs Acos Acosh Add Affine And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitShift BitwiseAnd
    BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Col2Im Concat ConcatFromSequence ConstantOfShape Conv
    ConvInteger ConvTranspose Cos Cosh Crop CumSum DFT DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear
    Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid Hardmax Identity If ImageScaler
    InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    LpNormalization LpPool MatMul MatMulInteger Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization Min Mod
    Mul Neg NonZero Not OneHot OptionalGetElement OptionalHasElement Or PRelu Pad ParametricSoftplus Pow QLinearConv
    QLinearMatMul QuantizeLinear RNN Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign Round STFT
    ScaledTanh Scatter ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength Shape Shrink Sigmoid Sign SimplifiedLayerNormalization Sin Sinh Size Slice Softmax
    Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Upsample Where Xor
"""
_REGISTERED_MICROSOFT = """
    Attention BiasAdd BiasGelu BiasSplitGelu ConvTransposeWithDynamicPads DequantizeLinear DynamicQuantizeMatMul
    EmbedLayerNormalization FastGelu FusedMatMul FusedMatMulActivation Gelu GroupNorm GroupQueryAttention
    MatMulIntegerToFloat MatMulNBits MultiHeadAttention NhwcConv QAttention QLinearAdd QLinearAveragePool QLinearConcat
    QLinearGlobalAveragePool QLinearSigmoid QuantizeLinear QuickGelu RotaryEmbedding SkipLayerNormalization
    SkipSimplifiedLayerNormalization
"""
_OPERATORS = {"": frozenset(_REGISTERED.split()), MICROSOFT: frozenset(_REGISTERED_MICROSOFT.split())}
# The runtime turns these into initializers or simpler operators, or drops them, when it loads a model.
_REPLACED_AT_LOAD = frozenset(
    {"Constant", "Dropout", "CenterCropPad", "GroupNormalization", "HardSwish", "Mish", "Swish"}
)
# A kernel serves one definition of its operator. Those up to this opset's have kernels, except for the few below.
_LAST_DEFINITIONS = 21
_SKIPPED_DEFINITIONS = frozenset(
    {("ScatterElements", 18), ("ScatterND", 18), ("ConstantOfShape", 20), ("GridSample", 20), ("If", 21)}
)


def why_directml_leaves(node: ir.Node, opset: int) -> str | None:
    """Return the reason that DirectML has no kernel for a node of a model in this opset, or None if it has one."""
    if op(node) in _REPLACED_AT_LOAD:
        return None
    if node.op_type not in _OPERATORS.get(node.domain, ()):
        return f"directml has no {node.op_type}"
    # The limit is that of QueryMatMulNBits, in DmlOperatorMatMulNBits.cpp.
    if node.op_type == "MatMulNBits" and attribute(node, "bits", 4) not in (4, 8):
        return "directml has MatMulNBits only in 4 and 8 bits"
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return None
    defined_in = onnx.defs.get_schema(node.op_type, opset).since_version
    if defined_in > _LAST_DEFINITIONS or (node.op_type, defined_in) in _SKIPPED_DEFINITIONS:
        return f"directml has {node.op_type} in older opsets, but not as opset {defined_in} defines it"
    return None
