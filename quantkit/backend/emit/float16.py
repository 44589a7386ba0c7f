"""This module narrows a model that computes in float32 to float16, with its weights and its scales."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.float16_masks import LOWEST_MASK, MaskFitter
from quantkit.backend.plan.assignment import Assignment
from quantkit.backend.plan.float16 import Peaks, float_types, is_attention_mask
from quantkit.backend.plan.precision import Reason
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, absorb, bypass, prune, retype_attributes
from quantkit.graph.element_types import ElementTypes
from quantkit.graph.float16_hazards import FLOAT16_LARGEST
from quantkit.graph.nodes import array_of, attribute, input_of, is_constant, name_of, op
from quantkit.graph.shapes import infer_shapes

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT


def narrow_to_float16(model: ir.Model, assignment: Assignment, peaks: Peaks) -> Mapping[str, Reason | None]:
    """Put a model into float16, in place. Its inputs and outputs keep their types.

    Return, for each node that computes on floats, the reason that it stays in float32, or None if it does not.
    """
    infer_shapes(model)
    types = ElementTypes(model)
    reasons = float_types(model, types, assignment, peaks)
    by_name = {name_of(node): reason for node, reason in reasons.items()}
    editor = Editor(model)
    converter = _Converter(editor)
    masks = MaskFitter(editor)
    for node, reason in reasons.items():
        if reason is None:
            _narrow_outputs(node, types)
    for node, reason in reasons.items():
        # A Cast reads either type.
        if op(node) != "Cast":
            _convert_inputs(node, reason is None, types, converter, masks)
    for graph in list(model.graphs()):
        _widen_outputs(graph, types, converter)
    for node in reasons:
        if op(node) == "Cast" and input_of(node).dtype == attribute(node, "to"):
            _drop_cast(node)
    prune(model)
    return by_name


class _Converter:
    """The converter gives tensors another float type. It converts a constant once, and others once in each graph."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._copies: dict[tuple[ir.Value, ir.DataType, object], ir.Value] = {}

    def converted(self, value: ir.Value, dtype: ir.DataType, anchor: ir.Node | ir.Graph) -> ir.Value:
        """Return the value in this type. A new Cast goes before the anchor, or at the end of it if that is a graph."""
        if (value.dtype or _FLOAT) == dtype:
            return value
        graph = anchor if isinstance(anchor, ir.Graph) else anchor.graph
        key = (value, dtype, None if is_constant(value) else graph)
        if key in self._copies:
            return self._copies[key]
        if is_constant(value):
            copy = self._editor.constant(_as_float16(array_of(value)), f"{value.name}_float16")
        else:
            copy = self._editor.before(anchor, "Cast", [value], f"{value.name}_cast", to=dtype)
            copy.type = ir.TensorType(dtype)
            copy.shape = value.shape
        self._copies[key] = copy
        return copy


def _narrow_outputs(node: ir.Node, types: ElementTypes) -> None:
    """Make a node put out float16."""
    retype_attributes(node, _FLOAT, _HALF)
    if op(node) == "ConstantOfShape" and "value" not in node.attributes:
        node.attributes.add(ir.AttrTensor("value", ir.Tensor(np.zeros(1, np.float16))))
    if op(node) == "EyeLike":
        node.attributes.add(ir.AttrInt64("dtype", _HALF))
    if attribute(node, "mask_filter_value", 0.0) < LOWEST_MASK:
        node.attributes.add(ir.AttrFloat32("mask_filter_value", LOWEST_MASK))
    for slot, value in types.float32_outputs(node).items():
        if types.gives_float16(node, slot):
            value.type = ir.TensorType(_HALF)


def _convert_inputs(
    node: ir.Node, in_float16: bool, types: ElementTypes, converter: _Converter, masks: MaskFitter
) -> None:
    """Give each float input of a node the type in which the node reads it."""
    for slot, value in types.float32_inputs(node).items():
        dtype = _HALF if in_float16 and types.takes_float16(node, slot) else _FLOAT
        needs_fitting = dtype == _HALF and value.dtype != _HALF and is_attention_mask(node, slot, types)
        source = masks.fitted(node, slot) if needs_fitting else value
        node.replace_input_with(slot, converter.converted(source, dtype, node))


def _widen_outputs(graph: ir.Graph, types: ElementTypes, converter: _Converter) -> None:
    """Cast each output of a graph that was float32 back to that, under its own name."""
    narrowed = [value for value in graph.outputs if types.of(value) == _FLOAT and value.dtype == _HALF]
    for value in dict.fromkeys(narrowed):
        result = converter.converted(value, _FLOAT, graph)
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = result
        value.name, result.name = result.name, value.name


def _as_float16(array: Array) -> Array:
    """Convert to float16. A finite value that is too large saturates, and does not become infinite."""
    with np.errstate(over="ignore"):
        narrow = np.array(array, np.float16)
    overflowed = np.isinf(narrow) & np.isfinite(array)
    narrow[overflowed] = np.copysign(FLOAT16_LARGEST, array[overflowed])
    return narrow


def _drop_cast(cast: ir.Node) -> None:
    """Remove a Cast that changes nothing, as many do once a float16 model is narrowed again.

    Before a graph output, its producer must be able to take over the name.
    """
    source = input_of(cast)
    result = cast.outputs[0]
    if not result.is_graph_output():
        bypass(cast)
        return
    producer = source.producer()
    can_be_renamed = source.graph is result.graph and not source.is_graph_output()
    if producer is not None and can_be_renamed and len(producer.outputs) == 1:
        absorb(producer, cast)
