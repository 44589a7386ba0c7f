"""Each target says, as data, what a runtime can execute. The planner and the checker both read these rows.

Sources are cited beside the rules. ORT is microsoft/onnxruntime, and QNN is onnxruntime/onnxruntime-qnn, whose
operator builders lie in `onnxruntime/core/providers/qnn/builder/`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from quantkit.backend.plan.directml_rules import why_directml_leaves
from quantkit.backend.plan.gpu_kernels import CUDA_KERNELS, WEBGPU_KERNELS, GpuKernels
from quantkit.backend.plan.openvino_rules import what_openvino_refuses, why_openvino_provider_leaves
from quantkit.graph.operators import OPERATORS, microsoft
from quantkit.options.catalog import ActivationType, TargetName, WeightType

_MATRIX = frozenset({"Conv", "Gemm", "MatMul"})
_RUN_QUANTIZED = frozenset(name for name, row in OPERATORS.items() if row.runs_quantized)
_RUNTIME_ONLY = (
    "QLinear",
    "QGemm",
    "QAttention",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
)
_DYNAMIC = ("ConvInteger", "MatMulInteger", "DynamicQuantizeLinear", "MatMulNBits")
# These are the operators of QNN's op_builder_factory.cc.
_QNN_OPERATORS = """
    Abs Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos
    CumSum DepthToSpace DequantizeLinear Div Einsum Elu Equal Exp Expand Flatten Floor GRU Gather GatherElements
    GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid
    HardSwish Identity InstanceNormalization LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    LpNormalization MatMul Max MaxPool Mean Min Mul Neg Not Or PRelu Pad Pow QuantizeLinear RMSNormalization Reciprocal
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round ScatterElements ScatterND
    Sigmoid Sign Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose Unsqueeze
    Where Xor IsNaN Mod RoiAlign STFT SimplifiedLayerNormalization Tan ThresholdedRelu
"""
# TensorRT 10.15 lacks these, according to docs/operators.md in onnx/onnx-tensorrt.
_NOT_IN_TENSORRT = """
    AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence DFT Det ImageDecoder MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss
    Optional OptionalGetElement OptionalHasElement RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat
    StringNormalizer StringSplit TfIdfVectorizer Unique
"""


def _what_qnn_refuses(node: ir.Node) -> str | None:
    """Describe a node that writes an empty tensor. QNN compiles such a graph, and then fails to run it."""
    is_empty = any(value.shape is not None and 0 in value.shape for value in node.outputs)
    return "an empty tensor" if is_empty else None


@dataclass(frozen=True)
class Target:
    """A target describes one runtime on one kind of hardware: its types, its kernels and its restrictions."""

    name: TargetName
    # The first of each is the default.
    activation_types: tuple[ActivationType, ...]
    weight_types: tuple[WeightType, ...] = ("int8", "uint8")
    symmetric: bool = False
    integer_bias: bool = True
    # int8 weights must keep to this limit, so that the kernels cannot saturate.
    weight_limit: Literal["full", "pairs", "7-bit"] = "full"
    # These weighted operators have a static integer kernel. The second set also needs its output quantized.
    weighted_ops: frozenset[str] = _MATRIX
    quantized_output_ops: frozenset[str] = frozenset({"Conv"})
    # These other operators run on integers between weighted ones.
    other_ops: frozenset[str] = _RUN_QUANTIZED
    # If true, a convolution's kernel also computes a SiLU or a hard swish, so the quantizer belongs behind that.
    fuses_swish: bool = False
    # If true, the skip branch of a residual Add is quantized, although the Add's output is not.
    quantizes_residuals: bool = False
    # If true, attention's two products can read quantized inputs. They do so unasked in the types that pay.
    fuses_attention: bool = False
    attention_pays_in: tuple[ActivationType, ...] = ()
    # If true, a patch embedding and a final 1x1 convolution keep a float output, at next to no cost in speed.
    spares_output_quantization: bool = False
    # If true, a Softmax along an inner axis is written out as arithmetic, which the runtime runs faster.
    expands_inner_softmax: bool = False
    # If true, an integer convolution that is grouped and not plainly depthwise runs its groups one at a time.
    loops_over_groups: bool = False
    # The fast integer convolutions work on this many channels at once. It is given where the others have been timed.
    channel_block: int | None = None
    conv_ranks: tuple[int, ...] = (3, 4, 5)
    largest_matmul_rank: int | None = None
    # A convolution's window may have this many taps in fp8.
    largest_fp8_window: int | None = None
    # These weighted operators have an integer kernel for inputs that are quantized at run time.
    dynamic_ops: frozenset[str] = frozenset()
    qoperator: bool = False
    weight_only: bool = False
    # If true, MatMulNBits may have a short last block, and an odd number of 4-bit zero points in a row.
    pads_blocks: bool = True
    # This is given for a GPU provider of ONNX Runtime, whose only quantized kernels are block-wise.
    gpu_kernels: GpuKernels | None = None
    # If false, such a target's attention is written as products and a Softmax, and not as MultiHeadAttention.
    trusts_fused_attention: bool = True
    # If true, ONNX Runtime's CPU provider is the very runtime, so that a result is checked on its real kernels.
    runs_on_cpu_provider: bool = False
    # If true, a search may try 4-bit blocks without zero points, whose scales may be negative.
    takes_signed_block_scales: bool = False
    # If true, a Shape may read a tensor's integers, and spare the DequantizeLinear.
    shapes_from_quantized: bool = False
    per_axis_activations: bool = False
    # If true, matrix products that are scaled at run time are as fast as those with calibrated scales.
    scales_tokens: bool = False
    # If true, the runtime runs opset 23's Attention, RMSNormalization and RotaryEmbedding.
    has_fused_operators: bool = False
    # If true, 8-bit weights of float kernels sit behind Cast and Mul, which fold at load, and not behind a DQ.
    folds_casts: bool = True
    # If true, a float16 model stays so between its quantized layers.
    keeps_float16: bool = False
    # If true, it runs a model of plain float16.
    runs_float16: bool = True
    static_shapes: bool = False
    # If true, the rules of tensorrt_rules.py hold, and block-wise weights are int4 behind a DequantizeLinear.
    built_by_tensorrt: bool = False
    # The runtime cannot execute an operator whose type starts with one of these.
    forbidden_ops: tuple[str, ...] = ()
    # The runtime leaves these operators to another provider.
    missing_ops: frozenset[str] = frozenset()
    # This describes a node for which the runtime's compiler refuses the whole model, and gives None for any other.
    what_is_refused: Callable[[ir.Node], str | None] | None = None
    # This says why the runtime leaves a node in a given opset to another provider, or gives None if it does not.
    why_left_to_cpu: Callable[[ir.Node, int], str | None] | None = None
    # A model in a later opset is converted to this one, if its operators allow that.
    newest_opset: int | None = None
    # If true, the runtime misreads an empty constant and a quantized float64 input, which get other forms.
    needs_openvino_forms: bool = False
    # If true, the runtime has ONNX Runtime's own operators, those of com.microsoft.
    has_runtime_ops: bool = True
    # An NPU runs these operators and no others. Each sits inside Q/DQ, in 16 bits where 8 would fail it.
    npu_ops: frozenset[str] = frozenset()
    # If this is given, only these operators may have a weight scale for each channel, and only for signed weights.
    per_channel_ops: frozenset[str] | None = None
    # This operator returns its input when given this many copies of it, and no optimiser removes it.
    copy_op: tuple[str, int] = ("Sum", 1)

    @property
    def has_only_blocks(self) -> bool:
        """Whether block-wise products and tables are the only quantized kernels, so that all else is in floats."""
        return self.gpu_kernels is not None


_CPU = Target(
    "cpu",
    ("uint8", "int8", "uint16", "int16"),
    # ORT: MLAS multiplies uint8 by int8 with vpmaddubsw, which saturates, unless the CPU has VNNI or AMX.
    weight_limit="pairs",
    spares_output_quantization=True,
    # ORT: providers/cpu/quantization/qlinearconv.cc.
    loops_over_groups=True,
    scales_tokens=True,
    has_fused_operators=True,
    dynamic_ops=_MATRIX | {"LSTM", microsoft("Attention")},
    shapes_from_quantized=True,
    per_axis_activations=True,
    qoperator=True,
    weight_only=True,
)
# ORT: MlasConvSymPackWSize, in mlas/lib/convsym.cpp, has the same block for AVX2 and AVX-512.
_X86 = replace(
    _CPU, expands_inner_softmax=True, channel_block=16, runs_on_cpu_provider=True, takes_signed_block_scales=True
)
# ORT: providers/cuda/ and providers/webgpu/ have no integer Conv, and run Q/DQ as it is written, around float kernels.
_GPU_PROVIDER = Target(
    "webgpu",
    # These are the types of a Q/DQ model from elsewhere. quantkit writes none.
    ("uint8", "int8"),
    weighted_ops=frozenset(),
    quantized_output_ops=frozenset(),
    other_ops=frozenset(),
    per_axis_activations=True,
    # ORT: MatMulNBits and GatherBlockQuantized, in contrib_ops/cuda/quantization/ and contrib_ops/webgpu/quantization/.
    weight_only=True,
    folds_casts=False,
)

TARGETS: dict[TargetName, Target] = {
    target.name: target
    for target in (
        _X86,
        replace(_X86, name="vnni", weight_limit="full"),
        # ORT: QDQIsInt8Allowed, in optimizer/qdq_transformer/, is true on ARM.
        replace(_CPU, name="arm", activation_types=("int8", "uint8", "uint16", "int16"), weight_limit="full"),
        Target(
            "tensorrt",
            # NVIDIA/TensorRT, NvInfer.h, IQuantizeLayer: zero points are zero, and there is no int32 DequantizeLinear.
            ("int8", "fp8"),
            ("int8", "fp8"),
            symmetric=True,
            integer_bias=False,
            weighted_ops=_MATRIX | {"ConvTranspose"},
            quantized_output_ops=frozenset(),
            other_ops=frozenset(),
            quantizes_residuals=True,
            # NVIDIA/Model-Optimizer, onnx/quantization/graph_selection.py: Q/DQ on both inputs of both products.
            fuses_attention=True,
            attention_pays_in=("fp8",),
            # The limit is that of find_nodes_from_convs_to_exclude, in the same file.
            largest_fp8_window=32,
            folds_casts=False,
            # A strongly typed network computes in the types that the model has.
            keeps_float16=True,
            built_by_tensorrt=True,
            weight_only=True,
            # onnx/onnx-tensorrt, docs/operators.md.
            forbidden_ops=_RUNTIME_ONLY + _DYNAMIC,
            missing_ops=frozenset(_NOT_IN_TENSORRT.split()),
            has_runtime_ops=False,
        ),
        Target(
            "directml",
            ("uint8", "int8"),
            # ORT: providers/dml/DmlExecutionProvider/src/Operators/DmlOperatorQLinearConv.cpp.
            conv_ranks=(3, 4),
            largest_matmul_rank=4,
            shapes_from_quantized=True,
            per_axis_activations=True,
            dynamic_ops=_MATRIX,
            qoperator=True,
            weight_only=True,
            # DmlOperatorMatMulNBits.cpp lays the weights out as N by K, and the zero points as the scales are.
            pads_blocks=False,
            why_left_to_cpu=why_directml_leaves,
            # OperatorRegistration.cpp, in the same folder, has no If of opset 21, and no Conv of opset 22.
            newest_opset=20,
            # It has none of these either.
            forbidden_ops=(
                "QLinearMul",
                "QLinearLeakyRelu",
                "QLinearSoftmax",
                "QLinearWhere",
                "QGemm",
                "DynamicQuantizeLSTM",
            ),
        ),
        Target(
            "openvino",
            ("uint8", "int8"),
            ("int8",),
            # Its kernels saturate without VNNI as well, but sum in another order than MLAS.
            weight_limit="7-bit",
            weighted_ops=_MATRIX | {"ConvTranspose"},
            fuses_swish=True,
            dynamic_ops=frozenset({"Gemm", "MatMul"}),
            weight_only=True,
            what_is_refused=what_openvino_refuses,
            why_left_to_cpu=why_openvino_provider_leaves,
            needs_openvino_forms=True,
        ),
        Target(
            "qnn",
            ("uint8", "uint16"),
            weighted_ops=_MATRIX | {"ConvTranspose"},
            quantized_output_ops=_MATRIX | {"ConvTranspose"},
            folds_casts=False,
            # The NPU has no float32 in which to keep what float16 cannot hold.
            runs_float16=False,
            # QNN: docs/execution_providers/QNN-ExecutionProvider.md.
            static_shapes=True,
            forbidden_ops=(*_RUNTIME_ONLY, *_DYNAMIC, "Loop", "If", "Scan"),
            npu_ops=frozenset(_QNN_OPERATORS.split()),
            what_is_refused=_what_qnn_refuses,
            # QNN: conv_op_builder.cc wants signed weights for that. ORT's get_qnn_qdq_config gives MatMul one scale.
            per_channel_ops=frozenset({"Conv", "ConvTranspose", "Gemm"}),
            # QNN: simple_op_builder.cc takes a Sum, a Min or a Max of exactly two inputs.
            copy_op=("Max", 2),
        ),
        # On Vulkan, plugin 0.4 computes MultiHeadAttention wrongly from 32 queries on: its compiled shader starts each
        # block of scores from the block before, and not from zero. `make test-webgpu` fails once that is mended.
        replace(_GPU_PROVIDER, gpu_kernels=WEBGPU_KERNELS, trusts_fused_attention=False),
        # This row has not run on a GPU. ORT: contrib_ops/cuda/quantization/matmul_nbits.cc pads a short last block.
        replace(_GPU_PROVIDER, name="cuda", gpu_kernels=CUDA_KERNELS),
    )
}
