"""Reads a model's inner tensors while it runs, including those inside If, Loop and Scan bodies.

A tensor leaves a body as two flat vectors, its values and its shapes, because they can be joined over iterations of any
shape, and be empty in the branch that was not taken.
"""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, Feed
from quantkit.graph.editor import Editor, prune
from quantkit.graph.nodes import all_values, default_feed, name_of, op, subgraphs_of
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings

_FLOAT = ir.DataType.FLOAT
_INT64 = ir.DataType.INT64


class Taps:
    """A session that returns the named tensors: for each, an array for every time that it was computed.

    Without `with_outputs`, the nodes that only the model's own outputs need are left out.
    """

    def __init__(
        self,
        model: ir.Model,
        names: Iterable[str],
        runtime: Runtime,
        label: str,
        settings: Settings | None = None,
        with_outputs: bool = False,
    ) -> None:
        model = model.clone()
        self._outputs = [name_of(value) for value in model.graph.outputs]
        editor = Editor(model)
        values = {name_of(value): value for value in all_values(model)}
        owners: dict[ir.Graph, ir.Node] = {}
        for node in model.graph.all_nodes():
            owners |= dict.fromkeys(subgraphs_of(node), node)
        self._defaults = default_feed(model)
        # A tapped tensor is an input, is computed in the main graph, or is nested in a body.
        self._fed: list[str] = []
        self._direct: list[str] = []
        self._nested: dict[str, tuple[str, str]] = {}
        for name in dict.fromkeys(names):
            value = values[name]
            if value.graph is not model.graph:
                inner_data, inner_shapes = _flattened(editor, value)
                data = _carry_out(editor, inner_data, owners, values)
                shapes = _carry_out(editor, inner_shapes, owners, values)
                model.graph.outputs.extend((data, shapes))
                self._nested[name] = name_of(data), name_of(shapes)
            elif value.is_graph_input():
                self._fed.append(name)
            else:
                self._direct.append(name)
                if not value.is_graph_output():
                    model.graph.outputs.append(value)
        self._wanted = list(self._direct)
        for vector_names in self._nested.values():
            self._wanted += vector_names
        if self._wanted and not with_outputs:
            _keep_only(model, set(self._wanted))
        self._session = open_session(model, runtime, label, settings)

    def run_with_outputs(self, feed: Feed) -> tuple[dict[str, Any], dict[str, list[Array]]]:
        """Run the model, and return its own outputs and the tapped tensors. This needs `with_outputs`."""
        results = self._session.run(feed)
        return {name: results[name] for name in self._outputs}, self._tapped(results, feed)

    def run(self, feed: Feed) -> dict[str, list[Array]]:
        """Run the model, and return each tapped tensor's arrays. Sequences and maps are left out."""
        return self._tapped(self._session.run(feed, self._wanted), feed)

    def _tapped(self, outputs: dict[str, Any], feed: Feed) -> dict[str, list[Array]]:
        results = outputs | self._defaults | feed
        tapped = {}
        for name in (*self._fed, *self._direct):
            if isinstance(results[name], np.ndarray):
                tapped[name] = [results[name]]
        for name, (data, shapes) in self._nested.items():
            tapped[name] = _unflattened(results[data], results[shapes])
        return tapped


def _keep_only(model: ir.Model, outputs: Collection[str]) -> None:
    """Drop a model's other outputs and what computes them, since the runtime runs every node whatever is asked for."""
    for value in list(model.graph.outputs):
        if value.name not in outputs:
            model.graph.outputs.remove(value)
    prune(model)
    if_nodes = [node for node in model.graph if op(node) == "If"]
    for node in if_nodes:
        _drop_unread_outputs(node)
    if if_nodes:
        prune(model)


def _drop_unread_outputs(node: ir.Node) -> None:
    """Replace an If by one without the outputs that nothing reads. A merged decoder lies wholly within an If."""
    slots = [slot for slot, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()]
    for branch in subgraphs_of(node):
        kept = [branch.outputs[slot] for slot in slots]
        branch.outputs.clear()
        branch.outputs.extend(kept)
    successor = ir.Node("", "If", node.inputs, node.attributes.values(), num_outputs=len(slots), name=node.name)
    read_outputs = [node.outputs[slot] for slot in slots]
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [successor], read_outputs, successor.outputs)


def _adder(editor: Editor, anchor: ir.Node | ir.Graph) -> Callable[..., ir.Value]:
    """Return a function that adds a node before the anchor node, or at the end of the anchor graph."""

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return editor.before(anchor, op_type, inputs, "tap", **attributes)

    return add


def _typed(value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    """Annotate a value with its element type, which a body's outputs must have, and return it."""
    assert dtype is not None
    value.type = ir.TensorType(dtype)
    return value


def _flattened(editor: Editor, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Add nodes that encode a tensor as two vectors: its values as floats, and its rank followed by its shape."""
    assert isinstance(value.graph, ir.Graph)
    add = _adder(editor, value.graph)
    data = add("Reshape", add("Cast", value, to=_FLOAT), editor.constant(np.array([-1]), "tap"))
    shape = add("Shape", value)
    return _typed(data, _FLOAT), _typed(add("Concat", add("Shape", shape), shape, axis=0), _INT64)


def _unflattened(data: Array, shapes: Array) -> list[Array]:
    """Decode the vectors of `_flattened`, joined over any number of iterations, into one array per iteration."""
    arrays = []
    start = 0
    numbers = iter(shapes.tolist())
    for rank in numbers:
        shape = [next(numbers) for _ in range(rank)]
        end = start + math.prod(shape)
        arrays.append(data[start:end].reshape(shape))
        start = end
    return arrays


def _carry_out(
    editor: Editor, vector: ir.Value, owners: dict[ir.Graph, ir.Node], values: dict[str, ir.Value]
) -> ir.Value:
    """Pass a vector out through every enclosing If, Loop and Scan, and return it as a value of the main graph.

    `owners` maps each body to its node. `values` maps names to values, and is kept up to date.
    """
    while vector.graph in owners:
        body = vector.graph
        dtype = vector.dtype
        assert isinstance(body, ir.Graph) and dtype is not None
        node = owners[body]
        assert node.graph is not None
        empty = editor.constant(np.zeros(0, dtype.numpy()), "tap")
        add = _adder(editor, node.graph)
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = editor.value_names.fresh("tap")
        if op(node) == "If":
            for branch in subgraphs_of(node):
                if branch is body:
                    branch.outputs.append(vector)
                else:
                    placeholder = _adder(editor, branch)("Identity", empty)
                    branch.outputs.append(_typed(placeholder, dtype))
            vector = node.outputs[-1]
        elif op(node) == "Loop":
            vector = add("ConcatFromSequence", _carried_sequence(editor, node, vector, empty), axis=0)
            # The names of the loop's scan outputs have moved to other values.
            values |= {name_of(output): output for output in node.outputs}
        else:
            # A Scan stacks the vectors of its iterations as a new scan output.
            body.outputs.append(vector)
            for name in {"scan_output_axes", "scan_output_directions"} & set(node.attributes):
                node.attributes.add(ir.AttrInt64s(name, [*node.attributes[name].value, 0]))
            vector = add("Reshape", node.outputs[-1], editor.constant(np.array([-1]), "tap"))
        _typed(vector, dtype)
    return vector


def _carried_sequence(editor: Editor, loop: ir.Node, vector: ir.Value, empty: ir.Value) -> ir.Value:
    """Give the loop a carried sequence that gains the vector on each iteration, and return its final value.

    The caller has already appended a spare output to the loop.
    """
    body = subgraphs_of(loop)[0]
    assert vector.type is not None
    # The body's first two inputs are the iteration number and the condition.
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
        old = loop.outputs[index - 1]
        new = loop.outputs[index]
        new.name = old.name
        new.type = old.type
        new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    result = loop.outputs[carried]
    result.name = spare
    result.type = sequence.type
    result.shape = None
    return result
