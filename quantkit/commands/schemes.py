"""This module decides which schemes `quantkit quantize` chooses from. A flag that names a method narrows them."""

from quantkit.backend.plan.scheme import Form, Scheme, choose_scheme
from quantkit.backend.plan.targets import TARGETS
from quantkit.core.errors import UsageError
from quantkit.options.catalog import AutoOptions
from quantkit.options.declaration import flag_of
from quantkit.passes.prepare.fake_quantize import has_trained_scales
from quantkit.workloads.workload import Workload

# Each of these asks for calibrated ranges.
CALIBRATED_OPTIONS = ("calibration", "method", "percentile", "activation_type", "quant_format")
# Each of these describes 8-bit weights with a scale for each channel or tensor, which rules out blocks.
_EIGHT_BIT_OPTIONS = ("weight_type", "per_channel", "reduce_range")


def schemes_to_try(options: AutoOptions, workload: Workload) -> list[Scheme]:
    """List the schemes that suit the options and the target, from the one that is usually fastest."""
    target = TARGETS[options.get("target", "cpu")]
    static_form: Form = options.get("quant_format", "qdq")
    if options.get("weight_type") == "float16":
        return [choose_scheme("float16", options)]
    static_keys = [key for key in (*CALIBRATED_OPTIONS, "max_float") if key in options]
    if target.has_only_blocks:
        return [_scheme_of_blocks(options)]
    if options.get("weight_only") or options.get("weight_type") == "int4" or "block_size" in options:
        if static_keys:
            raise UsageError(
                f"{flag_of(static_keys[0])} is for calibrated scales, and block-wise weights have none. Leave one out."
            )
        return [choose_scheme("weight-only", options, options.get("block_size"))]
    # A model that was trained with scales is at its best with those, and an NPU runs nothing else.
    is_trained = any(has_trained_scales(part.model) for part in workload.bundle.parts.values())
    if static_keys or is_trained or options.get("weight_type") == "fp8" or target.npu_ops:
        return [choose_scheme(static_form, options)]

    forms: list[Form] = []
    if workload.data.is_real or ("random" in options and not target.dynamic_ops):
        forms.append(static_form)
    if target.dynamic_ops:
        forms.append("dynamic")
    # GenAI needs fused attention, which a model gets only with one of the other schemes.
    if options.get("loader") != "genai":
        forms.append("stored")
    schemes = [choose_scheme(form, options) for form in forms]
    # TensorRT's int4 needs the model converted to a newer opset, which only a limit on size is worth.
    may_need_blocks = "max_size" in options if target.built_by_tensorrt else target.weight_only
    if may_need_blocks and not any(key in options for key in _EIGHT_BIT_OPTIONS):
        schemes.append(choose_scheme("weight-only", {"target": target.name, "weight_type": "int4"}))
    return schemes


def _scheme_of_blocks(options: AutoOptions) -> Scheme:
    """Return the one scheme of a target that has only block-wise kernels."""
    for key in CALIBRATED_OPTIONS:
        if key in options and key != "activation_type":
            raise UsageError(
                f"{flag_of(key)} is for calibrated scales, and block-wise weights have none. Leave it out."
            )
    return choose_scheme("weight-only", options, options.get("block_size"))
