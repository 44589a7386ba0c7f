"""Answers questions about the nodes and values of a graph."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, Feed, InputSpec
from quantkit.graph.operators import OPERATORS, UNKNOWN, Family, Operator
from quantkit.runtime.protos import hidden_type

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
# These are keys of `meta`, which is not saved with a model.
_ALIASES = "quantkit.aliases"
_ORIGINS = "quantkit.origins"
_FINITE = "quantkit.finite"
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

# When a float16 model is widened, this key of a node's `meta` says whether it computed in float32 already.
IN_FLOAT32 = "quantkit.in_float32"

# This doc string marks a weighted node that quantkit added, and that is none of the user's layers.
HELPER = "quantkit: scales each channel"
# This doc string marks a node that is outside Q/DQ on purpose, in a model for an NPU.
KEPT_FLOAT = "quantkit: kept in float"


def op(node: ir.Node | None) -> str:
    """Return the operator's name: its type in the standard domain, `domain::type` in another, and '' for None."""
    if node is None:
        return ""
    if not node.domain:
        return node.op_type
    name = f"{node.domain}::{node.op_type}"
    return OPERATORS.get(name, UNKNOWN).same_as or name


def operator_of(node: ir.Node | None) -> Operator:
    """Return what is known of the node's operator. An unknown one has no properties."""
    return OPERATORS.get(op(node), UNKNOWN)


def is_convolution(node: ir.Node | None) -> bool:
    return operator_of(node).family is Family.CONVOLUTION


def data_slots(node: ir.Node) -> tuple[int, ...]:
    """Return the indices of the inputs that carry activations, as opposed to weights or settings."""
    return tuple(range(len(node.inputs))) if operator_of(node).has_many_data_inputs else (0,)


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_TYPES


def float_slots(node: ir.Node) -> tuple[int, ...]:
    """Return the indices of the inputs that are float data, and not settings such as a Resize's scales."""
    slots = range(len(node.inputs))
    if operator_of(node).has_float_settings:
        slots = slots[:1]
    return tuple(slot for slot in slots if is_float(optional_input(node, slot)))


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def names_of(node: ir.Node) -> tuple[str, ...]:
    """Return the node's name, and then those of the nodes that were merged into it."""
    return (name_of(node), *node.meta.get(_ALIASES, ()))


def inherit_names(heir: ir.Node, node: ir.Node) -> None:
    """Record that `heir` does the work of `node`, so that options that name `node` still apply to it."""
    heir.meta[_ALIASES] = (*heir.meta.get(_ALIASES, ()), *names_of(node))


def origins_of(node: ir.Node) -> tuple[str, ...]:
    """Return the operator types that this node was written as, which `--op-types` may name."""
    return tuple(node.meta.get(_ORIGINS, ()))


def inherit_type(heir: ir.Node, node: ir.Node) -> None:
    """Record the operator type of `node` on `heir`, so that `--op-types` still selects it by that type."""
    heir.meta[_ORIGINS] = (*origins_of(heir), node.op_type, *origins_of(node))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    """Return the node's input at this index, or None if it is left out."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return value if value is not None and value.name else None


def input_of(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def is_constant(value: ir.Value | None) -> bool:
    """Return whether the value is fixed. An input's default value is not, since a caller may feed another."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def dims(value: ir.Value) -> tuple[int, ...]:
    """Return a constant's shape, without reading its contents."""
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())


def tensor_array(tensor: ir.TensorProtocol) -> Array:
    """Return a tensor's contents. Those of an external tensor are read from disk on each call."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        # The file is read and not mapped, because a mapping would count as memory until the end of the run.
        flat = np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
        return flat.reshape(tensor.shape.numpy())
    array: Array = tensor.numpy()
    return array


def array_of(value: ir.Value) -> Array:
    assert value.const_value is not None
    return tensor_array(value.const_value)


def bytes_of(array: Array) -> memoryview:
    """Return the array's bytes, without the copy that `tobytes` makes."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def is_finite(value: ir.Value) -> bool:
    """Return whether a constant holds no NaN or infinity. The answer is cached, because every plan asks."""
    if _FINITE not in value.meta:
        array = array_of(value)
        value.meta[_FINITE] = bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())
    return bool(value.meta[_FINITE])


def scalar_of(value: ir.Value | None) -> float | None:
    """Return the number in a constant of one element, or None for any other value."""
    if value is None or not is_constant(value) or np.prod(dims(value)) != 1:
        return None
    return float(array_of(value).item())


def size_along(value: ir.Value, axis: int) -> int | None:
    """Return the size of an axis, or None if it is dynamic or unknown."""
    if value.shape is None or not -len(value.shape) <= axis < len(value.shape):
        return None
    size = value.shape[axis]
    return size if isinstance(size, int) else None


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that use the value's contents and not just its shape, in this graph or a nested one."""
    return [node for node in value.consumers() if not operator_of(node).reads_shape_only]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """Return the value's only reader, if there is just one, in the same graph, and the value is no output."""
    found = readers(value)
    if len(found) != 1 or value.is_graph_output() or found[0].graph is not value.graph:
        return None
    return found[0]


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    """Return the operand of a binary node that is not `value`."""
    return input_of(node, 1 if node.inputs[0] is value else 0)


def clip_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """Return the lower and upper bound of a Relu, or of a Clip whose bounds are constant."""
    if op(node) == "Relu":
        return 0.0, np.inf
    if node is None or op(node) != "Clip":
        return None
    low_input = optional_input(node, 1)
    high_input = optional_input(node, 2)
    low = -np.inf if low_input is None else scalar_of(low_input)
    high = np.inf if high_input is None else scalar_of(high_input)
    if low is None or high is None:
        return None
    return low, high


def only_moves_values(node: ir.Node) -> bool:
    """Return whether the outputs hold only zeros and values of the first input, so that they can share its scale."""
    match op(node):
        case "Resize":
            # Cropping fills what lies outside the image with a value of its own.
            crops = "crop" in attribute(node, "coordinate_transformation_mode", "")
            return attribute(node, "mode", "nearest") == "nearest" and not crops
        case "Pad":
            fill = optional_input(node, 2)
            return fill is None or scalar_of(fill) == 0
        case "MaxPool":
            # A second output holds indices.
            return len(node.outputs) == 1
    return operator_of(node).moves_values


def leading_to(ends: Container[ir.Node], nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Return those of `nodes` from which a path within `nodes` reaches one of `ends`. Pass them in running order."""
    found: set[ir.Node] = set()
    for node in reversed(list(nodes)):
        for value in node.outputs:
            if any(reader in ends or reader in found for reader in value.consumers()):
                found.add(node)
                break
    return found


def is_random(model: ir.Model) -> bool:
    """Return whether the model draws random numbers, so that two runs on one input may differ."""
    return any(operator_of(node).is_random for node in model.graph.all_nodes())


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [found.value for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield every input, initializer and node output of the main graph and of its subgraphs."""
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def required_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the model's inputs that have no default value."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def default_feed(model: ir.Model) -> Feed:
    """Return the default value of each input that has one."""
    return {name_of(value): array_of(value) for value in model.graph.inputs if value.is_initializer()}


def input_specs(model: ir.Model) -> list[InputSpec]:
    """Describe the inputs that every feed must hold. Each names the optional ones that may come with it."""
    optional = tuple(_input_spec(value) for value in model.graph.inputs if value.is_initializer())
    return [replace(_input_spec(value), optional=optional) for value in required_inputs(model)]


def _input_spec(value: ir.Value) -> InputSpec:
    """Describe one input. A map or a sequence has no element type of its own, and describes its entries instead."""
    name = name_of(value)
    dtype = np.dtype((value.dtype or ir.DataType.FLOAT).numpy())
    is_map = hidden_type(value) is not None
    if is_map:
        return InputSpec(name, np.dtype(np.void), None, entry=InputSpec(name, dtype, ()))
    shape = None
    if value.shape is not None:
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    axis_names = tuple(None if isinstance(size, int) else size.value for size in value.shape or ())
    # A model that stops NaN before its layers and outputs may take it to mean a missing value.
    may_hold_nan = dtype.kind == "f" and not _spreads_nan(value)
    tensor_spec = InputSpec(name, dtype, shape, axis_names, may_hold_nan=may_hold_nan)
    if isinstance(value.type, ir.SequenceType):
        return InputSpec(name, np.dtype(np.void), None, entry=tensor_spec)
    return tensor_spec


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
    """Return the model's opset in the standard domain, or 0 if it imports none."""
    return model.opset_imports.get("", 0)


def reduces_by_attribute(model: ir.Model) -> bool:
    """Return whether ReduceMax and its like take their axes as an attribute. From opset 18 on, they are an input."""
    return opset_of(model) < 18
