"""Rounding a matrix so that its errors cancel on the rows that it reads (GPTQ), at any width."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantkit.core.events import track
from quantkit.core.numerics.blocks import quantize_blocks
from quantkit.core.numerics.gptq import factor, gptq_round
from quantkit.core.numerics.qparams import BlockWeight, QuantizedWeight
from quantkit.core.numerics.rounding import fit_scales
from quantkit.core.numerics.tokens import Rows, RowSource
from quantkit.core.types import Array
from quantkit.graph.nodes import name_of
from quantkit.quantize.plan.plan import Plan
from quantkit.quantize.plan.weight_formats import WeightFormat

# A wider layer is compensated in parts, which bounds the memory and the time of factoring.
_WIDEST_PART = 4096
_MOST_ELEMENTS = 1 << 22


class Gptq:
    """The factored second moments of one input, for all the weights that read it."""

    def __init__(self, rows: Rows) -> None:
        count, size = rows.values.shape
        # Parts start on a multiple of the largest block.
        width = 256 * math.ceil(size / math.ceil(size / _WIDEST_PART) / 256)
        parts = [slice(start, start + width) for start in range(0, size, width)]
        self._parts = [(part, factor(rows.second_moments(part)[None], count)) for part in parts]

    def quantize(self, matrix: Array, form: WeightFormat) -> QuantizedWeight | BlockWeight:
        step = max(1, _MOST_ELEMENTS // matrix.shape[1])
        chunks = [slice(start, start + step) for start in range(0, len(matrix), step)]
        if form.blocks:
            bits, size = form.format.type.bits, form.format.block_size
            pieces = [
                BlockWeight.joined(
                    [quantize_blocks(matrix[rows, part], bits, size, feedback) for part, feedback in self._parts],
                    axis=1,
                )
                for rows in chunks
            ]
            return BlockWeight.joined(pieces, axis=0)
        scales = np.concatenate([fit_scales(matrix[rows], form.limit) for rows in chunks])
        if not form.per_channel:
            scales[:] = scales.max()
        qvalues = np.empty(matrix.shape, np.int8)
        for rows in chunks:
            for part, feedback in self._parts:
                qvalues[rows, part] = gptq_round(matrix[None, rows, part], scales[None, rows], form.limit, feedback)[0][
                    0
                ]
        return QuantizedWeight(qvalues, scales)


def gptq_weights(plan: Plan, rows: Mapping[str, RowSource]) -> dict[ir.Value, QuantizedWeight | BlockWeight]:
    sources: dict[ir.Value, dict[str, None]] = defaultdict(dict)
    for layer in plan.fitted_on_rows() if "rounding" not in plan.scheme.skip else ():
        if name_of(layer.source) in rows and layer.weight.order == plan.formats[layer.weight.value].weight.order:
            sources[layer.weight.value][name_of(layer.source)] = None
    by_input: dict[tuple[str, ...], list[ir.Value]] = defaultdict(list)
    for value, names in sources.items():
        by_input[tuple(names)].append(value)
    solved = {}
    for inputs, values in track(by_input.items(), "Fitting layers", len(by_input)) if by_input else ():
        gptq = Gptq(Rows.joined([rows[name]() for name in inputs]))
        for value in values:
            solved[value] = gptq.quantize(plan.formats[value].weight.matrix(), plan.formats[value])
    return solved
