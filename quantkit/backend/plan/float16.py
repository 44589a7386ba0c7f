"""This module decides which nodes of a float16 model stay in float32, and why.

The graph's structure gives the first reasons. The tensors' peaks on samples can add to them, and never remove one.
"""

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment
from quantkit.backend.plan.precision import Reason
from quantkit.core.modes import Mode
from quantkit.graph import float16_hazards as hazards
from quantkit.graph.dataflow import Dataflow
from quantkit.graph.element_types import ElementTypes
from quantkit.graph.float16_hazards import FLOAT16_LARGEST, FLOAT16_SMALLEST, finite_peak
from quantkit.graph.fragile import exact_tables, fragile_nodes
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import (
    IN_FLOAT32,
    array_of,
    attribute,
    is_constant,
    name_of,
    op,
    operator_of,
    optional_input,
    subgraphs_of,
    tensor_array,
)
from quantkit.graph.raw_features import layers_with_hidden_offsets

# This maps a tensor's name to the largest finite magnitude that it had on the samples.
Peaks = Mapping[str, float]

# Other inputs may drive a tensor further than the samples did, and a partial sum may exceed the whole.
_HEADROOM = 4
LARGEST_SAFE = FLOAT16_LARGEST / _HEADROOM
# The attention operators have these names for the input that is added to their scores.
_MASK_INPUTS = ("attn_mask", "attention_bias", "relative_position_bias")


def is_attention_mask(node: ir.Node, slot: int, types: ElementTypes) -> bool:
    """Return whether an attention operator adds this input to its scores. Such a mask may be clipped to fit."""
    return types.input_name(node, slot) in _MASK_INPUTS


def float_types(
    model: ir.Model, types: ElementTypes, assignment: Assignment, peaks: Peaks
) -> dict[ir.Node, Reason | None]:
    """Map each node that computes on floats to the reason that it stays in float32, or to None for float16."""
    return _Analysis(model, types, assignment, peaks).reasons()


class _Analysis:
    """The analysis collects the reasons. A node keeps the first one that it is given."""

    def __init__(self, model: ir.Model, types: ElementTypes, assignment: Assignment, peaks: Peaks) -> None:
        self._model = model
        self._types = types
        self._assignment = assignment
        self._peaks = peaks
        self._flow = Dataflow(model)
        self._heavy = hazards.heavy_nodes(self._flow)
        self._reasons: dict[ir.Node, Reason | None] = {}
        for node in self._flow.nodes:
            if types.float32_tensors(node):
                self._reasons[node] = None

    def reasons(self) -> dict[ir.Node, Reason | None]:
        self._keep_what_must_stay()
        self._keep_for_structure()
        self._keep_for_constants()
        self._keep_for_peaks()
        self._keep_the_ends()
        self._follow_readers()
        self._save_casts()
        return self._reasons

    def _keep(self, nodes: Iterable[ir.Node], reason: Reason) -> None:
        """Keep nodes in float32 as a precaution. None is needed where the given model had float16 already."""
        self._force((node for node in nodes if not _was_float16(node)), reason)

    def _force(self, nodes: Iterable[ir.Node], reason: Reason) -> None:
        """Keep nodes in float32 even where the given model had float16, unless they have a reason already."""
        for node in nodes:
            if self._is_float16(node):
                self._reasons[node] = reason

    def _is_float16(self, node: ir.Node | None) -> bool:
        return node in self._reasons and self._reasons[node] is None

    def _keep_what_must_stay(self) -> None:
        """Keep the nodes that the user names, those that the model's author kept, and those with no other form."""
        is_plain_float16 = self._assignment.default.mode is Mode.FLOAT16
        for node in self._reasons:
            refusal = self._assignment.refusal(node)
            # Between quantized layers, the other flags only say that a node is not to be on integers.
            is_excluded = refusal is Reason.EXCLUDED and not _was_float16(node)
            if refusal and (is_plain_float16 or is_excluded or refusal is Reason.NO_FLOAT16_FORM):
                self._force([node], refusal)
            elif not self._types.has_float16_form(node):
                self._force([node], Reason.CONTROL_FLOW if subgraphs_of(node) else Reason.NO_FLOAT16_FORM)
            elif node.meta.get(IN_FLOAT32):
                self._force([node], Reason.GIVEN_IN_FLOAT32)
            elif operator_of(node).is_random:
                self._keep([node], Reason.DRAWS_NUMBERS)

    def _keep_for_constants(self) -> None:
        """Keep the readers of constants that do not fit, and follow the large ones, such as masks, to their ends."""
        large: set[ir.Value] = set()
        for value in self._model.graph.initializers.values():
            if not is_constant(value) or value.dtype != ir.DataType.FLOAT:
                continue
            peak = finite_peak(array_of(value))
            if peak > LARGEST_SAFE:
                large.add(value)
            elif 0 < peak < FLOAT16_SMALLEST:
                readers = (node for node, slot in self._narrowed_uses(value) if not _is_bias(node, slot))
                self._keep(readers, Reason.TINY_CONSTANT)
        self._follow_large_constants(large)

    def _follow_large_constants(self, large: set[ir.Value]) -> None:
        """Keep each node that meets a large value, and add to `large` the tensors through which it comes out."""
        for node in self._flow.nodes:
            slots = [slot for slot, value in enumerate(node.inputs) if value in large and self._must_fit(node, slot)]
            fill = attribute(node, "value") if op(node) == "ConstantOfShape" else None
            fills_large = fill is not None and finite_peak(tensor_array(fill)) > LARGEST_SAFE
            if slots or fills_large:
                self._keep([node], Reason.LARGE_CONSTANT)
            if fills_large or any(hazards.passes_large_values(node, slot) for slot in slots):
                large.update(self._types.float32_outputs(node).values())
            if op(node) == "If":
                for body in subgraphs_of(node):
                    pairs = zip(node.outputs, body.outputs, strict=True)
                    large.update(outer for outer, inner in pairs if inner in large)

    def _must_fit(self, node: ir.Node, slot: int) -> bool:
        """Return whether a node in float16 needs this input as it is. A mask and a bound may saturate."""
        is_bound = op(node) == "Clip" and slot > 0
        if is_bound or operator_of(node).reads_shape_only or is_attention_mask(node, slot, self._types):
            return False
        return self._types.takes_float16(node, slot)

    def _narrowed_uses(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """Return the nodes and slots that would read this tensor in float16."""
        return [(node, slot) for node, slot in value.uses() if self._types.takes_float16(node, slot)]

    def _keep_for_structure(self) -> None:
        """Keep the arithmetic that the graph alone shows to need more digits or more range than float16 has."""
        model = self._model
        exact = hazards.exact_arithmetic(self._flow, self._heavy) | exact_tables(model)
        self._keep(exact, Reason.NEEDS_DIGITS)
        self._heavy -= exact
        steep = hazards.steep_arithmetic(self._flow, self._heavy)
        self._keep(steep | fragile_nodes(model), Reason.STEEP)
        self._keep(hazards.sums(self._flow), Reason.UNBOUNDED_SUM)
        self._keep(hazards.residual_sums(self._flow, steep), Reason.RESIDUAL_STREAM)
        self._keep(layers_with_hidden_offsets(model, find_layers(model)), Reason.RAW_FEATURES)

    def _keep_for_peaks(self) -> None:
        """Keep the writer and the readers of each tensor that came near either end of float16's range."""
        for node in self._flow.nodes:
            for value in self._types.float32_tensors(node):
                peak = self._peak(value)
                is_used = any(reader is node and self._must_fit(node, slot) for reader, slot in value.uses())
                if not is_used and value.producer() is not node:
                    continue
                if peak > FLOAT16_LARGEST:
                    self._force([node], Reason.LARGE_VALUES)
                elif peak > LARGEST_SAFE:
                    self._keep([node], Reason.LARGE_VALUES)
                elif 0 < peak < FLOAT16_SMALLEST:
                    self._keep([node], Reason.TINY_VALUES)
            if self._score_estimate(node) > FLOAT16_LARGEST:
                self._keep([node], Reason.LARGE_VALUES)

    def _peak(self, value: ir.Value | None) -> float:
        """Return a tensor's peak, or zero if it is unknown.

        A tensor that emission added was never measured, and takes the largest peak of the pieces that it is cut into.
        """
        if value is None or is_constant(value):
            return 0.0
        if name_of(value) in self._peaks:
            return self._peaks[name_of(value)]
        pieces = [piece for node in value.consumers() if operator_of(node).moves_values for piece in node.outputs]
        return max(map(self._peak, pieces), default=0.0)

    def _score_estimate(self, node: ir.Node) -> float:
        """Return the largest term that the scores inside an attention operator may have. No sample shows them."""
        if self._types.input_name(node, 0) not in ("Q", "query"):
            return 0.0
        queries = node.inputs[0]
        return self._peak(queries) * self._peak(optional_input(node, 1) or queries)

    def _keep_the_ends(self) -> None:
        """Keep what comes before the first layer and after the last. That only moves the Casts at the model's ends."""
        if not self._heavy:
            return
        behind = self._flow.downstream(self._heavy)
        before = self._flow.upstream(self._heavy)
        fixed = hazards.constant_nodes(self._flow)
        computed = [node for node in self._flow.nodes if node not in fixed]
        preparing = [node for node in computed if node not in behind and not hazards.selects(node)]
        self._keep(self._flow.upstream(preparing) - fixed, Reason.PREPARES_INPUTS)
        self._keep((node for node in computed if node not in before), Reason.DECODES_OUTPUTS)

    def _follow_readers(self) -> None:
        """Give quantizers, and the nodes that only unpack weights, the type of the nodes that they serve."""
        fixed = hazards.constant_nodes(self._flow)
        for node in reversed(self._flow.nodes):
            readers = [reader for reader in self._flow.readers[node] if reader in self._reasons]
            if not readers or node not in self._reasons or not self._types.has_float16_form(node):
                continue
            if _is_quantizer(node):
                self._reasons[node] = self._reasons[readers[0]]
            elif node in fixed and not any(map(self._is_float16, readers)):
                self._force([node], Reason.SAVES_CASTS)

    def _save_casts(self) -> None:
        """Keep the light nodes whose float16 would cost more Casts than their float32 does."""
        if not self._heavy:
            return

        def may_take_either_type(node: ir.Node) -> bool:
            return self._is_float16(node) and not (node in self._heavy or _is_quantizer(node) or _was_float16(node))

        # An island of float16 that holds no layer gains nothing.
        joined = {node for node in self._flow.nodes if self._is_float16(node) and not may_take_either_type(node)}
        size = 0
        while len(joined) > size:
            size = len(joined)
            joined = self._flow.upstream(self._flow.downstream(joined, self._is_float16), self._is_float16)
        self._keep([node for node in self._reasons if node not in joined], Reason.SAVES_CASTS)
        for node in (*self._flow.nodes, *reversed(self._flow.nodes)):
            if may_take_either_type(node):
                casts_in_float16 = self._casts_around(node)
                self._reasons[node] = Reason.SAVES_CASTS
                if self._casts_around(node) >= casts_in_float16:
                    self._reasons[node] = None

    def _casts_around(self, node: ir.Node) -> int:
        """Count the node's tensors that are needed in both types."""
        count = 0
        for value in set(self._types.float32_tensors(node)):
            if is_constant(value):
                continue
            readers = [reader for reader in value.consumers() if reader in self._reasons and op(reader) != "Cast"]
            sides = {self._is_float16(side) for side in (value.producer(), *readers)}
            if value.is_graph_output():
                sides.add(False)
            count += len(sides) > 1
        return count


def _is_quantizer(node: ir.Node) -> bool:
    return op(node) in ("QuantizeLinear", "DequantizeLinear")


def _was_float16(node: ir.Node) -> bool:
    """Return whether the given model computed this node in float16. A node of a float32 model has no such mark."""
    return node.meta.get(IN_FLOAT32) is False


def _is_bias(node: ir.Node, slot: int) -> bool:
    """Return whether this input is a layer's or a norm's bias, of which a tiny one is as good as none."""
    return slot == 2 and (op(node) in ("Conv", "ConvTranspose", "Gemm") or op(node).endswith("Normalization"))
