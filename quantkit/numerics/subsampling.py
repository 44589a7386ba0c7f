"""Even choices, so that sorted data is not judged by its beginning."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def even_indices(total: int, count: int) -> list[int]:
    """At most `count` of `total` places, evenly spaced from the first."""
    kept = min(count, total)
    return [index * total // kept for index in range(kept)]


def evenly(items: Sequence[T], count: int) -> list[T]:
    return [items[index] for index in even_indices(len(items), count)]
