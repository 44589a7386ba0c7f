"""The page's charts, as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

from quantkit.report.figures import decibel_text
from quantkit.report.models import LayerError, TensorHistogram, TradeOff

_TOP_DB = 60


def depth_chart(layers: Sequence[LayerError]) -> str:
    """Each layer's own SQNR as a dot, and the accumulated SQNR as a line."""
    width, height, left, top, bottom = 880, 260, 48, 10, 28
    figures = [each for layer in layers for each in (layer.own_db, layer.accumulated_db) if each is not None]
    floor = max(min(10 * math.floor(min(figures) / 10), _TOP_DB - 20), -20)

    def x(index: int) -> float:
        return left + (width - left - 8) * (index + 0.5) / len(layers)

    def y(figure: float) -> float:
        return top + (height - top - bottom) * (_TOP_DB - min(max(figure, floor), _TOP_DB)) / (_TOP_DB - floor)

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


def trade_off_chart(seen: Sequence[TradeOff]) -> str:
    """SQNR against time as a share of float's. Empty where the models were not timed."""
    width, height, margin = 880, 240, 56
    points = [
        (100 / each.speedup, min(each.sqnr_db, _TOP_DB), each)
        for each in seen
        if each.speedup and each.sqnr_db is not None
    ]
    if not points:
        return ""
    (left, right), (low, high) = (
        (min(side) - 1, max(side) + 1) for side in ([p[0] for p in points], [p[1] for p in points])
    )

    def x(share: float) -> float:
        return margin + (width - 2 * margin) * (share - left) / (right - left)

    def y(figure: float) -> float:
        return 10 + (height - 40) * (high - figure) / (high - low)

    parts = []
    for part, anchor in ((0, "start"), (0.5, "middle"), (1, "end")):
        share, level = left + part * (right - left), low + part * (high - low)
        parts.append(
            f'<line class="grid" x1="{margin}" x2="{width - margin}" y1="{y(level):.1f}" y2="{y(level):.1f}"/>'
        )
        parts.append(f'<text x="{margin - 6}" y="{y(level) + 4:.1f}" text-anchor="end">{level:.1f} dB</text>')
        parts.append(
            f'<text x="{x(share):.1f}" y="{height - 6}" text-anchor="{anchor}">{share:.0f}% of float\'s time</text>'
        )
    for share, level, each in points:
        place = f'cx="{x(share):.1f}" cy="{y(level):.1f}"'
        parts.append(f'<circle class="{"step" if each.meets_gates else "own"}" {place} r="5"/>')
        parts += [f'<circle class="accumulated" {place} r="10"/>'] * each.chosen
    return _svg(width, height, "SQNR against time for each model tried", parts)


def histogram_chart(histogram: TensorHistogram) -> str:
    """Counts on a log scale, over a band that is the grid's range."""
    width, height, base = 280, 120, 100
    (start, stop), counts = histogram.span, histogram.counts
    low, high = (width * (bound - start) / (stop - start) for bound in histogram.range)
    step, tallest = width / len(counts), math.log1p(max(max(counts), 1))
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
