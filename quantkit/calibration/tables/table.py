"""A table is a range for each tensor name. Formats that are symmetric keep only its amax."""

from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Range

DEFAULT_TRT_VERSION = 100300


@dataclass(frozen=True)
class Table:
    ranges: dict[str, Range]
    # The method that made the ranges, where that is known.
    method: str | None = None
    trt_version: int | None = None

    def amax(self) -> dict[str, float]:
        return {name: max(abs(low), abs(high)) for name, (low, high) in self.ranges.items()}


def symmetric(amax: float) -> Range:
    return -abs(amax), abs(amax)


def decimal(number: float) -> str:
    """A float32 in its shortest form. Anything else keeps enough digits that a TensorRT scale comes back exactly."""
    return str(np.float32(number)) if float(np.float32(number)) == number else f"{number:.10g}"
