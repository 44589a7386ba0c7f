"""This module types a calibration file's JSON document, and checks the file before it is believed."""

from typing import Any, TypedDict

import numpy as np

from quantkit.calibration.statistics import PEAK_SQUARES, SQUARES, SUM_ROWS, TROUGH_SQUARES
from quantkit.core.types import Array
from quantkit.files.conformance import wrong_field
from quantkit.numerics.histogram import BINS
from quantkit.numerics.responses import CURVE_NAMES
from quantkit.options.catalog import Method

# Merging lists the missing shards, so a damaged count must not be enormous.
_MOST_SHARDS = 1 << 20
# A histogram's exponent cannot go far beyond float32's own.
_LARGEST_EXPONENT = 129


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
    """Raise ValueError if no calibration could have written these contents, or LookupError if a field is missing."""
    key = wrong_field(manifest, _Manifest)
    if key is not None:
        raise ValueError(f"its field {key!r} is wrong")
    tensors = manifest["tensors"]
    index, total = manifest["shard"]
    channels = sum(tensor["channels"] for tensor in tensors)
    for array, shape, kind in (
        (low, (channels,), "f"),
        (high, (channels,), "f"),
        (sums, (SUM_ROWS, channels), "f"),
        (histograms, (len(tensors), BINS), "i"),
    ):
        if array.itemsize < 4 or array.shape != shape or array.dtype.kind != kind:
            raise ValueError("its arrays do not fit its list of tensors")
    input_shapes = manifest["input_shapes"].values()
    is_possible = (
        _are_possible_arrays(low, high, sums, histograms)
        and 1 <= index <= total <= _MOST_SHARDS
        and 0 < manifest["percentile"] <= 100
        and all(map(_is_possible_shape, input_shapes))
        and all(map(_is_possible_tensor, tensors))
    )
    if not is_possible:
        raise ValueError("it holds impossible values")


def _are_possible_arrays(low: Array, high: Array, sums: Array, histograms: Array) -> bool:
    if not all(np.isfinite(array).all() for array in (low, high, sums, histograms)):
        return False
    sums_of_squares = sums[[SQUARES, PEAK_SQUARES, TROUGH_SQUARES]]
    return bool((low <= high).all() and sums_of_squares.min(initial=0) >= 0 and histograms.min(initial=0) >= 0)


def _is_possible_shape(shape: list[int]) -> bool:
    return all(0 <= size < 2**31 for size in shape)


def _is_possible_tensor(tensor: _Tensor) -> bool:
    has_valid_counts = min(tensor["channels"], tensor["count"], tensor["runs"]) >= 1 and tensor["zeros"] >= 0
    return has_valid_counts and tensor["response"][0] in CURVE_NAMES and abs(tensor["exponent"]) <= _LARGEST_EXPONENT
