"""A float model that rounds as the quantized one will, and whose weights can still be changed."""

import numpy as np
import onnx_ir as ir

from quantkit.core.numerics.qparams import BlockWeight, QParams, QuantizedWeight
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, set_constant
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import all_values, input_of, name_of
from quantkit.quantize.plan.parameters import Parameters
from quantkit.quantize.plan.plan import Plan


class Simulation:
    def __init__(self, model: ir.Model, plan: Plan, parameters: Parameters) -> None:
        self.model, self._plan = model.clone(), plan
        self._editor = Editor(self.model)
        self._nodes = {name_of(node): node for node in self.model.graph.all_nodes()}
        self._values = {name_of(value): value for value in all_values(self.model)}
        self._layers = find_layers(self.model)
        for value, weight in parameters.weights.items():
            self.set_weight(value, weight)
        for node, bias in parameters.biases.items():
            self.set_bias(node, bias)
        self._rounded: dict[tuple[ir.Value, QParams, ir.Graph | None], ir.Value] = {}
        for node in model.graph.all_nodes():
            for slot, read in enumerate(node.inputs):
                if read is None:
                    continue
                rounding = [plan.writers.get(read), node if slot in plan.quantized_inputs.get(node, ()) else None]
                for qparams in dict.fromkeys(plan.qparams_id(each, read) for each in rounding if each is not None):
                    self._round_input(self._nodes[name_of(node)], slot, parameters.qparams[qparams])

    def _round_input(self, node: ir.Node, slot: int, qparams: QParams) -> None:
        editor, value = self._editor, input_of(node, slot)
        if (key := (value, qparams, node.graph)) not in self._rounded:
            constants = [
                editor.constant(np.float32(qparams.scale), "scale"),
                editor.constant(np.array(qparams.zero_point, qparams.dtype), "zero_point"),
            ]
            qvalues = editor.before(node, "QuantizeLinear", [value, *constants], "codes")
            self._rounded[key] = editor.before(node, "DequantizeLinear", [qvalues, *constants], "rounded")
        node.replace_input_with(slot, self._rounded[key])

    def input_of(self, node: ir.Node) -> ir.Value:
        """What the twin of one of the plan's nodes reads."""
        return input_of(self._nodes[name_of(node)])

    def set_weight(self, value: ir.Value, quantized: QuantizedWeight | BlockWeight) -> None:
        weight = self._plan.formats[value].weight

        def dequantize() -> ir.Tensor[np.ndarray]:
            return ir.Tensor(weight.tensor(quantized.dequantized()[:, : weight.columns]))

        set_constant(self._values[name_of(value)], ir.LazyTensor(dequantize, ir.DataType.FLOAT, ir.Shape(weight.shape)))

    def set_bias(self, node: ir.Node, bias: Array) -> None:
        self._layers[self._nodes[name_of(node)]].write_bias(self._editor, bias)
