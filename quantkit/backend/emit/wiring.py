"""What all emitters share: the constants of grids and weights, and the Q and DQ nodes between tensors."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Plan, QParamsId
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, hand_on, insert
from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import array_of, is_constant, name_of, optional_input
from quantkit.numerics.qparams import QParams, QuantizedWeight

# uint8 weights are the int8 integers plus this. Kernels want one zero point for all channels.
_UNSIGNED_OFFSET = 128


class Wiring:
    def __init__(self, plan: Plan, parameters: Parameters) -> None:
        self.editor, self.plan, self.parameters = Editor(plan.model), plan, parameters
        self.written: dict[ir.Value, ir.Value] = {}
        self._owners = dict(plan.owners)
        self._constants: dict[tuple[object, ...], ir.Value] = {}
        # A node serves its own graph only: the runtime fuses nothing across a body's edge.
        self._nodes: dict[tuple[object, ...], ir.Node] = {}

    def constant(self, key: tuple[object, ...], content: Array | np.generic, name: str) -> ir.Value:
        if key not in self._constants:
            self._constants[key] = self.editor.constant(content, name)
        return self._constants[key]

    def shared_node(
        self, anchor: ir.Node, op_type: str, inputs: list[ir.Value], name: str, outputs: int = 1, **attributes: object
    ) -> ir.Node:
        """A node before the anchor, or the same one from earlier in that graph."""
        key = (anchor.graph, op_type, *inputs, str(attributes))
        if key not in self._nodes:
            self._nodes[key] = self.editor.node(op_type, inputs, name, attributes, outputs=outputs)
            insert(anchor, self._nodes[key])
        return self._nodes[key]

    def _qparams_id(self, value: ir.Value, node: ir.Node) -> QParamsId:
        return self._owners[value], self.plan.activations(node)

    def qparams(self, value: ir.Value, node: ir.Node) -> QParams:
        """The grid on which this node reads or writes the tensor."""
        return self.parameters.qparams[self._qparams_id(value, node)]

    def qparams_constants(self, value: ir.Value, node: ir.Node) -> list[ir.Value]:
        key, qparams, name = self._qparams_id(value, node), self.qparams(value, node), self._owners[value].name
        return [
            self.constant((*key, "scale"), np.float32(qparams.scale), f"{name}_scale"),
            self.constant((*key, "zero"), np.array(qparams.zero_point, qparams.dtype), f"{name}_zero_point"),
        ]

    def qvalues(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """The tensor on the reader's grid. One that was written in another format is converted."""
        qparams, source = self.qparams(value, reader), value
        if is_constant(value):
            return self.constant((value, qparams), qparams.quantize(array_of(value)), f"{value.name}_quantized")
        if value in self.written:
            if self.plan.activations(self.plan.writers[value]) == self.plan.activations(reader):
                return self.written[value]
            source = self.restored(value, reader)
        inputs = [source, *self.qparams_constants(value, reader)]
        return _annotated(
            self.shared_node(reader, "QuantizeLinear", inputs, f"{value.name}_quantized").outputs[0],
            value,
            qparams.dtype,
        )

    def _capped(self, qvalues: ir.Value, qparams: QParams) -> ir.Value:
        """Where training clipped a tensor short of the type's range, so does this."""
        writer = qvalues.producer()
        if qparams.ceiling is None or writer is None:
            return qvalues
        top = self.editor.constant(np.array(qparams.ceiling, qparams.dtype), f"{qvalues.name}_ceiling")
        writer.append(clip := self.editor.node("Clip", [qvalues, None, top], f"{qvalues.name}_capped"))
        return clip.outputs[0]

    def dequantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """The tensor as a node on grids reads it."""
        return self._floats(value, [self.qvalues(value, reader), *self.qparams_constants(value, reader)], reader)

    def restored(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """A tensor that was written onto a grid, in float again."""
        return self._floats(
            value, [self.written[value], *self.qparams_constants(value, self.plan.writers[value])], reader
        )

    def _floats(self, value: ir.Value, inputs: list[ir.Value], anchor: ir.Node) -> ir.Value:
        node = self.shared_node(anchor, "DequantizeLinear", inputs, f"{value.name}_dequantized")
        return _annotated(node.outputs[0], value, "float32")

    def record(self, value: ir.Value, qvalues: ir.Value) -> None:
        """From here on, the tensor exists only as these integers."""
        writer = self.plan.writers[value]
        qvalues = self._capped(qvalues, self.qparams(value, writer)) if self._owners[value] is value else qvalues
        self.written[value] = _annotated(qvalues, value, self.qparams(value, writer).dtype)
        if value.is_graph_output():
            assert isinstance(value.graph, ir.Graph)
            inputs = [qvalues, *self.qparams_constants(value, writer)]
            result = self.editor.before(value.graph, "DequantizeLinear", inputs, f"{value.name}_dequantized")
            uses, name = list(value.uses()), name_of(value)
            hand_on(value, result)
            value.name = self.editor.value_names.fresh(f"{name}_unrounded")
            for node, slot in uses:
                node.replace_input_with(slot, value)

    def supersede(self, old: ir.Value, new: ir.Value) -> None:
        """A new tensor takes an old one's place, and its grid if it has one."""
        hand_on(old, new)
        if old in self._owners:
            self._owners[new] = self._owners[old]

    def take_over(self, node: ir.Node, successor: ir.Node) -> None:
        insert(node, successor)
        for old, new in zip(node.outputs, successor.outputs, strict=True):
            self.supersede(old, new)
        successor.name, node.name = node.name, None

    def quantized(self, weight: Weight) -> QuantizedWeight:
        found = self.parameters.weights[weight.value]
        assert isinstance(found, QuantizedWeight)
        return found

    def weight_qvalues(self, weight: Weight, anchor: ir.Node) -> ir.Value:
        """The integers in the shape that the node reads. Tied weights are stored once, and transposed at load."""
        key, name = (weight.value, "qvalues"), f"{weight.value.name}_quantized"
        if key not in self._constants:
            self.constant(
                key,
                self.typed(weight, self.plan.formats[weight.value].weight.tensor(self.quantized(weight).qvalues)),
                name,
            )
        qvalues = self._constants[key]
        return (
            self.shared_node(anchor, "Transpose", [qvalues], f"{name}_transposed", perm=[1, 0]).outputs[0]
            if weight.transposed
            else qvalues
        )

    def typed(self, weight: Weight, qvalues: Array) -> Array:
        signed = self.plan.formats[weight.value].format.type.signed
        return qvalues if signed else qvalues.view(np.uint8) ^ np.uint8(_UNSIGNED_OFFSET)

    def weight_scales(self, weight: Weight) -> Array:
        """One a row, or a scalar."""
        scales = self.quantized(weight).scales
        return scales if self.plan.formats[weight.value].per_channel else scales[:1].reshape(())

    def zero_points(self, weight: Weight, shape: tuple[int, ...]) -> ir.Value:
        """Each weight has its own: `session.x64quantprecision` cannot load a model that shares them."""
        return self.constant(
            (weight.value, "zeros", shape),
            self.typed(weight, np.zeros(shape, self.quantized(weight).qvalues.dtype)),
            f"{weight.value.name}_zero_point",
        )

    def weight_constants(self, weight: Weight, anchor: ir.Node) -> list[ir.Value]:
        scales = self.weight_scales(weight)
        scale = self.constant((weight.value, "scales"), scales, f"{weight.value.name}_scale")
        return [self.weight_qvalues(weight, anchor), scale, self.zero_points(weight, scales.shape)]

    def dequantized_weight(self, weight: Weight, anchor: ir.Node) -> ir.Value:
        axis = {"axis": weight.order[0] ^ weight.transposed} if self.plan.formats[weight.value].per_channel else {}
        inputs = self.weight_constants(weight, anchor)
        return self.shared_node(
            anchor, "DequantizeLinear", inputs, f"{weight.value.name}_dequantized", 1, **axis
        ).outputs[0]

    def integer_bias(self, layer: Layer) -> tuple[ir.Value, Array] | None:
        """A constant bias as int32 on the scale of the accumulator, and that scale."""
        bias = optional_input(layer.node, 2)
        if bias is None or not is_constant(bias):
            return None
        values = array_of(bias).astype(np.float64)
        scales = np.float32(self.qparams(layer.source, layer.node).scale) * self.weight_scales(layer.weight)
        scales = (
            np.resize(scales, values.shape) if scales.ndim else scales
        )  # a grouped ConvTranspose repeats its scales
        limits = np.iinfo(np.int32)
        qvalues = np.clip(np.rint(values / scales), limits.min, limits.max).astype(np.int32)
        return self.editor.constant(qvalues, f"{bias.name}_quantized"), scales


def _annotated(new: ir.Value, like: ir.Value, dtype: str) -> ir.Value:
    new.type, new.shape = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype))), like.shape
    return new
