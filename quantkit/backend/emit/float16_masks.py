"""An attention operator in float16 needs a mask that fits that type, and that leaves no row without a finite score."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.float16 import LARGEST_SAFE
from quantkit.graph.editor import Editor
from quantkit.graph.nodes import array_of, attribute, input_of, is_constant, op, optional_input
from quantkit.graph.operators import microsoft

# A mask this low hides a token, and leaves room for its score. A row of nothing but -inf would give NaN.
LOWEST_MASK = -LARGEST_SAFE
# In float32, a mask below this swallows the score that it is added to.
_SWALLOWS_SCORES = -1e8
_LOWEST_FLOAT32 = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class _Fitted:
    """This holds a mask that fits float16, though it is still of float32."""

    mask: ir.Value
    # This is 0 for each query that sees no token, and 1 for the others. It is of float16.
    query_factor: ir.Value | None = None


class MaskFitter:
    """The fitter rewrites each mask once in a graph, however many layers read it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._fitted: dict[tuple[ir.Value, object, bool], _Fitted] = {}

    def fitted(self, attention: ir.Node, slot: int) -> ir.Value:
        """Return what a float16 operator should read in place of its mask. Its queries must be of float16 already."""
        mask = input_of(attention, slot)
        keeps_empty_rows = _has_plain_queries(attention) and not is_constant(mask)
        key = (mask, attention.graph, keeps_empty_rows)
        if key not in self._fitted:
            fitted = self._by_rows(attention, mask) if keeps_empty_rows else _Fitted(self._clipped(attention, mask))
            self._fitted[key] = fitted
        fitted = self._fitted[key]
        if fitted.query_factor is not None:
            queries = input_of(attention)
            silenced = self._editor.before(attention, "Mul", [queries, fitted.query_factor], f"{queries.name}_seeing")
            silenced.type = ir.TensorType(ir.DataType.FLOAT16)
            attention.replace_input_with(0, silenced)
        return fitted.mask

    def _clipped(self, anchor: ir.Node, value: ir.Value, lowest: float = LOWEST_MASK) -> ir.Value:
        """Return the value with everything below `lowest` raised to that."""
        name = f"{value.name}_clipped"
        if is_constant(value):
            return self._editor.constant(np.maximum(array_of(value), np.float32(lowest)), name)
        return self._editor.before(anchor, "Clip", [value, self._editor.constant(np.float32(lowest), name)], name)

    def _by_rows(self, anchor: ir.Node, mask: ir.Value) -> _Fitted:
        """Fit a mask so that a query which sees no token still gets what float32 gives it.

        There, the mask swallows the scores, and the query averages the tokens that are masked least. Here, each row is
        shifted so that those have a mask of zero, and the query itself is set to zero.
        """
        editor = self._editor
        name = f"{mask.name}_rows"
        row_maxima = editor.reduced(anchor, "ReduceMax", mask, 3, name)
        highest = self._clipped(anchor, row_maxima, _LOWEST_FLOAT32)
        shifted = editor.before(anchor, "Sub", [mask, highest], f"{mask.name}_shifted")
        of_any_head = editor.reduced(anchor, "ReduceMax", highest, 1, name)
        by_query = editor.before(anchor, "Squeeze", [of_any_head, editor.constant(np.array([1]), name)], name)
        # Clipped to 0..1, the margin is 0 for a query whose whole row swallows its scores.
        margin = editor.before(anchor, "Sub", [by_query, editor.constant(np.float32(_SWALLOWS_SCORES), name)], name)
        bounds = [editor.constant(np.float32(bound), name) for bound in (0, 1)]
        factor = editor.before(anchor, "Clip", [margin, *bounds], name)
        narrow_factor = editor.before(anchor, "Cast", [factor], name, to=ir.DataType.FLOAT16)
        return _Fitted(self._clipped(anchor, shifted), narrow_factor)


def _has_plain_queries(attention: ir.Node) -> bool:
    """Return whether queries of zero give scores of zero, and the mask has four axes and is all that hides a token."""
    if op(attention) != microsoft("MultiHeadAttention") or attribute(attention, "unidirectional"):
        return False
    has_keys = optional_input(attention, 1) is not None
    return has_keys and optional_input(attention, 3) is None and optional_input(attention, 4) is None
