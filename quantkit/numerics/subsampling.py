"""These functions subsample evenly, so that sorted data is not judged by its beginning."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def even_indices(total: int, count: int) -> list[int]:
    """Return at most `count` of the indices below `total`, evenly spaced and starting at zero."""
    kept = min(count, total)
    return [index * total // kept for index in range(kept)]


def evenly(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` of the items, evenly spaced and starting with the first."""
    return [items[index] for index in even_indices(len(items), count)]
