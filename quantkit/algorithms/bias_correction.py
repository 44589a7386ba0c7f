"""Bias correction (Nagel et al., 2019) moves each bias to cancel the mean error of its rounded weights."""

from quantkit.backend.plan.plan import Plan
from quantkit.graph.layers import Layer


def takes_new_bias(layer: Layer, plan: Plan) -> bool:
    """Return whether the layer's bias may be replaced. A MatMul needs a float Add behind it to hold one."""
    if not layer.is_linear or not plan.scheme.corrects_biases:
        return False
    if layer.has_bias_input:
        return True
    site = layer.bias_site()
    return site is not None and site[0] not in plan.quantized_inputs
