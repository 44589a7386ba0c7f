"""Figures as words, the same in the terminal and on the report page."""

from collections.abc import Sequence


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


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
