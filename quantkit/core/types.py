"""Plain values that cross stages."""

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
    """What a model's input takes. A dynamic dimension is None, and so is a shape of unknown rank."""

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
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in zip(self.shape, shape, strict=True))

    @property
    def batch(self) -> int:
        return (self.shape[0] or 1) if self.shape else 1


def optional_specs(specs: Sequence[InputSpec], names: Container[str]) -> list[InputSpec]:
    """Return the inputs with a default value that are among these names."""
    return [optional for spec in specs[:1] for optional in spec.optional if optional.name in names]


@dataclass(frozen=True)
class Sample:
    """One run's inputs, read on demand. `names` has an entry for each row of the batch that is not padding."""

    index: int
    names: tuple[str, ...]
    # None where the sample is unreadable and was skipped with a warning.
    load: Callable[[], Feed | None]
    padded: bool = False
    # Whether it is a later piece of a text that is too long for one run.
    is_continuation: bool = False


class Runner(Protocol):
    """A model that is ready to run."""

    def run(self, feed: Feed) -> dict[str, Any]: ...


def as_record(entries: Mapping[Any, Any] | Sequence[Any]) -> Array:
    """A map or a sequence as one array, which can be stored with no pickling, whatever its entries' shapes."""
    items = entries.items() if isinstance(entries, Mapping) else enumerate(entries)
    arrays = {str(key): np.asarray(each) for key, each in items}
    return np.array(tuple(arrays.values()), [(key, each.dtype, each.shape) for key, each in arrays.items()])


def rows_of(outputs: Outputs, count: int) -> list[Outputs]:
    """A batch's outputs, as those of each of its first rows."""
    return [{name: each[row : row + 1] for name, each in outputs.items()} for row in range(count)]
