"""This module measures the error of each layer, for a quantized model from any tool. Tensors are matched by name.

A layer's accumulated error is against the float model. Its own error is against the float layer, fed with what
the quantized layer was fed. A tensor that is rescaled, or only an integer one, is first mapped back by a fitted line.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.events import track
from quantkit.core.types import Array, Feed, Range, Runner
from quantkit.evaluate.fidelity import decibels
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import (
    all_values,
    array_of,
    clip_bounds,
    input_of,
    is_constant,
    name_of,
    op,
    optional_input,
    readers,
    scalar_of,
    sole_reader,
)
from quantkit.graph.roles import response_to
from quantkit.graph.segments import segment
from quantkit.graph.taps import Taps
from quantkit.numerics.qparams import qvalue_range
from quantkit.numerics.responses import Response
from quantkit.report.models import LayerError, TensorHistogram
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import SIMULATED, Settings

# An equalized tensor comes first: its old name may have gone to a copy that only a multiplier reads.
_SUFFIXES = ("_equalized", "_equalized_quantized", "", "_smoothed", "_quantized")
_HISTOGRAM_BINS = 96
# A histogram reaches this share of the quantizer's range past each end of it, so that clipped values show.
_HISTOGRAM_MARGIN = 0.3
# Any line fits two points, so an error after a fit means something only with more.
_FEWEST_POINTS = 4
# One run gives each tapped tensor's values, by its name.
_Tensors = dict[str, list[Array]]


@dataclass
class _Match:
    """A match pairs a float tensor with its counterpart in the quantized model."""

    original: ir.Value
    channel_axis: int
    # These name the counterpart before and after its quantizer. They are the same where it has none.
    raw: str
    rounded: str
    quantizer_range: Range | None
    # A counterpart that is rescaled or holds integers must be mapped back by a line for each channel.
    needs_fit: bool
    # The rows are each channel's count and its sums of x, y, y² and xy, where x is float and y the counterpart.
    moments: Array | float = 0.0

    def _by_channel(self, array: Array) -> Array:
        channels = array.shape[self.channel_axis]
        return np.moveaxis(array, self.channel_axis, 0).reshape(channels, -1).astype(np.float64)

    def _clipping_level(self, dtype: np.dtype[Any]) -> float:
        """Return the value from which the counterpart may have been clipped, which its largest value does not show."""
        if self.quantizer_range:
            # The dequantized top level may fall short of the range's end by a rounding error.
            return self.quantizer_range[1] * (1 - 1e-6)
        if dtype.kind in "iu":
            return np.iinfo(dtype).max
        return np.inf

    def add_to_fit(self, expected: Array, actual: Array) -> None:
        """Add one run's values to the sums for the least-squares line of each channel."""
        live_range = Response(*response_to(self.original)).live_range
        x = self._by_channel(np.clip(expected, *live_range))
        y = self._by_channel(actual)
        # Clipped peaks would bend the line.
        is_unclipped = y < self._clipping_level(actual.dtype)
        self.moments = self.moments + np.array([(is_unclipped * term).sum(1) for term in (1, x, y, y * y, x * y)])

    @property
    def is_known(self) -> bool:
        """Return whether the counterpart needs no line, or had enough values to fit one to."""
        return not self.needs_fit or (isinstance(self.moments, np.ndarray) and self.moments[0].max() >= _FEWEST_POINTS)

    def restored(self, actual: Array) -> Array:
        """Return the counterpart's values on the float tensor's scale."""
        if isinstance(self.moments, np.ndarray):
            count, sum_x, sum_y, sum_yy, sum_xy = self.moments + 1e-30
            # Both of these are `count` times too large, which cancels in the slope.
            variance = sum_yy - sum_y * sum_y / count
            covariance = sum_xy - sum_x * sum_y / count
            # A channel that is constant, but for rounding, is mapped to its mean.
            slope = np.where(variance > 1e-9 * sum_yy, covariance / np.maximum(variance, 1e-30), 0)
            intercept = (sum_x - slope * sum_y) / count
            shape = [1] * actual.ndim
            shape[self.channel_axis] = -1
            actual = (actual * slope.reshape(shape) + intercept.reshape(shape)).astype(np.float32)
        # The quantized model may have left a Relu or a Clip to the range of its quantizer.
        bounds = clip_bounds(self.original.producer())
        return np.clip(actual, *bounds) if bounds else actual


@dataclass
class _ErrorSums:
    """The sums of squares of a reference and of the error against it are pooled over the runs."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, reference: Array, actual: Array) -> None:
        self.signal += np.square(reference, dtype=np.float64).sum()
        self.noise += np.square(actual - reference, dtype=np.float64).sum()

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)


@dataclass
class _Probe:
    """A probe holds what is measured at one layer."""

    layer: Layer
    # These nodes of the float model lead from the source to the result.
    nodes: list[ir.Node]
    source: _Match | None
    result: _Match
    accumulated_error: _ErrorSums = field(default_factory=_ErrorSums)
    own_error: _ErrorSums = field(default_factory=_ErrorSums)
    histogram: TensorHistogram | None = None
    is_measured: bool = False

    def add(self, expected: _Tensors, actual: _Tensors, float_layer: Runner, layer_results: set[ir.Value]) -> None:
        """Add one run of both models. `layer_results` holds the float tensors at which any probe ends."""
        name = name_of(self.result.original)
        float_result = expected[name][0]
        rounded_result = actual[self.result.rounded][0]
        if float_result.shape != rounded_result.shape or not float_result.size:
            return
        # Only the error that passes the activation function after the layer counts.
        response = Response(*response_to(self.result.original))
        quantized_result = response(self.result.restored(rounded_result))
        self.accumulated_error.add(response(float_result), quantized_result)
        source = self.source
        if source is not None:
            # Rounding that another layer has already been charged for is part of this one's input.
            input_name = source.rounded if source.original in layer_results else source.raw
            feed = {name_of(source.original): source.restored(actual[input_name][0])}
            self.own_error.add(response(float_layer.run(feed)[name]), quantized_result)
        self.histogram = _updated_histogram(self, expected, actual)
        self.is_measured = True

    def figures(self) -> LayerError:
        node = self.layer.node
        own_sqnr = self.own_error.sqnr_db if self.source and self.source.is_known else None
        return LayerError(name_of(node), node.op_type, self.accumulated_error.sqnr_db, own_sqnr, self.histogram)


def layer_errors(original: ir.Model, quantized: ir.Model, feeds: Sequence[Feed], runtime: Runtime) -> list[LayerError]:
    """Return the error of each weighted layer of the main graph that has a counterpart in the quantized model."""
    quantized = quantized.clone()
    probes = _place_probes(original, quantized)
    if not probes:
        return []
    matches = []
    for probe in probes:
        if probe.source:
            matches.append(probe.source)
        matches.append(probe.result)
    float_names = [name_of(match.original) for match in matches]
    quantized_names = []
    for match in matches:
        quantized_names += [match.raw, match.rounded]
    settings = Settings("none", SIMULATED, arena=False)
    float_taps = Taps(original, float_names, runtime, "the float model", settings)
    quantized_taps = Taps(quantized, quantized_names, runtime, "the quantized model", settings)
    _fit_lines(matches, float_taps, quantized_taps, feeds)

    float_layers = [
        open_session(segment(original, probe.nodes, [probe.result.original]), runtime, "a layer", settings)
        for probe in probes
    ]
    layer_results = {probe.result.original for probe in probes}
    for feed in track(feeds, "Comparing layers", len(feeds)):
        expected = float_taps.run(feed)
        actual = quantized_taps.run(feed)
        for probe, float_layer in zip(probes, float_layers, strict=True):
            probe.add(expected, actual, float_layer, layer_results)
    return [probe.figures() for probe in probes if probe.is_measured and probe.result.is_known]


def _fit_lines(matches: Sequence[_Match], float_taps: Taps, quantized_taps: Taps, feeds: Sequence[Feed]) -> None:
    """Run both models to fit the lines that map rescaled counterparts back to the float tensors."""
    rescaled = [match for match in matches if match.needs_fit]
    if not rescaled:
        return
    for feed in feeds:
        expected = float_taps.run(feed)
        actual = quantized_taps.run(feed)
        for match in rescaled:
            float_values = expected[name_of(match.original)][0]
            counterpart = actual[match.rounded][0]
            if float_values.shape == counterpart.shape and float_values.size:
                match.add_to_fit(float_values, counterpart)


def _place_probes(original: ir.Model, quantized: ir.Model) -> list[_Probe]:
    """Return a probe for each linear layer whose result has a counterpart. This adds nodes to `quantized`."""
    editor = Editor(quantized)
    activations = {
        name_of(value): value
        for value in all_values(quantized)
        if value.graph is quantized.graph and not is_constant(value)
    }
    probes = []
    for node, layer in find_layers(original).items():
        if node.graph is not original.graph or not layer.is_linear or is_constant(layer.source):
            continue
        for chain in _chains_of(node, layer):
            result = _find_match(editor, chain[-1].outputs[0], layer.channel_axis, activations)
            if result:
                source = _find_match(editor, layer.source, layer.channel_axis, activations)
                probes.append(_Probe(layer, chain, source, result))
                break
    return probes


def _chains_of(node: ir.Node, layer: Layer) -> list[list[ir.Node]]:
    """Return the lists of nodes that could make up a layer: first with its Relu or Clip, if any, then without."""
    transpose = input_of(node, 1).producer() if layer.weight.transposed else None
    nodes = list(dict.fromkeys([transpose or node, node, layer.result.producer() or node]))
    follower = sole_reader(layer.result)
    if follower is not None and clip_bounds(follower):
        return [[*nodes, follower], nodes]
    return [nodes]


def _find_match(editor: Editor, original: ir.Value, axis: int, activations: dict[str, ir.Value]) -> _Match | None:
    """Find a float tensor's counterpart by name. If that is only read quantized, add a node that dequantizes it."""
    suffix = next((suffix for suffix in _SUFFIXES if f"{original.name}{suffix}" in activations), None)
    if suffix is None:
        return None
    value = activations[f"{original.name}{suffix}"]
    match = _Match(original, axis, name_of(value), name_of(value), None, needs_fit=bool(suffix))
    consumers = readers(value)
    quantizers = [node for node in consumers if op(node) == "QuantizeLinear"]
    if not quantizers:
        return match
    quantizer = quantizers[0]
    if len(quantizers) == len(consumers) and not value.is_graph_output():
        inputs = [quantizer.outputs[0], *quantizer.inputs[1:]]
        match.rounded = name_of(editor.before(editor.model.graph, "DequantizeLinear", inputs, "rounded"))
    match.quantizer_range = _range_of(quantizer)
    return match


def _range_of(quantizer: ir.Node) -> Range | None:
    """Return the real values that a QuantizeLinear can represent, if its parameters are constant and per tensor."""
    scale = scalar_of(input_of(quantizer, 1))
    zero_input = optional_input(quantizer, 2)
    if not (scale and zero_input and is_constant(zero_input)):
        return None
    lowest, highest = qvalue_range(array_of(zero_input).dtype.name)
    zero_point = int(array_of(zero_input).item())
    return (lowest - zero_point) * scale, (highest - zero_point) * scale


def _updated_histogram(probe: _Probe, expected: _Tensors, actual: _Tensors) -> TensorHistogram | None:
    """Add one run to the histogram of the values at the layer's output quantizer, or else at its input quantizer."""
    for match in (probe.result, probe.source):
        if match is None:
            continue
        values = actual[match.raw][0]
        covered = match.quantizer_range
        if values.dtype.kind != "f":
            # Integers are clipped already, so show the float model's values against the range of their type.
            limits = np.iinfo(values.dtype)
            lowest = float(match.restored(np.full_like(values, limits.min)).min())
            highest = float(match.restored(np.full_like(values, limits.max)).max())
            covered = (lowest, highest)
            values = expected[name_of(match.original)][0]
        if covered is None:
            continue
        margin = _HISTOGRAM_MARGIN * (covered[1] - covered[0])
        span = (covered[0] - margin, covered[1] + margin)
        counts, _ = np.histogram(np.clip(values[np.isfinite(values)], *span), _HISTOGRAM_BINS, span)
        if probe.histogram:
            counts = counts + np.array(probe.histogram.counts)
        return TensorHistogram(match.raw, span, covered, counts.tolist())
    return None
