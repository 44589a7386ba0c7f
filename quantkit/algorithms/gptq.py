"""GPTQ (Frantar et al., 2023): rounding a matrix so that its errors cancel on the rows that it reads."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.core.events import track
from quantkit.core.types import Array
from quantkit.graph.nodes import name_of
from quantkit.numerics.blocks import quantize_blocks
from quantkit.numerics.gptq import HessianFactor, factor, gptq_round
from quantkit.numerics.qparams import BlockWeight, QuantizedWeight
from quantkit.numerics.rounding import fit_scales, qvalue_type
from quantkit.numerics.tokens import Rows, RowSource

# A wider layer is rounded in parts, which bounds the memory and the time of factoring.
_WIDEST_PART = 4096
# Rows are rounded in chunks of this many weights, which bounds the temporaries.
_MOST_ELEMENTS = 1 << 22


class Gptq:
    """The factored second moments of one input, for all the weights that read it. They may come in parts of columns."""

    def __init__(self, parts: Sequence[tuple[slice, HessianFactor]]) -> None:
        self._parts = parts

    @classmethod
    def of_rows(cls, rows: Rows) -> "Gptq":
        count, size = rows.values.shape
        # Parts start on a multiple of the largest block.
        width = 256 * math.ceil(size / math.ceil(size / _WIDEST_PART) / 256)
        parts = [slice(start, start + width) for start in range(0, size, width)]
        return cls([(part, factor(rows.second_moments(part)[None], count)) for part in parts])

    def quantize(
        self, matrix: Array, form: WeightFormat, trials: Sequence[float] = (1.0,), least_scales: Array | None = None
    ) -> QuantizedWeight | BlockWeight:
        """`trials` are multiples of a row's unclipped scale, of which each row keeps the one with the least error."""
        groups = len(self._parts[0][1].matrix)
        step = len(matrix) if groups > 1 else max(1, _MOST_ELEMENTS // matrix.shape[1])
        chunks = [slice(start, start + step) for start in range(0, len(matrix), step)]
        if form.blocks:
            return BlockWeight.joined([self._in_blocks(matrix[rows], form) for rows in chunks], axis=0)
        unclipped = np.concatenate([fit_scales(matrix[rows], form.limit) for rows in chunks])
        scales = np.array(trials if form.per_channel else (1.0,), np.float32)[:, None] * unclipped
        scales = scales if least_scales is None else np.maximum(scales, least_scales)
        if not form.per_channel:
            scales[:] = scales.max()
        result = QuantizedWeight(np.empty(matrix.shape, qvalue_type(form.limit)), np.empty_like(unclipped))
        for rows in chunks:
            result.qvalues[rows], result.scales[rows] = self._best_rounding(matrix[rows], scales[:, rows], form, groups)
        return result

    def _in_blocks(self, matrix: Array, form: WeightFormat) -> BlockWeight:
        bits, size = form.format.type.bits, form.format.block_size
        pieces = [quantize_blocks(matrix[:, part], bits, size, feedback) for part, feedback in self._parts]
        return BlockWeight.joined(pieces, axis=1)

    def _best_rounding(self, matrix: Array, scales: Array, form: WeightFormat, groups: int) -> tuple[Array, Array]:
        """All the trials are rounded at once, as further rows of each group."""
        trials, size = len(scales), matrix.shape[1]
        grouped = matrix.reshape(groups, -1, size)
        tried = np.hstack([each.reshape(groups, -1) for each in scales])
        tiled = np.tile(grouped, (1, trials, 1)) if trials > 1 else grouped
        pieces = [gptq_round(tiled[..., part], tried, form.limit, feedback) for part, feedback in self._parts]
        qvalues = np.concatenate([piece.astype(qvalue_type(form.limit)) for piece, _ in pieces], axis=-1)
        if trials == 1:
            return qvalues.reshape(-1, size), scales[0]
        rows = grouped.shape[1]
        costs = np.sum([cost for _, cost in pieces], axis=0).reshape(groups, trials, rows)
        best = np.arange(groups)[:, None], costs.argmin(1) * rows + np.arange(rows)
        return qvalues[best].reshape(-1, size), tried[best].reshape(-1)


def gptq_weights(
    plan: Plan, rows: Mapping[str, RowSource], but: Collection[ir.Value]
) -> dict[ir.Value, QuantizedWeight | BlockWeight]:
    sources: dict[ir.Value, dict[str, None]] = defaultdict(dict)
    for layer in plan.fitted_on_rows():
        if (
            layer.weight.value not in but
            and name_of(layer.source) in rows
            and layer.weight.order == plan.formats[layer.weight.value].weight.order
        ):
            sources[layer.weight.value][name_of(layer.source)] = None
    by_input: dict[tuple[str, ...], list[ir.Value]] = defaultdict(list)
    for value, names in sources.items():
        by_input[tuple(names)].append(value)
    solved: dict[ir.Value, QuantizedWeight | BlockWeight] = {}
    for inputs, values in track(by_input.items(), "Fitting layers", len(by_input)) if by_input else ():
        gptq = Gptq.of_rows(Rows.joined([rows[name]() for name in inputs]))
        alike: dict[object, list[WeightFormat]] = defaultdict(list)
        for form in (plan.formats[value] for value in values):
            alike[form.format, form.limit, form.per_channel or form.blocks or form.weight].append(form)
        # Rounding goes a column at a time, so matrices that are rounded together take hardly longer than one.
        for forms in alike.values():
            matrices = [form.weight.matrix() for form in forms]
            whole = gptq.quantize(matrices[0] if len(forms) == 1 else np.vstack(matrices), forms[0])
            bounds = pairwise(np.cumsum([0, *map(len, matrices)]))
            solved |= {form.weight.value: whole.rows(slice(*each)) for form, each in zip(forms, bounds, strict=True)}
    return solved
