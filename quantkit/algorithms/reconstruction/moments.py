"""What fitting a layer needs to know of the data: second moments of its patches, and of its error.

An error counts only as far as the activation behind the layer passes it on. Where a Relu is off most of the time,
the plain mean error would say more about the positions that do not matter than about those that do.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.algorithms.windows import channel_rows, patches
from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import op, sole_reader
from quantkit.graph.roles import response_to
from quantkit.numerics.responses import Response

_FEWEST_ROWS, _ROWS_PER_COLUMN = 12_000, 4
_BATCH_ELEMENTS = 1 << 24
# What an error counts for where the activation is flat, so that a channel that never fired still has a fit.
_FLAT_WORTH = 0.01


@dataclass(frozen=True)
class Moments:
    """Arrays have a leading axis of convolution groups. The error is that with float weights."""

    count: int
    covariance: Array
    # [2, groups, K, rows]: of patches and errors, for the even samples and for the odd ones.
    cross: Array
    # For each row, over the positions where its error counts: the mean patch [groups, K, rows], and the mean error.
    mean: Array
    error_mean: Array


def measure_moments(layer: Layer, sources: list[Array], outputs: list[Array], centred: bool) -> Moments | None:
    """From what the quantized network feeds the layer, and what the float layer put out. None if there is nothing."""
    groups, size = layer.groups, layer.weight.columns
    weights = layer.weight.matrix().reshape(groups, -1, size).swapaxes(1, 2)
    bias, response = layer.bias().astype(np.float32).reshape(groups, 1, -1), _response(layer)
    count, origin, sums = 0, None, np.zeros((groups, size))
    squares = np.zeros((groups, size, size), np.float32)
    cross, patch_sums = np.zeros((2, 2, *weights.shape), np.float32)
    worth_sums, error_sums = np.zeros((2, 2, *bias.shape))
    for half in (0, 1):
        for x, y in _batches(layer, sources[half::2], outputs[half::2]):
            y = y if layer.result is layer.node.outputs[0] else y + bias
            worth = np.clip(_steepness(response, y), _FLAT_WORTH, 1, dtype=np.float32)
            error = (y - x @ weights - bias) * worth
            # Sums about a point near the mean keep their precision in float32.
            if origin is None:
                origin = x.mean(1, keepdims=True, dtype=np.float64).astype(np.float32) * centred
            x -= origin
            squares += x[0].T @ x[0] if groups == 1 else x.swapaxes(1, 2) @ x
            cross[half] += x.swapaxes(1, 2) @ error
            patch_sums[half] += x.swapaxes(1, 2) @ worth
            worth_sums[half] += worth.sum(1, keepdims=True)
            error_sums[half] += error.sum(1, keepdims=True)
            sums += x.sum(1)
            count += x.shape[1]
    if origin is None or not (np.isfinite(squares).all() and np.isfinite(cross).all()):
        return None
    squares /= count
    if centred:
        mean = (sums / count).astype(np.float32)
        squares -= mean[:, :, None] * mean[:, None, :]
        cross -= patch_sums * (error_sums / np.maximum(worth_sums, 1e-9)).astype(np.float32)
    worth = worth_sums.sum(0)
    means = patch_sums.sum(0) / worth + origin.swapaxes(1, 2)
    return Moments(count, squares, cross / np.float32(count), means, (error_sums.sum(0) / worth)[:, 0])


def _steepness(response: Response, values: Array) -> Array:
    """The squared slope, as a share of the curve's slope at its most."""
    if response.curve == "linear":
        return (response.low < values) & (values < response.high)
    share: Array = response.slope(values) / response.slope(np.linspace(-4, 4, 17)).max(initial=1e-3)
    return share**2


def _response(layer: Layer) -> Response:
    """At a residual Add, the layer's own output stands in for the sum."""
    follower = sole_reader(layer.result)
    return Response(*response_to(follower.outputs[0] if follower and op(follower) == "Add" else layer.result))


def _batches(layer: Layer, sources: list[Array], outputs: list[Array]) -> Iterator[tuple[Array, Array]]:
    """Patches and the float outputs that belong to them, at seeded positions, in batches that suit BLAS."""
    rows, generator = layer.weight.rows, np.random.default_rng(0)
    wanted = max(_FEWEST_ROWS, _ROWS_PER_COLUMN * layer.weight.columns) // (8 if layer.is_depthwise else 1)
    share = wanted * rows / max(sum(output.size for output in outputs), 1)
    batch: list[tuple[Array, Array]] = []
    for index, (source, output) in enumerate(zip(sources, outputs, strict=True)):
        positions = output.size // rows
        # Where the input's size depends on the data, the two networks may disagree on it.
        if positions and (len(source) == len(output) if layer.kernel else source.shape[:-1] == output.shape[:-1]):
            count = min(max(1, round(positions * share)), positions)
            chosen = np.sort(generator.choice(positions, count, replace=False))
            target = channel_rows(output, chosen) if layer.kernel else output.reshape(-1, rows)[chosen]
            batch.append((patches(layer, source, chosen), target.reshape(count, layer.groups, -1).transpose(1, 0, 2)))
        if batch and (index == len(sources) - 1 or sum(part.size for part, _ in batch) >= _BATCH_ELEMENTS):
            yield np.concatenate([part for part, _ in batch], 1), np.concatenate([part for _, part in batch], 1)
            batch = []
