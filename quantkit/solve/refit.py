"""High effort: each layer in turn is fitted to give the float model's output from the quantized model's input.

A layer's weights first move to undo what they can of the error that reaches them. They are then rounded with
compensation, and the bias takes up the mean of what is left.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantkit.core.events import note, track
from quantkit.core.types import Array, Feed, Sample
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import is_constant
from quantkit.numerics.blocks import quantize_blocks
from quantkit.numerics.compensated import Feedback, factor, regress, round_compensated
from quantkit.numerics.grids import BlockWeight, QuantizedWeight
from quantkit.numerics.rounding import fit_scales
from quantkit.plan.parameters import Parameters
from quantkit.plan.plan import Plan
from quantkit.runtime.providers import Runtime
from quantkit.solve.parameters import least_scales, takes_new_bias
from quantkit.solve.simulation import Simulation
from quantkit.solve.walker import Walker
from quantkit.solve.windows import channel_rows, patches

# For the tensors that both networks hold between layers. With more samples than fit, an even spread is used.
_HELD_BYTES = 2 << 30
_WIDEST_LAYER = 8192
_FEWEST_ROWS, _ROWS_PER_COLUMN = 20_000, 6
_BATCH_ELEMENTS = 1 << 22
# For rows up to each length, the multiples of a row's unclipped scale to try. Long rows cost more and gain less.
_SCALE_TRIALS = ((256, tuple(np.linspace(0.85, 1.1, 11))), (1280, (1.0, 0.92, 0.84)), (_WIDEST_LAYER, (0.92,)))


@dataclass(frozen=True)
class _Moments:
    """Of a layer's patches, and of its output error with float weights, by convolution group."""

    count: int
    mean: Array
    covariance: Array
    error_mean: Array
    # For the even samples and for the odd ones.
    cross: Array


def refit(model: ir.Model, plan: Plan, start: Parameters, samples: Sequence[Sample], runtime: Runtime) -> Parameters:
    parameters = replace(start, weights=dict(start.weights), biases=dict(start.biases))
    layers = [layer for layer in plan.layers.values() if _can_refit(layer, model, plan)]
    if not layers:
        return parameters
    for layer in layers:
        if takes_new_bias(layer, plan) and not plan.formats[layer.weight.value].blocks:
            parameters.biases.setdefault(layer.node, layer.bias())
    feeds = _affordable_feeds(model, layers, samples, runtime)
    simulation = Simulation(model, plan, parameters)
    exact, rounded = Walker(model, feeds, runtime), Walker(simulation.model, feeds, runtime)
    del feeds
    for layer in track(layers, "Fitting layers", len(layers)):
        moments = _moments(
            layer,
            rounded.fetch(simulation.input_of(layer.node)),
            exact.fetch(layer.node.outputs[0]),
            layer.node in parameters.biases,
        )
        if moments is None:
            continue
        weight, bias = _fit(layer, moments, plan, parameters)
        parameters.weights[layer.weight.value] = weight
        simulation.set_weight(layer.weight.value, weight)
        if layer.node in parameters.biases:
            parameters.biases[layer.node] = bias
            simulation.set_bias(layer.node, bias)
    return parameters


def _can_refit(layer: Layer, model: ir.Model, plan: Plan) -> bool:
    fitted = plan.decisions[layer.node].mode in ("integer", "blocks") and layer.is_linear and layer.owns_weight
    return (
        fitted
        and layer.node.graph is model.graph
        and not is_constant(layer.source)
        and layer.weight.columns <= _WIDEST_LAYER
    )


def _affordable_feeds(model: ir.Model, layers: list[Layer], samples: Sequence[Sample], runtime: Runtime) -> list[Feed]:
    first = next(feed for sample in samples if (feed := sample.load()) is not None)
    trial = Walker(model, [first], runtime)
    for layer in layers:
        trial.fetch(layer.node.outputs[0])
    count = min(len(samples), max(1, _HELD_BYTES // (2 * trial.peak_bytes + 1)))
    if count < len(samples):
        note(f"To bound memory, layers are fitted on {count} of the {len(samples)} samples.")
    chosen = (samples[index * len(samples) // count] for index in range(count))
    return [feed for sample in chosen if (feed := sample.load()) is not None] or [first]


def _batches(layer: Layer, sources: list[Array], outputs: list[Array]) -> Iterator[tuple[Array, Array]]:
    """Patches and the float outputs that belong to them, at seeded positions, in batches that suit BLAS."""
    rows, generator = layer.weight.rows, np.random.default_rng(0)
    wanted = max(_FEWEST_ROWS, _ROWS_PER_COLUMN * layer.weight.columns) // (4 if layer.is_depthwise else 1)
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


def _moments(layer: Layer, sources: list[Array], outputs: list[Array], centred: bool) -> _Moments | None:
    groups, size = layer.groups, layer.weight.columns
    weights = layer.weight.matrix().reshape(groups, -1, size)
    own_bias = layer.bias().astype(np.float32).reshape(groups, 1, -1) if layer.result is layer.node.outputs[0] else 0
    counts, origin = np.zeros(2), None
    sums, error_sums = np.zeros((2, groups, size)), np.zeros((2, groups, weights.shape[1]))
    squares = np.zeros((groups, size, size), np.float32)
    cross = np.zeros((2, groups, size, weights.shape[1]), np.float32)
    for half in (0, 1):
        for x, y in _batches(layer, sources[half::2], outputs[half::2]):
            error = y - x @ weights.swapaxes(1, 2) - own_bias
            # Sums about a point near the mean keep their precision in float32.
            if origin is None:
                origin = x.mean(1, keepdims=True, dtype=np.float64).astype(np.float32) * centred
            x -= origin
            squares += x[0].T @ x[0] if groups == 1 else x.swapaxes(1, 2) @ x
            cross[half] += x.swapaxes(1, 2) @ error
            sums[half] += x.sum(1)
            error_sums[half] += error.sum(1)
            counts[half] += x.shape[1]
    if origin is None or not (np.isfinite(squares).all() and np.isfinite(cross).all()):
        return None
    count = int(counts.sum())
    mean = (sums.sum(0) / count).astype(np.float32)
    squares /= count
    if centred:
        squares -= mean[:, :, None] * mean[:, None, :]
        half_means = (sums / np.maximum(counts, 1)[:, None, None]).astype(np.float32)
        cross -= half_means[..., None] * error_sums[:, :, None].astype(np.float32)
    return _Moments(count, mean + origin[:, 0], squares, error_sums.sum(0) / count, cross / np.float32(count))


def _fit(
    layer: Layer, moments: _Moments, plan: Plan, parameters: Parameters
) -> tuple[QuantizedWeight | BlockWeight, Array]:
    form, scheme = plan.formats[layer.weight.value], plan.scheme
    original = layer.weight.matrix().reshape(layer.groups, -1, layer.weight.columns)
    feedback = factor(moments.covariance, moments.count)
    wanted = original + regress(feedback, moments.cross).swapaxes(1, 2)
    if form.blocks:
        return quantize_blocks(wanted[0], int(scheme.weight_type[-1]), scheme.block_size, feedback), layer.bias()
    weight = _round(wanted, layer, plan, parameters, feedback)
    moved = weight.dequantized().reshape(original.shape) - original
    return weight, layer.bias() + (moments.error_mean - np.einsum("grk,gk->gr", moved, moments.mean)).reshape(-1)


def _round(wanted: Array, layer: Layer, plan: Plan, parameters: Parameters, feedback: Feedback) -> QuantizedWeight:
    """Try a few scales for each row, some of which clip, and keep the one whose error is least."""
    form, (groups, rows, size) = plan.formats[layer.weight.value], wanted.shape
    factors = next(factors for longest, factors in _SCALE_TRIALS if size <= longest) if form.per_channel else (1.0,)
    least = least_scales([layer], plan, parameters.grids, groups * rows).reshape(groups, rows)
    scales = np.hstack([np.maximum(fit_scales(wanted, form.limit) * np.float32(each), least) for each in factors])
    if not form.per_channel:
        scales[:] = scales.max()
    codes, cost = round_compensated(np.tile(wanted, (1, len(factors), 1)), scales, form.limit, feedback)
    best = np.arange(groups)[:, None], cost.reshape(groups, -1, rows).argmin(1) * rows + np.arange(rows)
    return QuantizedWeight(codes[best].reshape(-1, size).astype(np.int8), scales[best].reshape(-1))
