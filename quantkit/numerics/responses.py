"""How a tensor's consumer responds to it. An error costs nothing where the response is flat."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array, Range


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


# Each curve, and the range outside which it is flat to well within an 8-bit step.
_CURVES: dict[str, tuple[Callable[[Array], Array], Range]] = {
    "linear": (lambda x: x, (-math.inf, math.inf)),
    "sigmoid": (_sigmoid, (-8.0, 8.0)),
    "tanh": (np.tanh, (-4.0, 4.0)),
    "silu": (lambda x: x * _sigmoid(x), (-7.0, math.inf)),
    "gelu": (lambda x: x * _sigmoid(1.702 * x), (-3.5, math.inf)),
    "hardswish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), (-3.0, math.inf)),
}
CURVE_NAMES = frozenset(_CURVES)


@dataclass(frozen=True)
class Response:
    """A named curve, applied after clipping to [low, high]."""

    curve: str = "linear"
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, values: Array) -> Array:
        return _CURVES[self.curve][0](np.clip(values, self.low, self.high))

    def slope(self, values: Array, step: float = 0.01) -> Array:
        rise: Array = self(values + step) - self(values - step)
        return rise / (2 * step)

    @property
    def live_range(self) -> Range:
        low, high = _CURVES[self.curve][1]
        return max(low, self.low), min(high, self.high)
