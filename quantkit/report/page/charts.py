"""These functions draw the page's charts as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from quantkit.report.choices import TradeOff
from quantkit.report.figures import decibel_text
from quantkit.report.models import LayerError, TensorHistogram

# A higher SQNR is drawn at this level, so that nearly exact layers do not squeeze the others.
_TOP_DB = 60
_BOTTOM_DB = -20
_WIDE = 880


def depth_chart(layers: Sequence[LayerError]) -> str:
    """Draw each layer's own SQNR as a dot, and the accumulated SQNR as a line."""
    width = _WIDE
    height = 260
    left = 48
    top = 10
    bottom = 28
    figures = [layer.accumulated_db for layer in layers]
    figures += [layer.own_db for layer in layers if layer.own_db is not None]
    # The axis starts at a multiple of 10 dB, and spans at least 20 dB.
    lowest = 10 * math.floor(min(figures) / 10)
    floor = max(min(lowest, _TOP_DB - 20), _BOTTOM_DB)

    def x(index: int) -> float:
        return left + (width - left - 8) * (index + 0.5) / len(layers)

    def y(figure: float) -> float:
        clamped = min(max(figure, floor), _TOP_DB)
        return top + (height - top - bottom) * (_TOP_DB - clamped) / (_TOP_DB - floor)

    parts = [
        f'<line class="grid" x1="{left}" x2="{width}" y1="{y(level):.1f}" y2="{y(level):.1f}"/>'
        f'<text x="{left - 6}" y="{y(level) + 4:.1f}" text-anchor="end">{level} dB</text>'
        for level in range(floor, _TOP_DB + 1, 10)
    ]
    points = " ".join(f"{x(index):.1f},{y(layer.accumulated_db):.1f}" for index, layer in enumerate(layers))
    parts.append(f'<polyline class="accumulated" points="{points}"/>')
    for index, layer in enumerate(layers):
        title = escape(
            f"{layer.name}: own {decibel_text(layer.own_db)}, accumulated {decibel_text(layer.accumulated_db)}"
        )
        for figure, kind, radius in ((layer.accumulated_db, "step", 2), (layer.own_db, "own", 3.5)):
            if figure is not None:
                place = f'cx="{x(index):.1f}" cy="{y(figure):.1f}"'
                parts.append(f'<circle class="{kind}" {place} r="{radius}"><title>{title}</title></circle>')
    parts.append(f'<text x="{left}" y="{height - 6}">first layer</text>')
    parts.append(f'<text x="{width}" y="{height - 6}" text-anchor="end">last layer</text>')
    return _svg(width, height, "SQNR of each layer along the network", parts)


@dataclass(frozen=True)
class _Point:
    percent_of_float_time: float
    sqnr_db: float
    model: TradeOff


def trade_off_chart(seen: Sequence[TradeOff]) -> str:
    """Plot each model's SQNR against its time as a share of float's. Return nothing if none was timed."""
    width = _WIDE
    height = 240
    margin = 56
    points = []
    for model in seen:
        if model.speedup and model.sqnr_db is not None:
            points.append(_Point(100 / model.speedup, min(model.sqnr_db, _TOP_DB), model))
    if not points:
        return ""
    # The padding keeps an axis from having no length where all the points coincide.
    left = min(point.percent_of_float_time for point in points) - 1
    right = max(point.percent_of_float_time for point in points) + 1
    low = min(point.sqnr_db for point in points) - 1
    high = max(point.sqnr_db for point in points) + 1

    def x(share: float) -> float:
        return margin + (width - 2 * margin) * (share - left) / (right - left)

    def y(figure: float) -> float:
        return 10 + (height - 40) * (high - figure) / (high - low)

    parts = []
    for fraction, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        share = left + fraction * (right - left)
        level = low + fraction * (high - low)
        parts.append(
            f'<line class="grid" x1="{margin}" x2="{width - margin}" y1="{y(level):.1f}" y2="{y(level):.1f}"/>'
        )
        parts.append(f'<text x="{margin - 6}" y="{y(level) + 4:.1f}" text-anchor="end">{level:.1f} dB</text>')
        parts.append(
            f'<text x="{x(share):.1f}" y="{height - 6}" text-anchor="{anchor}">{share:.0f}% of float\'s time</text>'
        )
    for point in points:
        place = f'cx="{x(point.percent_of_float_time):.1f}" cy="{y(point.sqnr_db):.1f}"'
        kind = "step" if point.model.meets_gates else "own"
        parts.append(f'<circle class="{kind}" {place} r="5"/>')
        if point.model.chosen:
            parts.append(f'<circle class="accumulated" {place} r="10"/>')
    return _svg(width, height, "SQNR against time for each model tried", parts)


def histogram_chart(histogram: TensorHistogram) -> str:
    """Draw a tensor's counts on a log scale, over a band that marks its quantization range."""
    width = 280
    height = 120
    base = 100
    start, stop = histogram.span
    counts = histogram.counts
    # These are the range's ends and a bar's width, in pixels.
    low, high = (width * (bound - start) / (stop - start) for bound in histogram.range)
    step = width / len(counts)
    tallest = math.log1p(max(max(counts), 1))
    parts = [f'<rect class="range" x="{low:.1f}" width="{high - low:.1f}" height="{base}"/>']
    for index, count in enumerate(counts):
        bar = (base - 4) * math.log1p(count) / tallest
        kind = "kept" if low - step <= index * step <= high else "clipped"
        if count:
            box = f'x="{index * step:.1f}" y="{base - bar:.1f}" width="{step - 0.4:.1f}" height="{bar:.1f}"'
            parts.append(f'<rect class="{kind}" {box}/>')
    for place, bound in zip((low, high), histogram.range, strict=True):
        parts.append(f'<line class="bound" x1="{place:.1f}" x2="{place:.1f}" y2="{base + 4}"/>')
        parts.append(f'<text x="{place:.1f}" y="{height - 3}" text-anchor="middle">{bound:.3g}</text>')
    return _svg(width, height, "Histogram with the chosen range", parts)


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
