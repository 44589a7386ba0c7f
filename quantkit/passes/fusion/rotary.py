"""Recognises a rotary embedding: pairs of channels that are turned by an angle for each token."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.repeats import slice_labels
from quantkit.passes.fusion.matching import NoMatch


@dataclass(frozen=True)
class AngleTable:
    """The cosines or the sines. Its last axis has the angles, and any axis but these two has the size 1."""

    value: ir.Value
    batch_axis: int | None
    token_axis: int | None


@dataclass(frozen=True)
class Rotation:
    """A rotary embedding of the first `width` channels of each head."""

    cos: AngleTable
    sin: AngleTable
    width: int
    # Whether a pair is two neighbours, and not a channel from each half.
    is_interleaved: bool
    # The columns of the tables that hold one angle for each pair.
    columns: slice

    def apply(self, heads: Array, cos: Array, sin: Array) -> Array:
        """Turn [batch, heads, tokens, channels] as the runtime's kernel does, by tables of [batch, tokens, pairs]."""
        first, second = pair_channels(self.width, self.is_interleaved)
        turned = heads.copy()
        turned[..., first] = heads[..., first] * cos[:, None] - heads[..., second] * sin[:, None]
        turned[..., second] = heads[..., second] * cos[:, None] + heads[..., first] * sin[:, None]
        return turned


def pair_channels(width: int, is_interleaved: bool) -> tuple[Array, Array]:
    """Return the first and the second channel of each pair."""
    pairs = np.arange(width // 2)
    return (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + width // 2)


def angle_table(facts: Facts, product: ir.Node, table: ir.Value) -> AngleTable:
    """Find a table's axes from the tensor that a Mul applies it to."""
    shape = facts.shape(table)
    missing_axes = len(facts.shape(product.outputs[0])) - len(shape)
    axes = [axis for axis, size in enumerate(shape[:-1]) if size != 1]
    batch_axis = axes.pop(0) if axes and axes[0] + missing_axes == 0 else None
    if len(axes) > 1 or not shape or not isinstance(shape[-1], int):
        raise NoMatch("a factor of the queries or keys is no table of angles")
    return AngleTable(table, batch_axis, axes[0] if axes else None)


def rotation_of(facts: Facts, cos: AngleTable, sin: AngleTable, own: Array, partners: Array) -> Rotation:
    """Work out the rotation from the channels of one head that the cosine and, with their sign, the sine multiply."""
    width = int((partners != own).sum())
    if not width or width % 2:
        raise NoMatch("the queries or keys are not turned in pairs of channels")
    is_interleaved = width > 2 and bool(partners[0] == -own[1])
    widths = {facts.shape(table.value)[-1] for table in (cos, sin)}
    if widths == {width // 2}:
        return Rotation(cos, sin, width, is_interleaved, slice(0, width // 2, 1))
    if widths != {width}:
        raise NoMatch("the tables of angles are not as wide as what they turn")
    first, second = pair_channels(width, is_interleaved)
    for table in (cos, sin):
        labels = slice_labels(facts, table.value, -1)
        if any(labels[one] != labels[other] for one, other in zip(first, second, strict=True)):
            raise NoMatch("the graph does not show that both channels of a pair turn by the same angle")
    return Rotation(cos, sin, width, is_interleaved, slice(0, width, 2) if is_interleaved else slice(0, width // 2, 1))
