"""What is known of a model's tensors for every input: their shapes, and the contents of the small ones."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.nodes import array_of, dims, is_constant, name_of
from quantkit.graph.symbolic.sizes import Dim, Shape, Symbols, Unknown

# Contents are followed for shape arithmetic, and for the indices with which an exporter repeats a head's angles.
LARGEST_FOLLOWED = 512
# No shape has more entries.
_HIGHEST_RANK = 8


class Facts:
    """Tensors go by name, so a fact stays valid when a rewrite hands a name on to an equal tensor.

    Each question raises `Unknown` where the graph does not give the answer.
    """

    def __init__(self) -> None:
        self.symbols = Symbols()
        self._shapes: dict[str, Shape] = {}
        self._contents: dict[str, Array] = {}

    def set_shape(self, value: ir.Value, shape: Shape) -> None:
        self._shapes[name_of(value)] = shape

    def set_contents(self, value: ir.Value, contents: Array) -> None:
        self._contents[name_of(value)] = contents

    def shape_or_none(self, value: ir.Value) -> Shape | None:
        return dims(value) if is_constant(value) else self._shapes.get(name_of(value))

    def shape(self, value: ir.Value | None) -> Shape:
        shape = None if value is None else self.shape_or_none(value)
        if shape is None:
            raise Unknown
        return shape

    def fixed_shape(self, value: ir.Value | None) -> tuple[int, ...]:
        shape = self.shape(value)
        fixed = tuple(size for size in shape if isinstance(size, int))
        if fixed != shape:
            raise Unknown
        return fixed

    def contents(self, value: ir.Value | None) -> Array:
        """Return a small tensor as an array of Python numbers and sizes."""
        shape = self.fixed_shape(value)
        if value is None or math.prod(shape) > LARGEST_FOLLOWED:
            raise Unknown
        if is_constant(value):
            return array_of(value).astype(object)
        if value.name in self._contents:
            return self._contents[name_of(value)]
        if value.dtype != ir.DataType.INT64 or math.prod(shape) > _HIGHEST_RANK:
            raise Unknown
        # A shape that is joined from this and from known numbers keeps the known ones.
        symbols = [self.symbols.free((value.name, "entry", index), False) for index in range(math.prod(shape))]
        return np.array(symbols, object).reshape(shape)

    def sizes(self, value: ir.Value | None) -> list[Dim]:
        return list(self.contents(value).ravel())

    def numbers(self, value: ir.Value | None) -> Array:
        """Return a tensor that folds to a constant."""
        if value is not None and is_constant(value):
            return array_of(value)
        contents = self.contents(value)
        if not all(isinstance(entry, int | float) for entry in contents.flat):
            raise Unknown
        return np.array(contents.tolist())

    def integers(self, value: ir.Value | None) -> list[int]:
        return [int(entry) for entry in self.numbers(value).ravel()]

    def scalar(self, value: ir.Value) -> float | None:
        """Return the one number that a tensor folds to, or None if it has several or depends on the input."""
        try:
            return float(self.numbers(value).item()) if math.prod(self.fixed_shape(value)) == 1 else None
        except Unknown:
            return None

    def own_size(self, value: ir.Value, axis: int) -> Dim:
        """Return a size for an axis that no rule explains: the fixed size that ONNX inferred, or a new symbol."""
        # An output's shape is declared and not inferred, and is often that of the exporter's sample.
        is_inferred = value.shape is not None and axis < len(value.shape) and not value.is_graph_output()
        if is_inferred and value.shape is not None and isinstance(size := value.shape[axis], int):
            return size
        return self.symbols.free((value.name, axis))
