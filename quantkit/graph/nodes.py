"""Reading nodes and values."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, Feed, InputSpec
from quantkit.graph.operators import OPERATORS, UNKNOWN, Family, Operator
from quantkit.runtime.protos import hidden_type

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_ALIASES, _ORIGINS, _FINITE = "quantkit.aliases", "quantkit.origins", "quantkit.finite"
# Every NaN that goes into these comes out again.
_PASS_NAN_ON = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Cast",
    "Identity",
    "Flatten",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)

# In a widened float16 model, whether a node computed in float32 already.
IN_FLOAT32 = "quantkit.in_float32"

# The note on a weighted node that quantkit added, which is none of the user's layers.
HELPER = "quantkit: scales each channel"
# The note on a node that is outside Q/DQ on purpose, in a model for an NPU.
KEPT_FLOAT = "quantkit: kept in float"


def op(node: ir.Node | None) -> str:
    """The operator's type, after its domain unless that is the standard one."""
    if node is None or not node.domain:
        return node.op_type if node else ""
    name = f"{node.domain}::{node.op_type}"
    return OPERATORS.get(name, UNKNOWN).same_as or name


def operator_of(node: ir.Node | None) -> Operator:
    return OPERATORS.get(op(node), UNKNOWN)


def is_convolution(node: ir.Node | None) -> bool:
    return operator_of(node).family is Family.CONVOLUTION


def data_slots(node: ir.Node) -> tuple[int, ...]:
    return tuple(range(len(node.inputs))) if operator_of(node).has_many_data_inputs else (0,)


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_TYPES


def float_slots(node: ir.Node) -> tuple[int, ...]:
    """The inputs that are float data, and not settings such as a Resize's scales."""
    slots = range(len(node.inputs))[: 1 if operator_of(node).has_float_settings else None]
    return tuple(slot for slot in slots if is_float(optional_input(node, slot)))


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def names_of(node: ir.Node) -> tuple[str, ...]:
    """The node's name, then those of the nodes that were merged into it."""
    return (name_of(node), *node.meta.get(_ALIASES, ()))


def inherit_names(heir: ir.Node, node: ir.Node) -> None:
    heir.meta[_ALIASES] = (*heir.meta.get(_ALIASES, ()), *names_of(node))


def origins_of(node: ir.Node) -> tuple[str, ...]:
    """The operator types that this node was written as, which `--op-types` may name."""
    return tuple(node.meta.get(_ORIGINS, ()))


def inherit_type(heir: ir.Node, node: ir.Node) -> None:
    heir.meta[_ORIGINS] = (*origins_of(heir), node.op_type, *origins_of(node))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    return value if value is not None and value.name else None


def input_of(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def is_constant(value: ir.Value | None) -> bool:
    """An input's default value is no constant, since a caller may feed another."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def dims(value: ir.Value) -> tuple[int, ...]:
    """A constant's shape, without reading it."""
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def tensor_array(tensor: ir.TensorProtocol) -> Array:
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        # Read, not mapped: a mapping would count as memory until the end of the run.
        return np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0).reshape(
            tensor.shape.numpy()
        )
    array: Array = tensor.numpy()
    return array


def array_of(value: ir.Value) -> Array:
    assert value.const_value is not None
    return tensor_array(value.const_value)


def bytes_of(array: Array) -> memoryview:
    """Without the copy that `tobytes` makes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def is_finite(value: ir.Value) -> bool:
    """Whether a constant holds no NaN or infinity. Plans ask often, so the answer is kept."""
    if _FINITE not in value.meta:
        array = array_of(value)
        value.meta[_FINITE] = bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())
    return bool(value.meta[_FINITE])


def scalar_of(value: ir.Value | None) -> float | None:
    if value is None or not is_constant(value) or np.prod(dims(value)) != 1:
        return None
    return float(array_of(value).item())


def size_along(value: ir.Value, axis: int) -> int | None:
    if value.shape is None or not -len(value.shape) <= axis < len(value.shape):
        return None
    size = value.shape[axis]
    return size if isinstance(size, int) else None


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that use the value's contents, in this graph or in one nested in it."""
    return [node for node in value.consumers() if not operator_of(node).reads_shape_only]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs this value, if it is in the same graph."""
    found = readers(value)
    if len(found) != 1 or value.is_graph_output() or found[0].graph is not value.graph:
        return None
    return found[0]


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return input_of(node, 1 if node.inputs[0] is value else 0)


def clip_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The bounds of a Relu, or of a Clip with constant ones."""
    if op(node) == "Relu":
        return 0.0, np.inf
    if node is None or op(node) != "Clip":
        return None
    low, high = (
        default if (bound := optional_input(node, index)) is None else scalar_of(bound)
        for index, default in ((1, -np.inf), (2, np.inf))
    )
    return None if low is None or high is None else (low, high)


def only_moves_values(node: ir.Node) -> bool:
    match op(node):
        case "Resize":
            return attribute(node, "mode", "nearest") == "nearest" and "crop" not in attribute(
                node, "coordinate_transformation_mode", ""
            )
        case "Pad":
            return (fill := optional_input(node, 2)) is None or scalar_of(fill) == 0
        case "MaxPool":
            return len(node.outputs) == 1
    return operator_of(node).moves_values


def leading_to(ends: Container[ir.Node], nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Those of the nodes, given in running order, from which a path through them reaches one of the ends."""
    found: set[ir.Node] = set()
    for node in reversed(list(nodes)):
        if any(reader in ends or reader in found for value in node.outputs for reader in value.consumers()):
            found.add(node)
    return found


def is_random(model: ir.Model) -> bool:
    """Whether two runs on one input may differ."""
    return any(operator_of(node).is_random for node in model.graph.all_nodes())


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [found.value for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def default_feed(model: ir.Model) -> Feed:
    """Return the default value of each input that has one."""
    return {name_of(value): array_of(value) for value in model.graph.inputs if value.is_initializer()}


def input_specs(model: ir.Model) -> list[InputSpec]:
    """Describe the inputs that every feed must hold. Each names the optional ones that may come with it."""
    optional = tuple(_input_spec(value) for value in model.graph.inputs if value.is_initializer())
    return [replace(_input_spec(value), optional=optional) for value in required_inputs(model)]


def _input_spec(value: ir.Value) -> InputSpec:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else None for d in value.shape)
    names = tuple(None if isinstance(d, int) else d.value for d in value.shape or ())
    dtype = np.dtype((value.dtype or ir.DataType.FLOAT).numpy())
    spec = InputSpec(name_of(value), dtype, shape, names, may_hold_nan=dtype.kind == "f" and not _spreads_nan(value))
    if is_map := hidden_type(value) is not None:
        spec = InputSpec(spec.name, spec.dtype, ())
    holds_entries = is_map or isinstance(value.type, ir.SequenceType)
    return InputSpec(spec.name, np.dtype(np.void), None, entry=spec) if holds_entries else spec


def _spreads_nan(source: ir.Value) -> bool:
    """Return whether any NaN in the value is sure to reach a weighted node or an output."""
    pending = [source]
    seen = set[ir.Node]()
    while pending:
        value = pending.pop()
        nodes = [node for node in value.consumers() if node.graph is source.graph and node not in seen]
        if value.is_graph_output() or any(operator_of(node).family not in (None, Family.TABLE) for node in nodes):
            return True
        seen.update(nodes)
        pending += [node.outputs[0] for node in nodes if op(node) in _PASS_NAN_ON]
    return False


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)
