"""What each runtime can execute, as data. The planner and the checker both read these rows."""

from dataclasses import dataclass, replace
from typing import Literal

from quantkit.core.options import ActivationType, TargetName, WeightType
from quantkit.graph.operators import OPERATORS, microsoft

_MATRIX = frozenset({"Conv", "Gemm", "MatMul"})
_RUNTIME_ONLY = (
    "QLinear",
    "QGemm",
    "QAttention",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
)
_DYNAMIC = ("ConvInteger", "MatMulInteger", "DynamicQuantizeLinear", "MatMulNBits")


@dataclass(frozen=True)
class Target:
    name: TargetName
    # The first of each is the default.
    activation_types: tuple[ActivationType, ...]
    weight_types: tuple[WeightType, ...] = ("int8", "uint8")
    symmetric: bool = False
    integer_bias: bool = True
    # What int8 weights must keep to, so that the kernels cannot saturate.
    weight_limit: Literal["full", "pairs", "7-bit"] = "full"
    # Weighted operators with a static integer kernel, and those of them whose output needs a grid too.
    weighted_ops: frozenset[str] = _MATRIX
    output_grids: frozenset[str] = frozenset({"Conv"})
    # Other operators that run on integers between weighted ones.
    other_ops: frozenset[str] = frozenset(name for name, row in OPERATORS.items() if row.runs_on_grids)
    # Whether the skip branch of a residual Add gets a grid, although the Add's output does not.
    residual_grids: bool = False
    # Whether a patch embedding and a final 1x1 convolution go without an output grid, at next to no cost in speed.
    spares_output_grids: bool = False
    # Whether a Softmax along an inner axis is written out as arithmetic, which the runtime runs faster.
    expands_inner_softmax: bool = False
    conv_ranks: tuple[int, ...] = (3, 4, 5)
    largest_matmul_rank: int | None = None
    dynamic_ops: frozenset[str] = frozenset()
    qoperator: bool = False
    weight_only: bool = False
    # Whether ONNX Runtime's CPU provider is the very runtime, so that a result is checked on its real kernels.
    runs_on_cpu_provider: bool = False
    # Whether a Shape may read a tensor's codes, and spare the DequantizeLinear.
    shapes_from_codes: bool = False
    per_axis_activations: bool = False
    # Whether matrix products that are scaled at run time are as fast as those on calibrated grids.
    scales_tokens: bool = False
    # Whether a layer that 8 bits fail gets 16-bit activations, because a float one would leave the device.
    widens_in_place_of_float: bool = False
    # Whether 8-bit weights of float kernels sit behind Cast and Mul, which fold at load, or behind DequantizeLinear.
    folds_casts: bool = True
    static_shapes: bool = False
    explicit_axis: bool = False
    # Prefixes of operator types that the runtime cannot execute.
    forbidden_ops: tuple[str, ...] = ()


_CPU = Target(
    "cpu",
    ("uint8", "int8", "uint16", "int16"),
    weight_limit="pairs",
    spares_output_grids=True,
    scales_tokens=True,
    dynamic_ops=_MATRIX | {"LSTM", microsoft("Attention")},
    shapes_from_codes=True,
    per_axis_activations=True,
    qoperator=True,
    weight_only=True,
)

TARGETS: dict[TargetName, Target] = {
    target.name: target
    for target in (
        replace(_CPU, expands_inner_softmax=True, runs_on_cpu_provider=True),
        replace(_CPU, name="arm", activation_types=("int8", "uint8", "uint16", "int16"), weight_limit="full"),
        Target(
            "tensorrt",
            ("int8",),
            ("int8",),
            symmetric=True,
            integer_bias=False,
            weighted_ops=_MATRIX | {"ConvTranspose"},
            output_grids=frozenset(),
            other_ops=frozenset(),
            residual_grids=True,
            folds_casts=False,
            explicit_axis=True,
            forbidden_ops=_RUNTIME_ONLY + _DYNAMIC,
        ),
        Target(
            "directml",
            ("uint8", "int8"),
            conv_ranks=(3, 4),
            largest_matmul_rank=4,
            shapes_from_codes=True,
            per_axis_activations=True,
            dynamic_ops=_MATRIX,
            qoperator=True,
            weight_only=True,
        ),
        Target(
            "openvino",
            ("uint8", "int8"),
            ("int8",),
            weight_limit="7-bit",
            weighted_ops=_MATRIX | {"ConvTranspose"},
            dynamic_ops=frozenset({"Gemm", "MatMul"}),
            weight_only=True,
            forbidden_ops=_RUNTIME_ONLY,
        ),
        Target(
            "qnn",
            ("uint8", "uint16"),
            weighted_ops=_MATRIX | {"ConvTranspose"},
            output_grids=_MATRIX | {"ConvTranspose"},
            folds_casts=False,
            static_shapes=True,
            widens_in_place_of_float=True,
            forbidden_ops=(*_RUNTIME_ONLY, "Loop", "If", "Scan"),
        ),
    )
}
