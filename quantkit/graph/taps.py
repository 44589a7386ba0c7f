"""Reading a model's inner tensors while it runs, those inside If, Loop and Scan bodies included.

A tensor leaves a body as two flat vectors, its values and its shapes, because they can be joined over
iterations of any shape, and be empty in the branch that was not taken.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, Feed
from quantkit.graph.editor import Editor
from quantkit.graph.nodes import all_values, default_feed, name_of, op, subgraphs_of
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class Taps:
    """A session that returns the named tensors: for each, an array for every time that it was computed."""

    def __init__(
        self, model: ir.Model, names: Iterable[str], runtime: Runtime, label: str, settings: Settings | None = None
    ) -> None:
        model = model.clone()
        editor, values = Editor(model), {name_of(value): value for value in all_values(model)}
        owners = {body: node for node in model.graph.all_nodes() for body in subgraphs_of(node)}
        self._defaults = default_feed(model)
        self._fed: list[str] = []
        self._direct: list[str] = []
        self._nested: dict[str, tuple[str, str]] = {}
        for name in dict.fromkeys(names):
            value = values[name]
            if value.graph is not model.graph:
                data, shapes = (_carry_out(editor, part, owners, values) for part in _flattened(editor, value))
                model.graph.outputs.extend((data, shapes))
                self._nested[name] = name_of(data), name_of(shapes)
            elif value.is_graph_input():
                self._fed.append(name)
            else:
                self._direct.append(name)
                if not value.is_graph_output():
                    model.graph.outputs.append(value)
        self._session = open_session(model, runtime, label, settings)
        self._wanted = [*self._direct, *(name for pair in self._nested.values() for name in pair)]

    def outputs(self, feed: Feed, names: Sequence[str]) -> dict[str, Any]:
        """The model's own."""
        return self._session.run(feed, names)

    def run(self, feed: Feed) -> dict[str, list[Array]]:
        results = self._session.run(feed, self._wanted) | self._defaults | feed
        found = {name: [results[name]] for name in (*self._fed, *self._direct) if isinstance(results[name], np.ndarray)}
        return found | {
            name: _unflattened(results[data], results[shapes]) for name, (data, shapes) in self._nested.items()
        }


def _adder(editor: Editor, anchor: ir.Node | ir.Graph) -> Callable[..., ir.Value]:
    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return editor.before(anchor, op_type, inputs, "tap", **attributes)

    return add


def _vector(value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    assert dtype is not None
    value.type = ir.TensorType(dtype)
    return value


def _flattened(editor: Editor, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    assert isinstance(value.graph, ir.Graph)
    add = _adder(editor, value.graph)
    data = add("Reshape", add("Cast", value, to=_FLOAT), editor.constant(np.array([-1]), "tap"))
    shape = add("Shape", value)
    return _vector(data, _FLOAT), _vector(add("Concat", add("Shape", shape), shape, axis=0), _INT64)


def _unflattened(data: Array, shapes: Array) -> list[Array]:
    arrays, start, sizes = [], 0, iter(shapes.tolist())
    for rank in sizes:
        shape = [next(sizes) for _ in range(rank)]
        arrays.append(data[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return arrays


def _carry_out(
    editor: Editor, vector: ir.Value, owners: dict[ir.Graph, ir.Node], values: dict[str, ir.Value]
) -> ir.Value:
    while vector.graph in owners:
        body, dtype = vector.graph, vector.dtype
        assert isinstance(body, ir.Graph) and dtype is not None
        node = owners[body]
        assert node.graph is not None
        empty = editor.constant(np.zeros(0, dtype.numpy()), "tap")
        add = _adder(editor, node.graph)
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = editor.value_names.fresh("tap")
        if op(node) == "If":
            for branch in subgraphs_of(node):
                branch.outputs.append(
                    vector if branch is body else _vector(_adder(editor, branch)("Identity", empty), dtype)
                )
            vector = node.outputs[-1]
        elif op(node) == "Loop":
            vector = add("ConcatFromSequence", _carried_sequence(editor, node, vector, empty), axis=0)
            values |= {name_of(output): output for output in node.outputs}  # their names have moved
        else:
            body.outputs.append(vector)
            for name in {"scan_output_axes", "scan_output_directions"} & set(node.attributes):
                node.attributes.add(ir.AttrInt64s(name, [*node.attributes[name].value, 0]))
            vector = add("Reshape", node.outputs[-1], editor.constant(np.array([-1]), "tap"))
        _vector(vector, dtype)
    return vector


def _carried_sequence(editor: Editor, loop: ir.Node, vector: ir.Value, empty: ir.Value) -> ir.Value:
    """Make the loop's new last output a sequence that gains the vector on each iteration."""
    body = subgraphs_of(loop)[0]
    assert vector.type is not None
    carried = len(body.inputs) - 2
    sequence = ir.Value(name=editor.value_names.fresh("tap"), type=ir.SequenceType(vector.type))
    grown = _adder(editor, body)("SequenceInsert", sequence, vector)
    grown.type = sequence.type
    body.inputs.append(sequence)
    body.outputs.insert(1 + carried, grown)
    loop.resize_inputs(carried + 3)
    loop.replace_input_with(carried + 2, _adder(editor, loop)("SequenceConstruct", empty))
    # Carried values come before scan outputs, so each of those moves up by one.
    spare = loop.outputs[-1].name
    for index in range(len(loop.outputs) - 1, carried, -1):
        old, new = loop.outputs[index - 1], loop.outputs[index]
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    result = loop.outputs[carried]
    result.name, result.type, result.shape = spare, sequence.type, None
    return result
