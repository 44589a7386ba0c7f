"""A float model that rounds as the quantized one will. Its weights can be changed, and its roundings switched."""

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

# A quantized tensor, or the node of a layer for its weights.
Switch = ir.Value | ir.Node
SWITCHES = "quantkit.switches"


class Simulation:
    """With `switched`, each rounding has a place in one more input of the model, which turns it on.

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
        # In the order in which they are met.
        self.switches: dict[Switch, int] = {}
        self._plan = plan
        self._editor = Editor(self.model)
        self._twins = dict(zip(plan.placements, self.model.graph.all_nodes(), strict=True))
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
            self._round_inputs(node, parameters)
            if switched and node in plan.layers and has_switch(plan.layers[node]):
                self._switch_weights(node, parameters)

    def input_of(self, node: ir.Node) -> ir.Value:
        """What the twin of one of the plan's nodes reads."""
        return input_of(self._twins[node])

    def set_weight(self, value: ir.Value, quantized: QuantizedWeight | BlockWeight) -> None:
        set_constant(self._values[name_of(value)], _dequantized(self._plan.formats[value].weight, quantized))

    def set_bias(self, node: ir.Node, bias: Array) -> None:
        self._layers[self._twins[node]].write_bias(self._editor, bias)

    def _round_inputs(self, node: ir.Node, parameters: Parameters) -> None:
        plan, twin = self._plan, self._twins[node]
        for slot, read in enumerate(node.inputs):
            if read is None or (self._states is not None and is_constant(read)):
                continue
            # Where the writer and the reader have different formats, the tensor is rounded twice.
            rounders = (plan.writers.get(read), node if slot in plan.quantized_inputs.get(node, ()) else None)
            for key in dict.fromkeys(plan.qparams_id(each, read) for each in rounders if each is not None):
                twin.replace_input_with(slot, self._calibrated(twin, slot, parameters.qparams[key], plan.owners[read]))
        if node in plan.layers and plan.mode(node) is Mode.DYNAMIC:
            rounded = self._in_dynamic_mode(twin, plan.layers[node], parameters)
            twin.replace_input_with(0, self._either(twin, input_of(node), rounded, input_of(twin)))

    def _calibrated(self, reader: ir.Node, slot: int, qparams: QParams, switch: Switch) -> ir.Value:
        editor, value = self._editor, input_of(reader, slot)
        key = (value, qparams, reader.graph)
        if key not in self._rounded:
            scale = editor.constant(np.float32(qparams.scale), "scale")
            zero_point = editor.constant(np.array(qparams.zero_point, qparams.dtype), "zero_point")
            qvalues = editor.node("QuantizeLinear", [value, scale, zero_point], "quantized").outputs[0]
            rounded = editor.node("DequantizeLinear", [qvalues, scale, zero_point], "rounded").outputs[0]
            self._rounded[key] = self._either(reader, switch, rounded, value)
        return self._rounded[key]

    def _in_dynamic_mode(self, reader: ir.Node, layer: Layer, parameters: Parameters) -> ir.Value:
        """Return the twin's input as the layer rounds it. The nodes are in no graph yet."""
        editor = self._editor
        source = input_of(reader)

        def add(op_type: str, *inputs: ir.Value | Array | np.generic, **attributes: Any) -> ir.Value:
            values = [each if isinstance(each, ir.Value) else editor.constant(each, "rounding") for each in inputs]
            return editor.node(op_type, values, "rounded", attributes).outputs[0]

        def constants_of(qparams: QParams) -> tuple[np.generic, np.generic]:
            return np.float32(qparams.scale), np.uint8(qparams.zero_point)

        match input_scaling(layer, self._plan, parameters):
            case InputScaling.FIXED:
                constants = constants_of(parameters.fixed_inputs[name_of(layer.source)])
                return add("DequantizeLinear", add("QuantizeLinear", source, *constants), *constants)
            case InputScaling.PER_ROW:
                rows = write_quantized_rows(add, editor.model, layer, source, parameters)
                return add("Mul", add("DequantizeLinear", rows.qvalues, *constants_of(rows.qparams)), rows.row_factors)
            case InputScaling.PER_BATCH:
                quantized = editor.node("DynamicQuantizeLinear", [source], "quantized", outputs=3)
                return add("DequantizeLinear", *quantized.outputs)

    def _switch_weights(self, node: ir.Node, parameters: Parameters) -> None:
        layer, planned = self._layers[self._twins[node]], self._plan.layers[node]
        for weight in planned.weights:
            stored = self._plan.formats[weight.value].weight
            rounded = self._editor.constant(_dequantized(stored, parameters.weights[weight.value]), "rounded_weights")
            if weight.transposed:
                rounded = self._editor.node("Transpose", [rounded], "rounded_weights", {"perm": [1, 0]}).outputs[0]
            self._switch_input(node, (layer.node, weight.slot), rounded)
        if node in parameters.biases and (site := layer.bias_site()):
            bias = parameters.biases[node].astype(np.float32).reshape(dims(input_of(*site)))
            self._switch_input(node, site, self._editor.constant(bias, "corrected_bias"))

    def _switch_input(self, switch: Switch, site: Site, on: ir.Value) -> None:
        site[0].replace_input_with(site[1], self._either(site[0], switch, on, input_of(*site)))

    def _either(self, anchor: ir.Node, switch: Switch, on: ir.Value, off: ir.Value) -> ir.Value:
        """`on` is made by nodes that are in no graph yet. In an If, they take no time while they are switched off."""
        if self._states is None:
            anchor.prepend(_loose_nodes(on))
            return on
        editor = self._editor
        place = editor.constant(np.array(self.switches.setdefault(switch, len(self.switches))), "switch")
        branches = {}
        for side, value in (("then_branch", on), ("else_branch", off)):
            last = editor.node("Identity", [value], "branch")
            last.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
            branches[side] = ir.Graph([], last.outputs, nodes=_loose_nodes(last.outputs[0]), name=side)
        return editor.before(
            anchor, "If", [editor.before(anchor, "Gather", [self._states, place], "state")], "switched", **branches
        )


def _loose_nodes(value: ir.Value | None) -> list[ir.Node]:
    """Return the nodes that make a value and are in no graph yet, in running order."""
    maker = None if value is None else value.producer()
    if maker is None or maker.graph is not None:
        return []
    earlier = (node for each in maker.inputs for node in _loose_nodes(each))
    return [*dict.fromkeys(earlier), maker]


def _dequantized(weight: Weight, quantized: QuantizedWeight | BlockWeight) -> ir.TensorProtocol:
    def dequantize() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(weight.tensor(quantized.dequantized()[:, : weight.columns]))

    return ir.LazyTensor(dequantize, ir.DataType.FLOAT, ir.Shape(weight.shape))
