"""Finds each tensor's element type, even behind the runtime's own operators, and which tensors float16 can replace."""

import onnx_ir as ir

from quantkit.graph.nodes import all_values, attribute, op, operator_of, subgraphs_of
from quantkit.runtime.protos import hidden_type
from quantkit.runtime.schemas import Parameter, Signature, signature_of

_HALF = "tensor(float16)"
_TYPES_BY_SPELLING = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}
# The schemas let these parameters be of float16, but kernels read them as float32, or need their digits.
_SETTINGS = ("roi", "ratio")
# A norm's statistics have this type variable. They are of float32 unless an attribute asks for another type.
_STATISTICS_VARIABLE = "U"


class ElementTypes:
    """This holds the element types of a model's tensors, as they are when it is made."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = model.opset_imports
        self._types = {value: value.dtype for value in all_values(model) if isinstance(value.type, ir.TensorType)}
        self._fill_in(model.graph)

    def of(self, value: ir.Value | None) -> ir.DataType | None:
        """Return a tensor's type. A sequence, a map and the result of an unknown operator have none."""
        return None if value is None else self._types.get(value)

    def float32_inputs(self, node: ir.Node) -> dict[int, ir.Value]:
        """Return the float32 tensors whose contents the node reads, by their slots."""
        if operator_of(node).reads_shape_only:
            return {}
        return {slot: value for slot, value in enumerate(node.inputs) if value and self.of(value) == ir.DataType.FLOAT}

    def float32_outputs(self, node: ir.Node) -> dict[int, ir.Value]:
        """Return the float32 tensors that the node writes, by their slots."""
        return {slot: value for slot, value in enumerate(node.outputs) if self.of(value) == ir.DataType.FLOAT}

    def float32_tensors(self, node: ir.Node) -> list[ir.Value]:
        """Return the float32 tensors that the node reads, and then those that it writes."""
        return [*self.float32_inputs(node).values(), *self.float32_outputs(node).values()]

    def has_float16_form(self, node: ir.Node) -> bool:
        """Return whether the node's operator can compute on float16 in place of float32."""
        if self._signature(node) is None or subgraphs_of(node):
            return False
        if any(value and value.name and self.of(value) is None for value in (*node.inputs, *node.outputs)):
            return False
        if inputs := self.float32_inputs(node):
            return self.takes_float16(node, min(inputs))
        return any(self.gives_float16(node, slot) for slot in self.float32_outputs(node))

    def takes_float16(self, node: ir.Node, slot: int) -> bool:
        """Return whether this input is of float16 when the node computes in that type."""
        signature = self._signature(node)
        return signature is not None and _may_be_float16(signature.input(slot))

    def gives_float16(self, node: ir.Node, slot: int) -> bool:
        """Return whether this output is of float16 when the node computes in that type."""
        signature = self._signature(node)
        return signature is not None and _may_be_float16(signature.output(slot))

    def input_name(self, node: ir.Node, slot: int) -> str:
        """Return the name that the operator's schema has for this input."""
        signature = self._signature(node)
        return signature.input(slot).name if signature else ""

    def _signature(self, node: ir.Node) -> Signature | None:
        return signature_of(node.domain, node.op_type, self._opsets.get(node.domain, 1))

    def _fill_in(self, graph: ir.Graph) -> None:
        """Give a type to each tensor that ONNX's inference left without one, in running order."""
        for node in graph:
            for body in subgraphs_of(node):
                self._fill_in(body)
            for slot, value in enumerate(node.outputs):
                if value.type is None and hidden_type(value) is None and (dtype := self._derived(node, slot)):
                    self._types[value] = dtype

    def _derived(self, node: ir.Node, slot: int) -> ir.DataType | None:
        """Return the type of an output, where the node's attributes or the types of its inputs settle it."""
        if op(node) == "If":
            return self.of(subgraphs_of(node)[0].outputs[slot])
        signature = self._signature(node)
        if signature is None or subgraphs_of(node):
            return None
        if named := attribute(node, "to") or attribute(node, "output_dtype") or attribute(node, "dtype"):
            is_tensor = not any(spelling.startswith("seq") for spelling in signature.output(slot).types)
            return ir.DataType(named) if is_tensor else None
        if op(node) == "ConstantOfShape":
            return ir.DataType(getattr(attribute(node, "value"), "dtype", ir.DataType.FLOAT))
        output = signature.output(slot)
        if len(output.types) == 1:
            return _TYPES_BY_SPELLING.get(min(output.types))
        for index, value in enumerate(node.inputs):
            if signature.input(index).variable == output.variable and self.of(value):
                return self.of(value)
        if op(node) == "DequantizeLinear":
            return self.of(node.inputs[1])
        return ir.DataType.FLOAT if output.variable == _STATISTICS_VARIABLE else None


def _may_be_float16(parameter: Parameter) -> bool:
    return _HALF in parameter.types and parameter.name not in _SETTINGS and parameter.variable != _STATISTICS_VARIABLE
