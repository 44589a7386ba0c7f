"""These functions format figures, in the same way for the terminal and the report page."""

from collections.abc import Sequence

# An SQNR this high is beyond the precision of float32, so the two outputs are the same.
_EXACT_DB = 200


def counted(number: int, noun: str) -> str:
    """Write a number with its noun, as in "1 node" or "1,200 nodes"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _scaled(number: float) -> tuple[float, str]:
    """Divide a number by the largest metric prefix that fits, and return both."""
    for prefix, factor in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= factor:
            return number / factor, prefix
    return number, ""


def size_text(size: float | None) -> str:
    """Format a number of bytes, as in "11.7 MB"."""
    if size is None:
        return "-"
    figure, prefix = _scaled(size)
    return f"{figure:.1f} {prefix}B" if prefix else f"{size:.0f} B"


def amount_text(number: int | None) -> str:
    """Format a large count, as in "1.81 G"."""
    if number is None:
        return "-"
    figure, prefix = _scaled(number)
    return f"{figure:.2f} {prefix}" if prefix else str(number)


def decibel_text(figure: float | None) -> str:
    if figure is None:
        return "-"
    return "exact" if figure >= _EXACT_DB else f"{figure:.1f} dB"


def accuracy_figures(kl: float | None, sqnr_db: float | None, agreement_percent: float | None) -> str:
    """Join the KL divergence, or else the SQNR, with the agreement. The text is empty if there is no figure."""
    figures = []
    if kl is not None:
        figures.append(f"KL {kl:.4f}")
    elif sqnr_db is not None:
        figures.append(decibel_text(sqnr_db))
    if agreement_percent is not None:
        figures.append(f"{agreement_percent:.1f}%")
    return ", ".join(figures)


def milliseconds_text(figure: float) -> str:
    """Format a time to three significant digits, but never finer than a microsecond."""
    if figure >= 100:
        return f"{figure:.0f}"
    if figure >= 0.1:
        return f"{figure:#.3g}"
    return f"{figure:.3f}"


def shape_text(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "any shape"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
