"""Figures as words, the same in the terminal and on the report page."""

from collections.abc import Iterable, Mapping
from typing import Any


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size_text(size: float | None) -> str:
    if size is None:
        return "-"
    unit, factor = next(
        ((unit, factor) for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if size >= factor), ("B", 1)
    )
    return f"{size / factor:.{int(factor > 1)}f} {unit}"


def amount_text(number: int | None) -> str:
    if number is None:
        return "-"
    unit, factor = next(
        ((unit, factor) for unit, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if number >= factor), ("", 1)
    )
    return f"{number / factor:.2f} {unit}" if unit else str(number)


def decibel_text(figure: float | None) -> str:
    return "-" if figure is None else "exact" if figure >= 200 else f"{figure:.1f} dB"


def milliseconds_text(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:#.3g}" if figure >= 0.1 else f"{figure:.3f}"


def agreement_text(agreement: Mapping[str, Any]) -> str:
    if agreement["percent"] is None:
        return "unknown: the float model detects nothing in these samples"
    if agreement["kind"] == "top-1":
        return f"{agreement['percent']:.1f}% of top-1 classes"
    return f"{agreement['percent']:.1f} mAP against float's {agreement['float_detections']} detections ({agreement['quantized_detections']} found)"


def by_reason(nodes: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """The names of the weighted nodes that do not run on calibrated or dynamic integers, under the reason for each."""
    groups: dict[str, list[str]] = {}
    for node in nodes:
        if node["reason"] and node.get("weighted", True) and node.get("mode") != "quantized":
            prefix = {"stored": "8-bit weights, float arithmetic: ", "dynamic": "dynamic: "}.get(
                node.get("mode", ""), ""
            )
            groups.setdefault(prefix + node["reason"], []).append(node["name"])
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
