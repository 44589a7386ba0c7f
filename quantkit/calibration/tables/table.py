"""A table is a range for each tensor name. Formats that are symmetric keep only its amax."""

from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Range

# This is how a cache's header spells TensorRT 10.3.0.
DEFAULT_TRT_VERSION = 100300


@dataclass(frozen=True)
class Table:
    ranges: dict[str, Range]
    # This is the method that made the ranges, where that is known.
    method: str | None = None
    trt_version: int | None = None

    def amax(self) -> dict[str, float]:
        """Return each tensor's largest magnitude."""
        return {name: max(abs(low), abs(high)) for name, (low, high) in self.ranges.items()}


def symmetric(amax: float) -> Range:
    return -abs(amax), abs(amax)


def decimal(number: float) -> str:
    """Format a float32 in its shortest form, and any other number so that a TensorRT scale comes back exactly."""
    return str(np.float32(number)) if float(np.float32(number)) == number else f"{number:.10g}"
