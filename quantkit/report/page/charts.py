"""These functions draw the page's charts as inline SVG.

The wide charts place everything in percent, so that their text and dots keep their size on a narrow screen.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise

from quantkit.report.figures import decibel_text
from quantkit.report.models import LayerError, TensorHistogram

# A higher SQNR is drawn at this level, so that what is nearly exact does not squeeze the rest.
TOP_DB = 60
_BOTTOM_DB = -20
# An axis has about this many steps at most, whose figures still fit side by side on a phone.
_MOST_STEPS = 5
# Dots that are nearer than this share of both axes would have their numbers printed over each other.
_CROWDED = 0.06


@dataclass(frozen=True)
class Axis:
    """An axis runs from its first tick to its last."""

    ticks: Sequence[float]
    title: str
    tick_text: Callable[[float], str]

    @classmethod
    def around(cls, values: Sequence[float], title: str, tick_text: Callable[[float], str]) -> "Axis":
        """Return an axis with round ticks that has room around the values, even if they all coincide."""
        room = max(0.05 * (max(values) - min(values)), 0.05)
        low = min(values) - room
        high = max(values) + room
        least_step = (high - low) / _MOST_STEPS
        power = 10 ** math.floor(math.log10(least_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
        multiples = range(math.floor(low / step), math.ceil(high / step) + 1)
        return cls([multiple * step for multiple in multiples], title, tick_text)

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1. One that lies outside is put at the end."""
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return min(max(share, 0), 1)


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    # The label stands beside the dot, and the title shows when the pointer is on it.
    label: str
    title: str
    is_good: bool
    is_ringed: bool


def depth_chart(layers: Sequence[LayerError]) -> str:
    """Draw each layer's own SQNR as a dot, and the accumulated SQNR as a line."""
    figures = [layer.accumulated_db for layer in layers]
    figures += [layer.own_db for layer in layers if layer.own_db is not None]
    # The axis starts at a multiple of 10 dB, and spans at least 20 dB.
    lowest = 10 * math.floor(min(figures) / 10)
    floor = max(min(lowest, TOP_DB - 20), _BOTTOM_DB)
    vertical = Axis(range(floor, TOP_DB + 1, 10), "SQNR", lambda level: f"{level} dB")

    def x(index: int) -> str:
        return f"{(index + 0.5) / len(layers):.2%}"

    def y(figure: float) -> str:
        return f"{1 - vertical.share(figure):.2%}"

    parts = []
    line = [(x(index), y(layer.accumulated_db)) for index, layer in enumerate(layers)]
    for (x1, y1), (x2, y2) in pairwise(line):
        parts.append(f'<line class="accumulated" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>')
    for index, layer in enumerate(layers):
        title = escape(
            f"{layer.name}: own {decibel_text(layer.own_db)}, accumulated {decibel_text(layer.accumulated_db)}"
        )
        for figure, kind, radius in ((layer.accumulated_db, "step", 2), (layer.own_db, "own", 3)):
            if figure is not None:
                place = f'cx="{x(index)}" cy="{y(figure)}"'
                parts.append(f'<circle class="{kind}" {place} r="{radius}"><title>{title}</title></circle>')
    parts.append('<text y="100%" dy="18">first layer</text>')
    parts.append('<text x="100%" y="100%" dy="18" text-anchor="end">last layer</text>')
    return _plot("SQNR of each layer along the network", vertical, parts)


def scatter_chart(dots: Sequence[Dot], horizontal: Axis, vertical: Axis) -> str:
    """Draw labelled dots between two axes. The labels of dots that crowd together are joined."""
    parts = []
    for tick in horizontal.ticks:
        x = f"{horizontal.share(tick):.2%}"
        parts.append(f'<line class="grid" x1="{x}" x2="{x}" y2="100%"/>')
        parts.append(f'<text x="{x}" y="100%" dy="18" text-anchor="middle">{horizontal.tick_text(tick)}</text>')
    parts.append(f'<text x="50%" y="100%" dy="36" text-anchor="middle">{escape(horizontal.title)}</text>')
    labels: dict[tuple[float, float], list[str]] = {}
    # The highest dot of a crowd comes first, so that the labels stand above them all.
    for dot in sorted(dots, key=lambda dot: -dot.y):
        across = horizontal.share(dot.x)
        down = 1 - vertical.share(dot.y)
        place = f'cx="{across:.2%}" cy="{down:.2%}"'
        kind = "step" if dot.is_good else "own"
        parts.append(f'<circle class="{kind}" {place} r="5"><title>{escape(dot.title)}</title></circle>')
        if dot.is_ringed:
            parts.append(f'<circle class="ring" {place} r="9"/>')
        near = (spot for spot in labels if abs(spot[0] - across) < _CROWDED and abs(spot[1] - down) < _CROWDED)
        labels.setdefault(next(near, (across, down)), []).append(dot.label)
    for (across, down), crowd in labels.items():
        parts.append(f'<text class="label" x="{across:.2%}" y="{down:.2%}" dy="-13">{escape(", ".join(crowd))}</text>')
    return _plot(f"{vertical.title} against {horizontal.title}", vertical, parts)


def _plot(label: str, vertical: Axis, parts: Sequence[str]) -> str:
    """Put a wide chart's parts over the lines of its vertical axis. The style sheet leaves room for its figures."""
    grid = [f'<text x="-54" y="-16">{escape(vertical.title)}</text>']
    for tick in vertical.ticks:
        y = f"{1 - vertical.share(tick):.2%}"
        grid.append(f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>')
        grid.append(f'<text x="-8" y="{y}" dy="4" text-anchor="end">{vertical.tick_text(tick)}</text>')
    return f'<svg class="plot" role="img" aria-label="{escape(label)}">{"".join([*grid, *parts])}</svg>'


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
    label = "Histogram with the chosen range"
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
