"""These plain values pass between the stages."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
Outputs = Mapping[str, Any]
Range = tuple[float, float]


@dataclass(frozen=True)
class InputSpec:
    """A spec says what a model's input takes. A dynamic dimension is None, and so is a shape of unknown rank."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    # The name of each dimension that has one. Inputs that share a name share a size.
    dimensions: tuple[str | None, ...] = ()
    # For a sequence or a map, what each of its entries takes. Those travel as a record with a field for each entry.
    entry: "InputSpec | None" = None
    # Whether the graph may replace or leave out a NaN, as it does where that marks a missing value.
    may_hold_nan: bool = False
    # The model's inputs that have a default value, which a sample may hold beside this one.
    optional: tuple["InputSpec", ...] = ()

    def fits(self, shape: Sequence[int]) -> bool:
        """Tell whether the input accepts an array of this shape."""
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True))

    @property
    def batch(self) -> int:
        """Return the fixed batch size, or 1 where there is none."""
        return (self.shape[0] or 1) if self.shape else 1


def optional_specs(specs: Sequence[InputSpec], names: Container[str]) -> list[InputSpec]:
    """Return the inputs with a default value that are among these names."""
    if not specs:
        return []
    return [optional for optional in specs[0].optional if optional.name in names]


@dataclass(frozen=True)
class Sample:
    """A sample holds one run's inputs, read on demand. `names` has an entry for each row that is not padding."""

    index: int
    names: tuple[str, ...]
    # This returns None where the sample is unreadable and was skipped with a warning.
    load: Callable[[], Feed | None]
    padded: bool = False
    # Whether it is a later piece of a text that is too long for one run.
    is_continuation: bool = False


class Runner(Protocol):
    """A runner is a model that is ready to run."""

    def run(self, feed: Feed) -> dict[str, Any]: ...


def as_record(entries: Mapping[Any, Any] | Sequence[Any]) -> Array:
    """Pack a map or a sequence into one structured array, which needs no pickling whatever its entries' shapes."""
    items = entries.items() if isinstance(entries, Mapping) else enumerate(entries)
    arrays = {str(key): np.asarray(value) for key, value in items}
    return np.array(tuple(arrays.values()), [(key, value.dtype, value.shape) for key, value in arrays.items()])


def rows_of(outputs: Outputs, count: int) -> list[Outputs]:
    """Split a batch's outputs into those of each of its first `count` rows."""
    rows: list[Outputs] = []
    for row in range(count):
        rows.append({name: value[row : row + 1] for name, value in outputs.items()})
    return rows
