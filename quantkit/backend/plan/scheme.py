"""A scheme holds the options that shape a quantized model, with defaults filled in and checked against the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from quantkit.backend.plan.precision import IN_FLOAT16, Precision
from quantkit.backend.plan.targets import TARGETS, Target
from quantkit.core.errors import UsageError
from quantkit.core.modes import Mode
from quantkit.numerics.formats import NUMBER_TYPES, Granularity, TensorFormat
from quantkit.options.catalog import ActivationType, QuantOptions, WeightType
from quantkit.options.declaration import flag_of

# "weight-only" has block-wise weights, and "stored" has float kernels whose weights are stored in 8 bits.
# "float16" has no integers at all.
Form = Literal["qdq", "qoperator", "dynamic", "weight-only", "stored", "float16"]
# ONNX Runtime's MatMulNBits kernels take these block sizes.
BLOCK_SIZES = (16, 32, 64, 128, 256)
_DEFAULT_BLOCK_SIZE = 32
# TensorRT documents int4 blocks of 64 and 128.
_TENSORRT_BLOCK_SIZE = 64
# Q/DQ took a scale for each channel in this opset.
_PER_CHANNEL_OPSET = 13
# Q/DQ took 16-bit types, int4 and blocks in this opset.
WIDE_OPSET = 21
# Q/DQ took fp8, and scales of float16, in this opset.
_FLOAT_OPSET = 19
# A GPU target's layers with block-wise weights compute in one of these.
_FLOAT_ACTIVATIONS = ("float16", "float32")
# These options are about scales and integers, of which a float16 model has none.
_NOT_FOR_FLOAT16 = ("per_channel", "reduce_range", "block_size", "quant_format", "calibration", "method", "percentile")


@dataclass(frozen=True)
class Scheme:
    kind: Form
    target: Target
    activation_type: ActivationType
    weight_type: WeightType
    per_channel: bool
    reduce_range: bool
    block_size: int
    # If true, the emitted model is narrowed to float16, but for the nodes that need float32.
    in_float16: bool = False
    # This share of 4-bit weights keeps 8 bits. The default makes the model about a tenth larger.
    eight_bit_share: float = 0.17
    # Blocks without zero points are less accurate, and on AVX2 they decode about a twentieth faster.
    has_zero_points: bool = True
    # The pipeline switches each of these off when it leaves out the algorithm that the setting belongs to.
    limits_pairs: bool = True
    allows_token_scales: bool = True
    searches_ranges: bool = True
    smooths: bool = True
    corrects_biases: bool = True

    @property
    def is_static(self) -> bool:
        return self.kind in ("qdq", "qoperator")

    @property
    def precision(self) -> Precision:
        """Return the precision that a layer gets unless it is assigned another."""
        if self.kind == "float16":
            return IN_FLOAT16
        weight_type = NUMBER_TYPES[self.weight_type]
        if self.kind == "weight-only":
            blocks = TensorFormat(weight_type, Granularity.BLOCK, self.target.symmetric, block_size=self.block_size)
            return Precision(Mode.BLOCKS, None, blocks)
        granularity = Granularity.CHANNEL if self.per_channel else Granularity.TENSOR
        weights = TensorFormat(weight_type, granularity, symmetric=True)
        activations = TensorFormat(NUMBER_TYPES[self.activation_type], symmetric=self.target.symmetric)
        precision = Precision(Mode.INTEGER, activations, weights)
        if self.is_static:
            return precision
        return precision.stored() if self.kind == "stored" else precision.dynamic()

    @property
    def opset(self) -> int:
        """Return the lowest opset in which this scheme can be written."""
        if self.kind == "float16" or self.target.has_only_blocks:
            return _PER_CHANNEL_OPSET
        dequantizes_blocks = self.kind == "weight-only" and self.target.built_by_tensorrt
        if self.activation_type in ("uint16", "int16") or self.target.npu_ops or dequantizes_blocks:
            return WIDE_OPSET
        return _FLOAT_OPSET if self.in_float16 or self.activation_type == "fp8" else _PER_CHANNEL_OPSET


def choose_scheme(kind: Form, options: QuantOptions, block_size: int | None = None) -> Scheme:
    """Fill in the target's defaults, and raise UsageError for a combination that the target cannot run."""
    target = TARGETS[options.get("target", "cpu")]
    if options.get("activation_type") in _FLOAT_ACTIVATIONS and not target.has_only_blocks:
        raise UsageError(
            f"--activation-type {options['activation_type']} is for the GPU targets, and not for {target.name}. "
            "Leave it out. For a model in float16, use --weight-type float16."
        )
    if options.get("weight_type") == "float16":
        return _float16_scheme(target, options)
    if target.has_only_blocks:
        return _scheme_of_blocks(kind, target, options, block_size)
    if target.built_by_tensorrt and kind == "dynamic" and options.get("weight_type") == "int4":
        kind = "weight-only"
    is_static = kind in ("qdq", "qoperator")
    # DynamicQuantizeLinear yields uint8 and nothing else.
    activation_types = target.activation_types if is_static else ("uint8",)
    weight_types = ("int8", "int4") if kind == "weight-only" else target.weight_types
    fp8 = "fp8" in (options.get("activation_type"), options.get("weight_type")) and "fp8" in activation_types
    # A target that restricts per-channel scales to some operators also wants signed weights for them.
    needs_per_tensor = target.per_channel_ops is not None and options.get("weight_type") == "uint8"
    if needs_per_tensor and options.get("per_channel"):
        raise UsageError(f"The {target.name} target has no uint8 weights by channel. Use --weight-type int8.")
    scheme = Scheme(
        kind=kind,
        target=target,
        activation_type=options.get("activation_type", "fp8" if fp8 else activation_types[0]),
        weight_type=options.get("weight_type", "fp8" if fp8 else weight_types[0]),
        per_channel=options.get("per_channel", not needs_per_tensor),
        reduce_range=options.get("reduce_range", False),
        block_size=block_size or (_TENSORRT_BLOCK_SIZE if target.built_by_tensorrt else _DEFAULT_BLOCK_SIZE),
    )
    _check_kind(scheme)
    _check_types(scheme, activation_types, weight_types)
    _check_type_pair(scheme)
    _check_block_options(scheme, options, block_size)
    return scheme


def _scheme_of_blocks(kind: Form, target: Target, options: QuantOptions, block_size: int | None) -> Scheme:
    """Return the scheme of a target whose only quantized kernels read block-wise weights and float activations."""
    runner = f"The {target.name} target"
    if kind in ("qdq", "qoperator"):
        raise UsageError(
            f"{runner} has no kernels for calibrated scales. "
            f"Use quantize-dynamic --target {target.name}, whose --data guides the rounding."
        )
    weight_type = options.get("weight_type", "int8")
    activation_type = options.get("activation_type", "float16")
    if weight_type not in ("int8", "int4"):
        raise UsageError(f"{runner} cannot run {weight_type} weights. Use --weight-type int8, int4 or float16.")
    if activation_type not in _FLOAT_ACTIVATIONS:
        raise UsageError(
            f"{runner} cannot run {activation_type} activations. Use --activation-type float16 or float32."
        )
    if options.get("reduce_range") or not options.get("per_channel", True):
        raise UsageError(f"{runner} has a scale for each block of weights. Drop --reduce-range and --per-tensor.")
    scheme = choose_scheme("weight-only", {"weight_type": weight_type}, block_size)
    return replace(scheme, target=target, activation_type=activation_type, in_float16=activation_type == "float16")


def _float16_scheme(target: Target, options: Mapping[str, object]) -> Scheme:
    """Return the scheme of --weight-type float16, and raise UsageError for an option that it has no use for."""
    if not target.runs_float16:
        raise UsageError(f"The {target.name} target cannot run a float16 model. Leave --weight-type out.")
    if options.get("activation_type", "float16") != "float16":
        raise UsageError("float16 weights meet float16 activations. Leave --activation-type out.")
    given = {key: value for key, value in options.items() if value is not False or key == "per_channel"}
    for key in _NOT_FOR_FLOAT16:
        if key in given:
            flag = "--per-tensor" if given[key] is False else flag_of(key)
            raise UsageError(f"{flag} is for integers and their scales, and a float16 model has none. Leave it out.")
    if options.get("effort") == "high":
        raise UsageError("--effort high fits integer weights, and a float16 model has none. Leave it out.")
    for key in ("search", "max_float"):
        if key in given:
            raise UsageError(
                f"{flag_of(key)} chooses among integer precisions, and a float16 model has none. "
                "Leave it out: --data shows which nodes need float32, and --exclude keeps more."
            )
    return Scheme("float16", target, "float16", "float16", True, False, _DEFAULT_BLOCK_SIZE, in_float16=True)


def _check_kind(scheme: Scheme) -> None:
    """Raise UsageError if the target cannot run this kind of quantization."""
    kind = scheme.kind
    target = scheme.target
    if kind == "qoperator" and not target.qoperator:
        raise UsageError(f"The {target.name} target cannot run QOperator models. Use --quant-format qdq.")
    if target.built_by_tensorrt and kind in ("dynamic", "weight-only") and scheme.weight_type != "int4":
        raise UsageError(
            "The tensorrt target has no run-time scales, and only int4 in blocks. "
            "Add --weight-type int4, or use quantize-static --target tensorrt."
        )
    if (kind == "dynamic" and not target.dynamic_ops) or (kind == "weight-only" and not target.weight_only):
        raise UsageError(
            f"The {target.name} target cannot run {kind} quantization. Use quantize-static --target {target.name}."
        )


def _check_types(scheme: Scheme, activation_types: Sequence[str], weight_types: Sequence[str]) -> None:
    """Raise UsageError if the activations' or the weights' type is not among those that can run."""
    kind = scheme.kind
    if scheme.weight_type == "int4" and kind != "weight-only":
        raise UsageError("int4 weights need `quantize-dynamic --weight-only`. Here, use --weight-type int8.")
    is_limit_of_target = scheme.is_static or (kind == "dynamic" and scheme.weight_type not in weight_types)
    runner = f"The {scheme.target.name} target" if is_limit_of_target else f"{kind.capitalize()} quantization"
    for part, given, allowed in (
        ("activation", scheme.activation_type, activation_types),
        ("weight", scheme.weight_type, weight_types),
    ):
        if given not in allowed:
            raise UsageError(f"{runner} cannot run {given} {part}s. Use --{part}-type {' or '.join(allowed)}.")


def _check_type_pair(scheme: Scheme) -> None:
    """Raise UsageError if no kernel takes these two types together."""
    kind = scheme.kind
    uses_fp8 = "fp8" in (scheme.activation_type, scheme.weight_type)
    if uses_fp8 and (scheme.activation_type != scheme.weight_type or scheme.reduce_range):
        raise UsageError("fp8 is for weights and activations together, at its full range. Pass only --weight-type fp8.")
    if kind == "qoperator" and NUMBER_TYPES[scheme.activation_type].bits > 8:
        raise UsageError("QOperator kernels take 8-bit activations only. Use --quant-format qdq.")
    if kind == "qoperator" and (scheme.activation_type, scheme.weight_type) == ("int8", "uint8"):
        raise UsageError("No QOperator kernel takes int8 activations with uint8 weights. Use --weight-type int8.")


def _check_block_options(scheme: Scheme, options: QuantOptions, block_size: int | None) -> None:
    """Raise UsageError if the options of block-wise weights are mixed with those of another kind."""
    kind = scheme.kind
    if block_size is not None and kind != "weight-only":
        raise UsageError("--block-size is for block-wise weights. Add --weight-only.")
    if scheme.block_size not in BLOCK_SIZES:
        raise UsageError(f"--block-size must be one of {', '.join(map(str, BLOCK_SIZES))}.")
    if kind == "weight-only" and (scheme.reduce_range or not scheme.per_channel or "activation_type" in options):
        raise UsageError(
            "--weight-only has float activations and a scale for each block. "
            "Drop --activation-type, --reduce-range and --per-tensor."
        )
