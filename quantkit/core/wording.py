"""Figures as words, the same in the terminal and on the report page."""

from collections.abc import Iterable, Mapping
from typing import Any


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _scaled(number: float) -> tuple[float, str]:
    steps = (("G", 1e9), ("M", 1e6), ("k", 1e3))
    return next(((number / factor, prefix) for prefix, factor in steps if number >= factor), (number, ""))


def size_text(size: float | None) -> str:
    if size is None:
        return "-"
    figure, prefix = _scaled(size)
    return f"{figure:.1f} {prefix}B" if prefix else f"{size:.0f} B"


def amount_text(number: int | None) -> str:
    if number is None:
        return "-"
    figure, prefix = _scaled(number)
    return f"{figure:.2f} {prefix}" if prefix else str(number)


def decibel_text(figure: float | None) -> str:
    return "-" if figure is None else "exact" if figure >= 200 else f"{figure:.1f} dB"


def milliseconds_text(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:#.3g}" if figure >= 0.1 else f"{figure:.3f}"


def agreement_text(agreement: Mapping[str, Any]) -> str:
    if agreement["percent"] is None:
        return "unknown: the float model detects nothing in these samples"
    if agreement["kind"] == "top-1":
        return f"{agreement['percent']:.1f}% of top-1 classes"
    expected, found = agreement["float_detections"], agreement["quantized_detections"]
    return f"{agreement['percent']:.1f} mAP against float's {expected} detections ({found} found)"


def by_reason(nodes: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """The names of the weighted nodes that have a reason not to run on calibrated integers, under that reason."""
    prefixes = {"stored": "8-bit weights, float arithmetic: ", "dynamic": "dynamic: "}
    groups: dict[str, list[str]] = {}
    for node in nodes:
        if node["reason"] and node.get("weighted", True) and node.get("mode") != "quantized":
            groups.setdefault(prefixes.get(node.get("mode", ""), "") + node["reason"], []).append(node["name"])
    return groups


METRIC_NAMES = {"top1": "Top-1", "top5": "Top-5", "map": "mAP 0.50:0.95"}


def interval_text(metric: Mapping[str, Any]) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(metric["percent"], *metric["interval"])


def output_cells(output: Mapping[str, Any]) -> tuple[str, str, str, str]:
    """An output's name, SQNR, cosine and worst slice."""
    if output["match_percent"] is not None:
        return output["name"], f"{output['match_percent']:.1f}% match", "-", "-"
    part = output["worst_slice"]
    worst = f"{decibel_text(part['sqnr_db'])} (axis {part['axis']}, index {part['index']})" if part else "-"
    return output["name"], decibel_text(output["sqnr_db"]), f"{output['cosine']:.5f}", worst
