"""A simulation is a float model with fake quantization. Its weights can be changed, and its quantizers switched."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.row_scales import write_quantized_rows
from quantkit.backend.plan.input_scaling import InputScaling, input_scaling
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Plan
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, set_constant
from quantkit.graph.layers import Layer, Site, Weight, find_layers
from quantkit.graph.nodes import all_values, dims, input_of, is_constant, name_of
from quantkit.numerics.qparams import BlockWeight, QParams, QuantizedWeight

# A switch names one quantizer: an activation's by the tensor, and that of a layer's weights by the layer's node.
Switch = ir.Value | ir.Node
# This extra input of a switched model holds one boolean for each switch.
SWITCHES = "quantkit.switches"


class Simulation:
    """The simulation holds a copy of the plan's float model that rounds wherever the quantized model will.

    With `switched`, each quantizer has a place in one more input of the model, which turns it on.
    Every run then copies the weights that have a switch, so those get one only as far as `has_switch` says.
    """

    def __init__(
        self,
        plan: Plan,
        parameters: Parameters,
        switched: bool = False,
        has_switch: Callable[[Layer], bool] = lambda layer: True,
    ) -> None:
        self.model = plan.model.clone()
        # Each switch has this index in the extra input. They are numbered in the order in which they are met.
        self.switches: dict[Switch, int] = {}
        self._plan = plan
        self._editor = Editor(self.model)
        self._copies = dict(zip(plan.placements, self.model.graph.all_nodes(), strict=True))
        self._values = {name_of(value): value for value in all_values(self.model)}
        self._layers = find_layers(self.model)
        self._rounded: dict[tuple[ir.Value, QParams, ir.Graph | None], ir.Value] = {}
        self._states = ir.val(SWITCHES, ir.DataType.BOOL, [None]) if switched else None
        if self._states is not None:
            self.model.graph.inputs.append(self._states)
        else:
            for value, weight in parameters.weights.items():
                self.set_weight(value, weight)
            for node, bias in parameters.biases.items():
                self.set_bias(node, bias)
        for node in plan.placements:
            self._quantize_inputs(node, parameters)
            if switched and node in plan.layers and has_switch(plan.layers[node]):
                self._switch_weights(node, parameters)

    def input_of(self, node: ir.Node) -> ir.Value:
        """Return the first input, as quantized, of the simulation's copy of one of the plan's nodes."""
        return input_of(self._copies[node])

    def set_weight(self, value: ir.Value, quantized: QuantizedWeight | BlockWeight) -> None:
        """Replace one of the plan's weights by the float values that these integers stand for."""
        set_constant(self._values[name_of(value)], _dequantized(self._plan.formats[value].weight, quantized))

    def set_bias(self, node: ir.Node, bias: Array) -> None:
        self._layers[self._copies[node]].write_bias(self._editor, bias)

    def _quantize_inputs(self, node: ir.Node, parameters: Parameters) -> None:
        """Put a fake quantizer in front of each input that reaches this node quantized."""
        plan = self._plan
        copy = self._copies[node]
        for slot, value in enumerate(node.inputs):
            if value is None or (self._states is not None and is_constant(value)):
                continue
            quantizing_nodes = []
            if (writer := plan.writers.get(value)) is not None:
                quantizing_nodes.append(writer)
            if slot in plan.quantized_inputs.get(node, ()):
                quantizing_nodes.append(node)
            # Where the writer and the reader have different formats, the tensor is rounded twice.
            for key in dict.fromkeys(plan.qparams_id(quantizing, value) for quantizing in quantizing_nodes):
                rounded = self._static_quantizer(copy, slot, parameters.qparams[key], plan.owners[value])
                copy.replace_input_with(slot, rounded)
        if node in plan.layers and plan.mode(node) is Mode.DYNAMIC:
            rounded = self._dynamic_quantizer(copy, plan.layers[node], parameters)
            copy.replace_input_with(0, self._insert(copy, input_of(node), on=rounded, off=input_of(copy)))

    def _static_quantizer(self, reader: ir.Node, slot: int, qparams: QParams, switch: Switch) -> ir.Value:
        """Return the reader's input after a quantize and a dequantize. Readers in one graph share that pair."""
        editor = self._editor
        value = input_of(reader, slot)
        key = (value, qparams, reader.graph)
        if key not in self._rounded:
            scale = editor.constant(np.float32(qparams.scale), "scale")
            zero_point = editor.constant(np.array(qparams.zero_point, qparams.dtype), "zero_point")
            qvalues = editor.node("QuantizeLinear", [value, scale, zero_point], "quantized").outputs[0]
            rounded = editor.node("DequantizeLinear", [qvalues, scale, zero_point], "rounded").outputs[0]
            self._rounded[key] = self._insert(reader, switch, on=rounded, off=value)
        return self._rounded[key]

    def _dynamic_quantizer(self, reader: ir.Node, layer: Layer, parameters: Parameters) -> ir.Value:
        """Return the reader's input as a dynamic layer rounds it. The nodes are in no graph yet."""
        editor = self._editor
        source = input_of(reader)

        def add(op_type: str, *inputs: ir.Value | Array | np.generic, **attributes: Any) -> ir.Value:
            values = []
            for operand in inputs:
                values.append(operand if isinstance(operand, ir.Value) else editor.constant(operand, "rounding"))
            return editor.node(op_type, values, "rounded", attributes).outputs[0]

        def constants_of(qparams: QParams) -> tuple[np.generic, np.generic]:
            return np.float32(qparams.scale), np.uint8(qparams.zero_point)

        match input_scaling(layer, self._plan, parameters):
            case InputScaling.FIXED:
                constants = constants_of(parameters.fixed_inputs[name_of(layer.source)])
                qvalues = add("QuantizeLinear", source, *constants)
                return add("DequantizeLinear", qvalues, *constants)
            case InputScaling.PER_ROW:
                rows = write_quantized_rows(add, editor.model, layer, source, parameters)
                normalised = add("DequantizeLinear", rows.qvalues, *constants_of(rows.qparams))
                return add("Mul", normalised, rows.row_factors)
            case InputScaling.PER_BATCH:
                quantized = editor.node("DynamicQuantizeLinear", [source], "quantized", outputs=3)
                return add("DequantizeLinear", *quantized.outputs)

    def _switch_weights(self, node: ir.Node, parameters: Parameters) -> None:
        """Make the layer's switch choose between its float weights and bias, and its rounded and corrected ones."""
        layer = self._layers[self._copies[node]]
        for weight in self._plan.layers[node].weights:
            stored = self._plan.formats[weight.value].weight
            rounded = self._editor.constant(_dequantized(stored, parameters.weights[weight.value]), "rounded_weights")
            if weight.transposed:
                rounded = self._editor.node("Transpose", [rounded], "rounded_weights", {"perm": [1, 0]}).outputs[0]
            self._switch_input(node, (layer.node, weight.slot), rounded)
        if node in parameters.biases and (site := layer.bias_site()):
            bias = parameters.biases[node].astype(np.float32).reshape(dims(input_of(*site)))
            self._switch_input(node, site, self._editor.constant(bias, "corrected_bias"))

    def _switch_input(self, switch: Switch, site: Site, on: ir.Value) -> None:
        """Make a node read `on` in place of one of its inputs, for as long as the switch is on."""
        reader, slot = site
        reader.replace_input_with(slot, self._insert(reader, switch, on=on, off=input_of(reader, slot)))

    def _insert(self, anchor: ir.Node, switch: Switch, on: ir.Value, off: ir.Value) -> ir.Value:
        """Put the nodes that make `on` before the anchor, and return the value that the anchor should read.

        In a switched model they go into an If, where they take no time while it passes on `off`.
        """
        if self._states is None:
            anchor.prepend(_loose_nodes(on))
            return on
        editor = self._editor
        index = self.switches.setdefault(switch, len(self.switches))
        index_constant = editor.constant(np.array(index), "switch")
        branches = {}
        for side, value in (("then_branch", on), ("else_branch", off)):
            last = editor.node("Identity", [value], "branch")
            last.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
            branches[side] = ir.Graph([], last.outputs, nodes=_loose_nodes(last.outputs[0]), name=side)
        is_on = editor.before(anchor, "Gather", [self._states, index_constant], "state")
        return editor.before(anchor, "If", [is_on], "switched", **branches)


def _loose_nodes(value: ir.Value | None) -> list[ir.Node]:
    """Return the nodes that make a value and are in no graph yet, in running order."""
    producer = None if value is None else value.producer()
    if producer is None or producer.graph is not None:
        return []
    earlier = []
    for operand in producer.inputs:
        earlier += _loose_nodes(operand)
    return [*dict.fromkeys(earlier), producer]


def _dequantized(weight: Weight, quantized: QuantizedWeight | BlockWeight) -> ir.TensorProtocol:
    """Return the rounded weights in float and in their stored layout. They are computed only when they are read."""

    def dequantize() -> ir.Tensor[np.ndarray]:
        # The slice drops the padding of the last block.
        return ir.Tensor(weight.tensor(quantized.dequantized()[:, : weight.columns]))

    return ir.LazyTensor(dequantize, ir.DataType.FLOAT, ir.Shape(weight.shape))
