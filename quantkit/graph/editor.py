"""Edits a graph while keeping its names unique. Every constant lives in the main graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.nodes import (
    all_values,
    attribute,
    inherit_names,
    inherit_type,
    input_of,
    name_of,
    reduces_by_attribute,
)
from quantkit.graph.trained import TRAINED


class Names:
    """A namespace that hands out each name only once."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self._tries: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        """Reserve and return the wished name, with a numeric suffix if it is taken."""
        name = wish
        while name in self._taken:
            self._tries[wish] += 1
            name = f"{wish}_{self._tries[wish]}"
        self._taken.add(name)
        return name


class Editor:
    """An editor adds nodes and constants to one model, under names that the model does not use yet."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.value_names = Names({name_of(value) for value in all_values(model)})
        self.node_names = Names({name_of(node) for node in model.graph.all_nodes()})

    def constant(self, content: Array | np.generic | ir.TensorProtocol, name: str) -> ir.Value:
        """Add an initializer to the main graph, and return it."""
        tensor = ir.Tensor(np.asarray(content)) if isinstance(content, np.ndarray | np.generic) else content
        value = ir.Value(name=self.value_names.fresh(name))
        set_constant(value, tensor)
        self.model.graph.register_initializer(value)
        return value

    def set_input(self, node: ir.Node, index: int, content: Array, name: str) -> None:
        """Give a node a new constant input, and leave the old one to any other node that reads it."""
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        if old is not None and old.is_initializer() and len(old.uses()) == 1:
            set_constant(old, ir.Tensor(content))
        else:
            node.replace_input_with(index, self.constant(content, name))

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        """Create a node that is in no graph yet. It and its outputs are named after `name`."""
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        values = [ir.Value(name=self.value_names.fresh(name)) for _ in range(outputs)]
        return ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=self.node_names.fresh(name))

    def before(
        self, anchor: ir.Node | ir.Graph, op_type: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any
    ) -> ir.Value:
        """Add a node before another, or at the end of a graph, and return its output."""
        return insert(anchor, self.node(op_type, inputs, name, attributes))

    def reduced(self, anchor: ir.Node, op_type: str, value: ir.Value, axis: int, name: str) -> ir.Value:
        """Add a reduction such as ReduceMax over one axis."""
        if reduces_by_attribute(self.model):
            return self.before(anchor, op_type, [value], name, axes=[axis])
        return self.before(anchor, op_type, [value, self.constant(np.array([axis]), f"{name}_axes")], name)

    def after(
        self, value: ir.Value, op_type: str, inputs: Sequence[ir.Value | None], role: str, **attributes: Any
    ) -> ir.Node:
        """Insert a node behind a value's producer, and return the node.

        The new node reads `value`, which is renamed. Its output takes over the name and the readers that `value` had.
        """
        producer = value.producer()
        assert producer is not None
        name = name_of(value)
        node = self.node(op_type, [None, *inputs], f"{name_of(producer)}_{role}", attributes)
        producer.append(node)
        inherit_names(node, producer)
        hand_on(value, node.outputs[0])
        value.name = self.value_names.fresh(f"{name}_before_{role}")
        node.replace_input_with(0, value)
        return node


def insert(anchor: ir.Node | ir.Graph, node: ir.Node) -> ir.Value:
    """Put a node before another, or at the end of a graph, and return its first output."""
    if isinstance(anchor, ir.Graph):
        anchor.append(node)
    else:
        anchor.prepend(node)
    return node.outputs[0]


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Give a value new constant contents, with the type and the shape to match."""
    value.const_value = tensor
    value.type = ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())


def hand_on(old: ir.Value, new: ir.Value) -> None:
    """Let `new` take over the name, the annotations and the readers of `old`."""
    new.name = old.name
    new.type = old.type
    new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta[TRAINED] = old.meta.get(TRAINED)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def absorb(node: ir.Node, follower: ir.Node) -> None:
    """Remove `follower`, whose work has been merged into `node`. The output of `node` takes its output's place."""
    hand_on(follower.outputs[0], node.outputs[0])
    inherit_names(node, follower)
    remove(follower)


def replace(node: ir.Node, successor: ir.Node) -> None:
    """Put `successor`, which is in no graph yet, in the place of `node` and under its name."""
    node.prepend(successor)
    for old, new in zip(node.outputs, successor.outputs, strict=False):
        hand_on(old, new)
    successor.name = node.name
    inherit_names(successor, node)
    inherit_type(successor, node)
    remove(node)


def bypass(node: ir.Node) -> None:
    """Remove a node, and let its readers read its first input instead."""
    node.outputs[0].replace_all_uses_with(input_of(node))
    remove(node)


def prune(model: ir.Model) -> None:
    """Remove the nodes and constants that nothing needs."""
    for node in reversed(list(model.graph.all_nodes())):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            remove(node)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def retype_attributes(node: ir.Node, old: ir.DataType, new: ir.DataType) -> None:
    """Change the attributes that make a node put out the type `old`, such as a Cast's `to`, to `new`."""
    for name in ("to", "dtype", "output_dtype"):
        if attribute(node, name) == old:
            node.attributes.add(ir.AttrInt64(name, new))
    fill = attribute(node, "value")
    if fill is not None and getattr(fill, "dtype", None) == old:
        node.attributes.add(ir.AttrTensor("value", ir.Tensor(fill.numpy().astype(new.numpy()))))
