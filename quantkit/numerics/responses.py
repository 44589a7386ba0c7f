"""A response is the activation function that reads a tensor. An error costs nothing where it is flat."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.core.types import Array, Range


def _sigmoid(x: Array) -> Array:
    """Compute the logistic function by way of tanh, which cannot overflow."""
    return 0.5 + 0.5 * np.tanh(0.5 * x)


class _Curve(NamedTuple):
    function: Callable[[Array], Array]
    # Outside this range, the function is flat to well within an 8-bit step.
    live_range: Range


_CURVES = {
    "linear": _Curve(lambda x: x, (-math.inf, math.inf)),
    "sigmoid": _Curve(_sigmoid, (-8.0, 8.0)),
    "tanh": _Curve(np.tanh, (-4.0, 4.0)),
    "silu": _Curve(lambda x: x * _sigmoid(x), (-7.0, math.inf)),
    # This is the sigmoid approximation from the GELU paper.
    "gelu": _Curve(lambda x: x * _sigmoid(1.702 * x), (-3.5, math.inf)),
    "hardswish": _Curve(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), (-3.0, math.inf)),
}
CURVE_NAMES = frozenset(_CURVES)


@dataclass(frozen=True)
class Response:
    """The reader of a tensor clips it to [low, high], and then applies the named curve."""

    curve: str = "linear"
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, values: Array) -> Array:
        return _CURVES[self.curve].function(np.clip(values, self.low, self.high))

    def slope(self, values: Array, step: float = 0.01) -> Array:
        """Return the derivative at each value, by central differences."""
        rise: Array = self(values + step) - self(values - step)
        return rise / (2 * step)

    @property
    def live_range(self) -> Range:
        """Return the range of inputs outside which the output no longer changes."""
        low, high = _CURVES[self.curve].live_range
        return max(low, self.low), min(high, self.high)
