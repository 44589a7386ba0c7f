"""This module shows the models that a search tried, as a chart and a table that number them alike."""

import math
from collections.abc import Sequence
from html import escape

from quantkit.report.choices import TRADE_OFF_HEADER, TradeOff, fewer_samples_text, model_name, trade_off_rows
from quantkit.report.page.charts import TOP_DB, Axis, Dot, scatter_chart
from quantkit.report.page.elements import row, scrolling_table, section

# A lower KL divergence is drawn at this level, since a log scale has no zero.
_LEAST_KL = 1e-5


def tried_section(models: Sequence[TradeOff], checked_samples: int) -> str:
    """Chart and tabulate the models, if there are any."""
    if not models:
        return ""
    is_by_kl = any(model.kl is not None for model in models)
    chart = _chart(models, is_by_kl)
    measure = "KL divergence from float, where less is better" if is_by_kl else "SQNR"
    lead = f"Accuracy is the {measure}."
    if any(model.agreement_percent is not None for model in models):
        lead += " The percentage is the agreement with float."
    if fewer_samples := fewer_samples_text(models, checked_samples):
        lead += f" {fewer_samples}"
    if chart:
        lead = f"Up and to the right is better. Blue models met the gates, and the ring marks the choice. {lead}"
    return section("What was tried", lead, chart + _table(models))


def _table(models: Sequence[TradeOff]) -> str:
    rows = [row("th", ("", *TRADE_OFF_HEADER))]
    for number, (model, (name, *figures)) in enumerate(zip(models, trade_off_rows(models), strict=True), 1):
        # A model that was made from another is indented by spaces, which HTML would drop.
        cells = [f'<span class="derived">{escape(name.strip())}</span>' if name.startswith(" ") else escape(name)]
        cells += [escape(figure) for figure in figures]
        if model.chosen:
            cells = [f"<b>{cell}</b>" for cell in cells]
        rows.append(row("td", (f'<span class="soft">{number}</span>', *cells)))
    return scrolling_table(rows)


def _chart(models: Sequence[TradeOff], is_by_kl: bool) -> str:
    """Plot accuracy against speed, or against size if no model was timed. A single model gets no chart."""
    is_timed = any(model.speedup for model in models)
    largest = max(model.bytes for model in models)
    dots = []
    for number, model in enumerate(models, 1):
        across = model.speedup if is_timed else largest / model.bytes
        height = _height(model, is_by_kl)
        if across and height is not None and math.isfinite(height):
            dots.append(Dot(across, height, str(number), model_name(model), model.meets_gates, model.chosen))
    if len(dots) < 2:
        return ""
    across_title = "speed, as a multiple of float's" if is_timed else "times smaller than the largest model"
    horizontal = Axis.around([1.0, *(dot.x for dot in dots)], across_title, lambda factor: f"{factor:g}x")
    heights = [dot.y for dot in dots]
    if is_by_kl:
        powers_of_ten = range(math.floor(min(heights)), math.floor(max(heights)) + 2)
        vertical = Axis(powers_of_ten, "KL divergence", lambda height: f"{10**-height:g}")
    else:
        vertical = Axis.around(heights, "SQNR", lambda decibels: f"{decibels:g} dB")
    return scatter_chart(dots, horizontal, vertical)


def _height(model: TradeOff, is_by_kl: bool) -> float | None:
    """Return a model's accuracy on a log scale on which higher is better."""
    if is_by_kl:
        return None if model.kl is None else -math.log10(max(model.kl, _LEAST_KL))
    return None if model.sqnr_db is None else min(model.sqnr_db, TOP_DB)
