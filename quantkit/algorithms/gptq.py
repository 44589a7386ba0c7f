"""GPTQ (Frantar et al., 2023) rounds a matrix so that its errors cancel on the rows that it reads."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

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
# Parts start on a multiple of the largest block, so that no block lies in two of them.
_LARGEST_BLOCK = 256


class Gptq:
    """This holds the factored Hessian of one input, and rounds any weights that read that input.

    The Hessian of a wide input is taken to be block-diagonal: each part is a slice of columns with its own factor.
    """

    def __init__(self, parts: Sequence[tuple[slice, HessianFactor]]) -> None:
        self._parts = parts

    @classmethod
    def of_rows(cls, rows: Rows) -> "Gptq":
        """Factor the Hessian of these input rows, in parts of about equal width."""
        row_count, columns = rows.values.shape
        part_count = math.ceil(columns / _WIDEST_PART)
        width = _LARGEST_BLOCK * math.ceil(columns / part_count / _LARGEST_BLOCK)
        parts = []
        for start in range(0, columns, width):
            part = slice(start, start + width)
            parts.append((part, factor(rows.second_moments(part)[None], row_count)))
        return cls(parts)

    def quantize(
        self, matrix: Array, form: WeightFormat, trials: Sequence[float] = (1.0,), least_scales: Array | None = None
    ) -> QuantizedWeight | BlockWeight:
        """Round a matrix to this format.

        `trials` are multiples of a row's unclipped scale, of which each row keeps the one with the least error.
        """
        _, first_factor = self._parts[0]
        groups = len(first_factor.matrix)
        # The groups of a convolution are rounded side by side, so their rows cannot be split into chunks.
        chunk_rows = len(matrix) if groups > 1 else max(1, _MOST_ELEMENTS // matrix.shape[1])
        chunks = [slice(start, start + chunk_rows) for start in range(0, len(matrix), chunk_rows)]
        if form.blocks:
            return BlockWeight.joined([self._in_blocks(matrix[rows], form) for rows in chunks], axis=0)

        unclipped = np.concatenate([fit_scales(matrix[rows], form.limit) for rows in chunks])
        multiples = np.array(trials if form.per_channel else (1.0,), np.float32)
        scales = multiples[:, None] * unclipped
        if least_scales is not None:
            scales = np.maximum(scales, least_scales)
        if not form.per_channel:
            scales[:] = scales.max()
        result = QuantizedWeight(np.empty(matrix.shape, qvalue_type(form.limit)), np.empty_like(unclipped))
        for rows in chunks:
            result.qvalues[rows], result.scales[rows] = self._round_rows(matrix[rows], scales[:, rows], form, groups)
        return result

    def _in_blocks(self, matrix: Array, form: WeightFormat) -> BlockWeight:
        pieces = [quantize_blocks(matrix[:, part], form.format, hessian) for part, hessian in self._parts]
        return BlockWeight.joined(pieces, axis=1)

    def _round_rows(self, matrix: Array, scales: Array, form: WeightFormat, groups: int) -> tuple[Array, Array]:
        """Round each row with each of its `scales` [trials, rows], and return the best integers and their scales."""
        trials = len(scales)
        columns = matrix.shape[1]
        grouped = matrix.reshape(groups, -1, columns)
        # All the trials are rounded at once, as further rows of each group.
        tiled_scales = np.hstack([trial.reshape(groups, -1) for trial in scales])
        tiled_rows = np.tile(grouped, (1, trials, 1)) if trials > 1 else grouped
        pieces = []
        part_errors = []
        for part, hessian in self._parts:
            rounded, errors = gptq_round(tiled_rows[..., part], tiled_scales, form.limit, hessian)
            pieces.append(rounded.astype(qvalue_type(form.limit)))
            part_errors.append(errors)
        qvalues = np.concatenate(pieces, axis=-1)
        if trials == 1:
            return qvalues.reshape(-1, columns), scales[0]
        rows_per_group = grouped.shape[1]
        best_trials = np.sum(part_errors, axis=0).reshape(groups, trials, rows_per_group).argmin(1)
        best_rows = best_trials * rows_per_group + np.arange(rows_per_group)
        group_index = np.arange(groups)[:, None]
        return qvalues[group_index, best_rows].reshape(-1, columns), tiled_scales[group_index, best_rows].reshape(-1)


def gptq_weights(
    plan: Plan, rows: Mapping[str, RowSource], but: Collection[ir.Value]
) -> dict[ir.Value, QuantizedWeight | BlockWeight]:
    """Round every weight whose input rows were observed, except those in `but`. Each Hessian is factored once."""
    weights_by_inputs = _weights_by_inputs(plan, rows, but)
    solved: dict[ir.Value, QuantizedWeight | BlockWeight] = {}
    if not weights_by_inputs:
        return solved
    for inputs, weights in track(weights_by_inputs.items(), "Fitting layers", len(weights_by_inputs)):
        gptq = Gptq.of_rows(Rows.joined([rows[name]() for name in inputs]))
        # Rounding goes a column at a time, so matrices that are stacked take hardly longer than one.
        for forms in _stackable([plan.formats[weight] for weight in weights]):
            matrices = [form.weight.matrix() for form in forms]
            stacked = gptq.quantize(matrices[0] if len(forms) == 1 else np.vstack(matrices), forms[0])
            start = 0
            for form, matrix in zip(forms, matrices, strict=True):
                solved[form.weight.value] = stacked.rows(slice(start, start + len(matrix)))
                start += len(matrix)
    return solved


def _weights_by_inputs(
    plan: Plan, rows: Mapping[str, RowSource], excluded: Collection[ir.Value]
) -> dict[tuple[str, ...], list[ir.Value]]:
    """Group the weights by the names of the observed tensors that they multiply. A shared weight may have several."""
    inputs_by_weight: dict[ir.Value, list[str]] = defaultdict(list)
    for layer in plan.fitted_on_rows():
        weight = layer.weight.value
        source = name_of(layer.source)
        if weight in excluded or source not in rows:
            continue
        # A layer that reads a shared weight transposed says nothing about the columns that are rounded.
        if layer.weight.order == plan.formats[weight].weight.order and source not in inputs_by_weight[weight]:
            inputs_by_weight[weight].append(source)
    weights_by_inputs: dict[tuple[str, ...], list[ir.Value]] = defaultdict(list)
    for weight, inputs in inputs_by_weight.items():
        weights_by_inputs[tuple(inputs)].append(weight)
    return weights_by_inputs


def _stackable(forms: Sequence[WeightFormat]) -> list[list[WeightFormat]]:
    """Split weights into the sets that can be rounded as one matrix. One with a single scale has to stay alone."""
    sets: dict[object, list[WeightFormat]] = defaultdict(list)
    for form in forms:
        sets[form.format, form.limit, form.per_channel or form.blocks or form.weight].append(form)
    return list(sets.values())
