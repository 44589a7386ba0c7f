"""Error layer by layer, for a quantized model from any tool. Tensors are matched by name.

A layer's accumulated error is against the float model. Its own error is against the float layer, fed with what
the quantized layer was fed. A tensor that is rescaled, or only an integer one, is first mapped back by a fitted line.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quantkit.core.events import track
from quantkit.core.types import Array, Feed, Range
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
_FEWEST_POINTS = 4


@dataclass
class _Match:
    """A float tensor and its counterpart, before and after that one's grid."""

    original: ir.Value
    axis: int
    raw: str
    rounded: str
    qparams: Range | None
    needs_fit: bool
    moments: Array | float = 0.0

    def _channels(self, array: Array) -> Array:
        return np.moveaxis(array, self.axis, 0).reshape(array.shape[self.axis], -1).astype(np.float64)

    def learn(self, expected: Array, actual: Array) -> None:
        x = self._channels(np.clip(expected, *Response(*response_to(self.original)).live_range))
        y = self._channels(actual)
        # Clipped peaks would bend the line. A single largest value is no sign of clipping.
        top = (
            self.qparams[1] * (1 - 1e-6)
            if self.qparams
            else np.iinfo(actual.dtype).max
            if actual.dtype.kind in "iu"
            else np.inf
        )
        inside = y < top
        self.moments = self.moments + np.array([(inside * part).sum(1) for part in (1, x, y, y * y, x * y)])

    @property
    def is_known(self) -> bool:
        """Whether there were enough values to fit its line to; through two, any line fits."""
        return not self.needs_fit or (isinstance(self.moments, np.ndarray) and self.moments[0].max() >= _FEWEST_POINTS)

    def restored(self, actual: Array) -> Array:
        """The counterpart on the float tensor's scale. Before its grid, it may lack the Relu that the grid does."""
        if isinstance(self.moments, np.ndarray):
            count, x, y, yy, xy = self.moments + 1e-30
            spread = yy - y * y / count
            gain = np.where(spread > 1e-9 * yy, (xy - x * y / count) / np.maximum(spread, 1e-30), 0)
            shape = [-1 if axis == self.axis % actual.ndim else 1 for axis in range(actual.ndim)]
            actual = (actual * gain.reshape(shape) + ((x - gain * y) / count).reshape(shape)).astype(np.float32)
        bounds = clip_bounds(self.original.producer())
        return np.clip(actual, *bounds) if bounds else actual


@dataclass
class _Probe:
    layer: Layer
    nodes: list[ir.Node]
    source: _Match | None
    result: _Match
    sums: Array = field(default_factory=lambda: np.zeros(4))


def layer_errors(original: ir.Model, quantized: ir.Model, feeds: Sequence[Feed], runtime: Runtime) -> list[LayerError]:
    """An entry for each weighted layer of the main graph that the quantized model has a counterpart of."""
    quantized = quantized.clone()
    probes = _probes(original, quantized)
    if not probes:
        return []
    matches = [match for probe in probes for match in (probe.source, probe.result) if match]
    results = {probe.result.original for probe in probes}
    settings = Settings("none", SIMULATED, arena=False)
    exact = Taps(original, [name_of(match.original) for match in matches], runtime, "the float model", settings)
    rounded = Taps(
        quantized,
        [name for match in matches for name in (match.raw, match.rounded)],
        runtime,
        "the quantized model",
        settings,
    )
    rescaled = [match for match in matches if match.needs_fit]
    for feed in feeds if rescaled else ():
        expected, actual = exact.run(feed), rounded.run(feed)
        for match in rescaled:
            before, after = expected[name_of(match.original)][0], actual[match.rounded][0]
            if before.shape == after.shape and before.size:
                match.learn(before, after)
    sessions = [
        open_session(segment(original, probe.nodes, [probe.result.original]), runtime, "a layer", settings)
        for probe in probes
    ]
    histograms: dict[int, TensorHistogram | None] = {}
    for feed in track(feeds, "Comparing layers", len(feeds)):
        expected, actual = exact.run(feed), rounded.run(feed)
        for index, (probe, session) in enumerate(zip(probes, sessions, strict=True)):
            name, source = name_of(probe.result.original), probe.source
            if expected[name][0].shape != actual[probe.result.rounded][0].shape or not expected[name][0].size:
                continue
            response = Response(*response_to(probe.result.original))
            got = response(probe.result.restored(actual[probe.result.rounded][0]))
            references = [expected[name][0]]
            if source is not None:
                # Rounding that another layer has already been charged for is part of this one's input.
                fed = source.restored(actual[source.rounded if source.original in results else source.raw][0])
                references.append(session.run({name_of(source.original): fed})[name])
            for slot, reference in enumerate(map(response, references)):
                probe.sums[2 * slot : 2 * slot + 2] += [
                    np.square(each, dtype=np.float64).sum() for each in (reference, got - reference)
                ]
            histograms[index] = _histogram(probe, expected, actual, histograms.get(index))
    return [
        LayerError(
            name_of(probe.layer.node),
            probe.layer.node.op_type,
            decibels(*probe.sums[:2]),
            decibels(*probe.sums[2:]) if probe.source and probe.source.is_known else None,
            histograms[index],
        )
        for index, probe in enumerate(probes)
        if index in histograms and probe.result.is_known
    ]


def _probes(original: ir.Model, quantized: ir.Model) -> list[_Probe]:
    editor = Editor(quantized)
    values = {
        name_of(value): value
        for value in all_values(quantized)
        if value.graph is quantized.graph and not is_constant(value)
    }
    probes = []
    for node, layer in find_layers(original).items():
        if node.graph is not original.graph or not layer.is_linear or is_constant(layer.source):
            continue
        turning = input_of(node, 1).producer() if layer.weight.transposed else None
        nodes = list(dict.fromkeys([turning or node, node, layer.result.producer() or node]))
        follower = sole_reader(layer.result)
        endings = [[*nodes, follower]] if follower is not None and clip_bounds(follower) else []
        for chain in (*endings, nodes):
            if result := _match(editor, chain[-1].outputs[0], layer.channel_axis, values):
                probes.append(_Probe(layer, chain, _match(editor, layer.source, layer.channel_axis, values), result))
                break
    return probes


def _match(editor: Editor, original: ir.Value, axis: int, values: dict[str, ir.Value]) -> _Match | None:
    suffix = next((suffix for suffix in _SUFFIXES if f"{original.name}{suffix}" in values), None)
    if suffix is None:
        return None
    value = values[f"{original.name}{suffix}"]
    match = _Match(original, axis, name_of(value), name_of(value), None, needs_fit=bool(suffix))
    onward = readers(value)
    if onward and all(op(node) == "QuantizeLinear" for node in onward) and not value.is_graph_output():
        node = onward[0]
        inputs = [node.outputs[0], *node.inputs[1:]]
        match.rounded = name_of(editor.before(editor.model.graph, "DequantizeLinear", inputs, "rounded"))
    quantize = next((node for node in onward if op(node) == "QuantizeLinear"), None)
    if (
        quantize
        and (scale := scalar_of(input_of(quantize, 1)))
        and (zero := optional_input(quantize, 2))
        and is_constant(zero)
    ):
        (lowest, highest), zero_point = qvalue_range(array_of(zero).dtype.name), int(array_of(zero).item())
        match.qparams = (lowest - zero_point) * scale, (highest - zero_point) * scale
    return match


def _histogram(
    probe: _Probe, expected: dict[str, list[Array]], actual: dict[str, list[Array]], so_far: TensorHistogram | None
) -> TensorHistogram | None:
    """The values that meet the layer's output grid, or else its input grid, and the range that the grid covers."""
    for match in (probe.result, probe.source):
        if match is None:
            continue
        values, qparams = actual[match.raw][0], match.qparams
        if values.dtype.kind != "f":
            limits = np.iinfo(values.dtype)
            qparams = (
                float(match.restored(np.full_like(values, limits.min)).min()),
                float(match.restored(np.full_like(values, limits.max)).max()),
            )
            values = expected[name_of(match.original)][0]
        if qparams is None:
            continue
        margin = 0.3 * (qparams[1] - qparams[0])
        span = qparams[0] - margin, qparams[1] + margin
        counts = np.histogram(np.clip(values[np.isfinite(values)], *span), _HISTOGRAM_BINS, span)[0] + (
            np.array(so_far.counts) if so_far else 0
        )
        return TensorHistogram(match.raw, span, qparams, counts.tolist())
    return None
