"""All the emitters share this module, which writes quantized constants and the Q and DQ nodes between tensors."""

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
    """The wiring writes each constant and each Q or DQ node once, and tracks which tensors have become integers."""

    def __init__(self, plan: Plan, parameters: Parameters) -> None:
        self.editor = Editor(plan.model)
        self.plan = plan
        self.parameters = parameters
        # This maps each float tensor that its producer quantizes to the integers that replace it.
        self.written: dict[ir.Value, ir.Value] = {}
        self._owners = dict(plan.owners)
        self._constants: dict[tuple[object, ...], ir.Value] = {}
        # A node serves its own graph only: the runtime fuses nothing across a body's edge.
        self._nodes: dict[tuple[object, ...], ir.Node] = {}

    def constant(self, key: tuple[object, ...], content: Array | np.generic, name: str) -> ir.Value:
        """Add a constant, or return the one that was added earlier under this key."""
        if key not in self._constants:
            self._constants[key] = self.editor.constant(content, name)
        return self._constants[key]

    def shared_node(
        self, anchor: ir.Node, op_type: str, inputs: list[ir.Value], name: str, outputs: int = 1, **attributes: object
    ) -> ir.Node:
        """Add a node before the anchor, or return an identical one that was added earlier to that graph."""
        key = (anchor.graph, op_type, *inputs, str(attributes))
        if key not in self._nodes:
            self._nodes[key] = self.editor.node(op_type, inputs, name, attributes, outputs=outputs)
            insert(anchor, self._nodes[key])
        return self._nodes[key]

    def _qparams_id(self, value: ir.Value, node: ir.Node) -> QParamsId:
        return self._owners[value], self.plan.activations(node)

    def qparams(self, value: ir.Value, node: ir.Node) -> QParams:
        """Return the quantization parameters with which this node reads or writes the tensor."""
        return self.parameters.qparams[self._qparams_id(value, node)]

    def qparams_constants(self, value: ir.Value, node: ir.Node) -> list[ir.Value]:
        """Return, as constants, the scale and the zero point with which this node reads or writes the tensor."""
        key = self._qparams_id(value, node)
        qparams = self.qparams(value, node)
        name = self._owners[value].name
        return [
            self.constant((*key, "scale"), np.float32(qparams.scale), f"{name}_scale"),
            self.constant((*key, "zero"), np.array(qparams.zero_point, qparams.dtype), f"{name}_zero_point"),
        ]

    def qvalues(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return the tensor as integers in the reader's format. One that was written in another is converted."""
        qparams = self.qparams(value, reader)
        if is_constant(value):
            return self.constant((value, qparams), qparams.quantize(array_of(value)), f"{value.name}_quantized")
        source = value
        if value in self.written:
            if self.plan.activations(self.plan.writers[value]) == self.plan.activations(reader):
                return self.written[value]
            source = self.restored(value, reader)
        inputs = [source, *self.qparams_constants(value, reader)]
        quantize = self.shared_node(reader, "QuantizeLinear", inputs, f"{value.name}_quantized")
        return _annotated(quantize.outputs[0], value, qparams.dtype)

    def _capped(self, qvalues: ir.Value, qparams: QParams) -> ir.Value:
        """Clip the integers where quantization-aware training clipped the tensor short of its type's range."""
        writer = qvalues.producer()
        if qparams.ceiling is None or writer is None:
            return qvalues
        top = self.editor.constant(np.array(qparams.ceiling, qparams.dtype), f"{qvalues.name}_ceiling")
        clip = self.editor.node("Clip", [qvalues, None, top], f"{qvalues.name}_capped")
        writer.append(clip)
        return clip.outputs[0]

    def dequantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return the tensor behind a Q/DQ pair in the reader's format, as an integer node reads it."""
        inputs = [self.qvalues(value, reader), *self.qparams_constants(value, reader)]
        return self._dequantize(value, inputs, reader)

    def restored(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return a tensor that its producer quantized, dequantized from the producer's own format."""
        inputs = [self.written[value], *self.qparams_constants(value, self.plan.writers[value])]
        return self._dequantize(value, inputs, reader)

    def _dequantize(self, value: ir.Value, inputs: list[ir.Value], anchor: ir.Node) -> ir.Value:
        node = self.shared_node(anchor, "DequantizeLinear", inputs, f"{value.name}_dequantized")
        return _annotated(node.outputs[0], value, "float32")

    def record(self, value: ir.Value, qvalues: ir.Value) -> None:
        """Note that from here on the tensor exists only as these integers. A graph output is dequantized again."""
        writer = self.plan.writers[value]
        qparams = self.qparams(value, writer)
        if self._owners[value] is value:
            qvalues = self._capped(qvalues, qparams)
        self.written[value] = _annotated(qvalues, value, qparams.dtype)
        if value.is_graph_output():
            assert isinstance(value.graph, ir.Graph)
            inputs = [qvalues, *self.qparams_constants(value, writer)]
            result = self.editor.before(value.graph, "DequantizeLinear", inputs, f"{value.name}_dequantized")
            # Only the graph's output moves to the result. The tensor's readers are wired up when their turn comes.
            uses = list(value.uses())
            name = name_of(value)
            hand_on(value, result)
            value.name = self.editor.value_names.fresh(f"{name}_unrounded")
            for node, slot in uses:
                node.replace_input_with(slot, value)

    def supersede(self, old: ir.Value, new: ir.Value) -> None:
        """Let a new tensor take an old one's place, and its quantization parameters if it has any."""
        hand_on(old, new)
        if old in self._owners:
            self._owners[new] = self._owners[old]

    def take_over(self, node: ir.Node, successor: ir.Node) -> None:
        """Insert a successor that takes a node's name and readers. The node itself is pruned later."""
        insert(node, successor)
        for old, new in zip(node.outputs, successor.outputs, strict=True):
            self.supersede(old, new)
        successor.name = node.name
        node.name = None

    def quantized(self, weight: Weight) -> QuantizedWeight:
        """Return the integers and the scales of a weight that is not block-wise."""
        found = self.parameters.weights[weight.value]
        assert isinstance(found, QuantizedWeight)
        return found

    def weight_qvalues(self, weight: Weight, anchor: ir.Node) -> ir.Value:
        """Return the integers in the shape that the node reads. Tied weights are stored once and transposed at load."""
        key = (weight.value, "qvalues")
        name = f"{weight.value.name}_quantized"
        if key not in self._constants:
            stored_layout = self.plan.formats[weight.value].weight
            tensor = stored_layout.tensor(self.quantized(weight).qvalues)
            self.constant(key, self.in_storage_type(weight, tensor), name)
        qvalues = self._constants[key]
        if not weight.transposed:
            return qvalues
        return self.shared_node(anchor, "Transpose", [qvalues], f"{name}_transposed", perm=[1, 0]).outputs[0]

    def in_storage_type(self, weight: Weight, qvalues: Array) -> Array:
        """Return signed integers as the weight stores them. For uint8, flipping the top bit adds the offset."""
        signed = self.plan.formats[weight.value].format.type.signed
        return qvalues if signed else qvalues.view(np.uint8) ^ np.uint8(_UNSIGNED_OFFSET)

    def weight_scales(self, weight: Weight) -> Array:
        """Return a scale for each output channel, or a scalar if the weight is quantized per tensor."""
        scales = self.quantized(weight).scales
        return scales if self.plan.formats[weight.value].per_channel else scales[:1].reshape(())

    def zero_points(self, weight: Weight, shape: tuple[int, ...]) -> ir.Value:
        """Return the zero points of this weight alone. `session.x64quantprecision` cannot load shared ones."""
        zeros = self.in_storage_type(weight, np.zeros(shape, self.quantized(weight).qvalues.dtype))
        return self.constant((weight.value, "zeros", shape), zeros, f"{weight.value.name}_zero_point")

    def weight_constants(self, weight: Weight, anchor: ir.Node) -> list[ir.Value]:
        """Return a weight's integers, scales and zero points, in that order."""
        scales = self.weight_scales(weight)
        scale = self.constant((weight.value, "scales"), scales, f"{weight.value.name}_scale")
        return [self.weight_qvalues(weight, anchor), scale, self.zero_points(weight, scales.shape)]

    def dequantized_weight(self, weight: Weight, anchor: ir.Node) -> ir.Value:
        """Return the weight behind a DequantizeLinear."""
        attributes = {}
        if self.plan.formats[weight.value].per_channel:
            channel_axis = weight.order[0]
            # Only a matrix is read transposed, so its channels move to the other of two axes.
            attributes["axis"] = 1 - channel_axis if weight.transposed else channel_axis
        inputs = self.weight_constants(weight, anchor)
        name = f"{weight.value.name}_dequantized"
        return self.shared_node(anchor, "DequantizeLinear", inputs, name, 1, **attributes).outputs[0]

    def integer_bias(self, layer: Layer) -> tuple[ir.Value, Array] | None:
        """Return a constant bias as int32 on the scale of the accumulator, and that scale."""
        bias = optional_input(layer.node, 2)
        if bias is None or not is_constant(bias):
            return None
        values = array_of(bias).astype(np.float64)
        scales = np.float32(self.qparams(layer.source, layer.node).scale) * self.weight_scales(layer.weight)
        if scales.ndim:
            # A grouped ConvTranspose repeats its scales.
            scales = np.resize(scales, values.shape)
        limits = np.iinfo(np.int32)
        qvalues = np.clip(np.rint(values / scales), limits.min, limits.max).astype(np.int32)
        return self.editor.constant(qvalues, f"{bias.name}_quantized"), scales


def _annotated(new: ir.Value, like: ir.Value, dtype: str) -> ir.Value:
    """Give a new tensor this type and the shape of another, and return it."""
    new.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
    new.shape = like.shape
    return new
