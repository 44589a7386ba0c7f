"""Fitting a layer needs only the first and second moments of its input patches and of its output's error.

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

# Each half of the samples gives at least this many patches, and more where a wider Hessian has to be estimated.
_FEWEST_PATCHES = 12_000
_PATCHES_PER_COLUMN = 4
# The Hessians of a depthwise layer are tiny, so it gets this many times fewer patches.
_DEPTHWISE_SAVING = 8
# Patches are multiplied in batches of this many elements, which keeps BLAS busy and bounds the memory.
_BATCH_ELEMENTS = 1 << 24
# An error counts this much where the activation is flat, so that a channel that never fired still has a fit.
_LEAST_IMPORTANCE = 0.01


@dataclass(frozen=True)
class Moments:
    """The moments are of a layer's patches, and of the error that its float weights make on those patches.

    Columns and rows are those of one convolution group's weights.
    """

    # The number of patches.
    count: int
    # The second moments of the patches, as [groups, columns, columns].
    hessian: Array
    # The cross moments of patches and errors, for the even and for the odd samples, as [2, groups, columns, rows].
    cross: Array
    # Each row's means are over the positions where its error counts, as [groups, columns, rows] and [groups, rows].
    patch_mean: Array
    error_mean: Array


def measure_moments(layer: Layer, sources: list[Array], outputs: list[Array], centred: bool) -> Moments | None:
    """Measure a layer on the quantized network's inputs (`sources`) and the float network's `outputs`.

    With `centred`, the second moments are about the means, which a new bias will take up. Return None if there
    are no patches or their sums are not finite.
    """
    groups = layer.groups
    columns = layer.weight.columns
    weights = layer.weight.matrix().reshape(groups, -1, columns).swapaxes(1, 2)
    bias = layer.bias().astype(np.float32).reshape(groups, 1, -1)
    response = _activation_behind(layer)
    has_separate_bias = layer.result is not layer.node.outputs[0]

    count = 0
    origin = None
    patch_sums = np.zeros((groups, columns))
    hessian = np.zeros((groups, columns, columns), np.float32)
    # These sums are weighted by importance, and are kept apart for the two halves of the samples.
    cross = np.zeros((2, *weights.shape), np.float32)
    weighted_patch_sums = np.zeros((2, *weights.shape), np.float32)
    importance_sums = np.zeros((2, *bias.shape))
    error_sums = np.zeros((2, *bias.shape))
    for half in (0, 1):
        for inputs, targets in _batches(layer, sources[half::2], outputs[half::2]):
            if has_separate_bias:
                targets = targets + bias
            importance = np.clip(_squared_slope(response, targets), _LEAST_IMPORTANCE, 1, dtype=np.float32)
            error = (targets - inputs @ weights - bias) * importance
            # Sums about a point near the mean keep their precision in float32. Without centring, that point is zero.
            if origin is None:
                origin = inputs.mean(1, keepdims=True, dtype=np.float64).astype(np.float32) * centred
            inputs -= origin
            if groups == 1:
                # BLAS has a faster routine for a single matrix times its own transpose.
                hessian += inputs[0].T @ inputs[0]
            else:
                hessian += inputs.swapaxes(1, 2) @ inputs
            cross[half] += inputs.swapaxes(1, 2) @ error
            weighted_patch_sums[half] += inputs.swapaxes(1, 2) @ importance
            importance_sums[half] += importance.sum(1, keepdims=True)
            error_sums[half] += error.sum(1, keepdims=True)
            patch_sums += inputs.sum(1)
            count += inputs.shape[1]
    if origin is None or not (np.isfinite(hessian).all() and np.isfinite(cross).all()):
        return None

    hessian /= count
    if centred:
        mean = (patch_sums / count).astype(np.float32)
        hessian -= mean[:, :, None] * mean[:, None, :]
        error_mean_by_half = (error_sums / np.maximum(importance_sums, 1e-9)).astype(np.float32)
        cross -= weighted_patch_sums * error_mean_by_half
    total_importance = importance_sums.sum(0)
    patch_mean = weighted_patch_sums.sum(0) / total_importance + origin.swapaxes(1, 2)
    error_mean = (error_sums.sum(0) / total_importance)[:, 0]
    return Moments(count, hessian, cross / np.float32(count), patch_mean, error_mean)


def _squared_slope(response: Response, values: Array) -> Array:
    """Return the square of the activation's slope at these values, as a share of that at its steepest."""
    if response.curve == "linear":
        return (response.low < values) & (values < response.high)
    # The usual activations are all steepest between -4 and 4.
    steepest = response.slope(np.linspace(-4, 4, 17)).max(initial=1e-3)
    share: Array = response.slope(values) / steepest
    return share**2


def _activation_behind(layer: Layer) -> Response:
    """Return the activation that follows the layer, or that follows the residual Add behind it."""
    reader = sole_reader(layer.result)
    if reader and op(reader) == "Add":
        # The other term is not at hand, so the activation's slope is taken at the layer's own output.
        return Response(*response_to(reader.outputs[0]))
    return Response(*response_to(layer.result))


def _batches(layer: Layer, sources: list[Array], outputs: list[Array]) -> Iterator[tuple[Array, Array]]:
    """Yield patches and the float outputs that belong to them, from seeded random positions, in large batches."""
    rows = layer.weight.rows
    generator = np.random.default_rng(0)
    wanted_patches = max(_FEWEST_PATCHES, _PATCHES_PER_COLUMN * layer.weight.columns)
    if layer.is_depthwise:
        wanted_patches //= _DEPTHWISE_SAVING
    output_elements = sum(output.size for output in outputs)
    sampled_share = wanted_patches * rows / max(output_elements, 1)

    inputs: list[Array] = []
    targets: list[Array] = []
    for index, (source, output) in enumerate(zip(sources, outputs, strict=True)):
        positions = output.size // rows
        if positions and _sizes_agree(layer, source, output):
            count = min(max(1, round(positions * sampled_share)), positions)
            chosen = np.sort(generator.choice(positions, count, replace=False))
            target = channel_rows(output, chosen) if layer.kernel else output.reshape(-1, rows)[chosen]
            inputs.append(patches(layer, source, chosen))
            targets.append(target.reshape(count, layer.groups, -1).transpose(1, 0, 2))
        is_last = index == len(sources) - 1
        if inputs and (is_last or sum(part.size for part in inputs) >= _BATCH_ELEMENTS):
            yield np.concatenate(inputs, 1), np.concatenate(targets, 1)
            inputs = []
            targets = []


def _sizes_agree(layer: Layer, source: Array, output: Array) -> bool:
    """Return whether an output fits this input. Where a size depends on the data, the two networks may disagree."""
    if layer.kernel:
        return len(source) == len(output)
    return bool(source.shape[:-1] == output.shape[:-1])
