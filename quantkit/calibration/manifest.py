"""The JSON document of a calibration file, and the checks that the file passes before it is believed."""

from typing import Any, TypedDict

import numpy as np

from quantkit.core.types import Array
from quantkit.files.conformance import wrong_field
from quantkit.numerics.histogram import BINS
from quantkit.numerics.responses import CURVE_NAMES
from quantkit.options.catalog import Method

_MOST_SHARDS, _LARGEST_EXPONENT = 1 << 20, 129


class _Tensor(TypedDict):
    name: str
    internal: bool
    shape: list[int]
    axis: int | None
    channels: int
    count: int
    runs: int
    finite: bool
    exponent: int
    zeros: int
    response: tuple[str | None, float | None, float | None]


class _Manifest(TypedDict):
    format: str
    version: int
    parts: list[str]
    written_by: str
    fingerprint: str
    semantics: str | None
    method: Method
    percentile: float
    samples: int
    data_id: str
    real_data: bool
    shard: tuple[int, int]
    preprocessing: dict[str, Any] | None
    input_shapes: dict[str, list[int]]
    tensors: list[_Tensor]


def check_contents(manifest: dict[str, Any], low: Array, high: Array, sums: Array, histograms: Array) -> None:
    """Raises ValueError, or LookupError for a missing field."""
    if (key := wrong_field(manifest, _Manifest)) is not None:
        raise ValueError(f"its field {key!r} is wrong")
    tensors, arrays, (index, total) = manifest["tensors"], (low, high, sums, histograms), manifest["shard"]
    channels = sum(tensor["channels"] for tensor in tensors)
    layout = [((channels,), "f"), ((channels,), "f"), ((6, channels), "f"), ((len(tensors), BINS), "i")]
    if [(array.shape, array.dtype.kind) for array in arrays if array.itemsize >= 4] != layout:
        raise ValueError("its arrays do not fit its list of tensors")
    sizes = (size for shape in manifest["input_shapes"].values() for size in shape)
    if not (
        all(np.isfinite(array).all() for array in arrays)
        and (low <= high).all()
        and sums[1::2].min(initial=0) >= 0
        and histograms.min(initial=0) >= 0
        and 1 <= index <= total <= _MOST_SHARDS
        and 0 < manifest["percentile"] <= 100
        and all(0 <= size < 2**31 for size in sizes)
        and all(map(_is_possible, tensors))
    ):
        raise ValueError("it holds impossible values")


def _is_possible(tensor: _Tensor) -> bool:
    counts = min(tensor["channels"], tensor["count"], tensor["runs"]) >= 1 and tensor["zeros"] >= 0
    return counts and tensor["response"][0] in CURVE_NAMES and abs(tensor["exponent"]) <= _LARGEST_EXPONENT
