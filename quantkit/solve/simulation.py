"""A float model that rounds as the quantized one will, and whose weights can still be changed."""

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, set_constant
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import all_values, input_of, name_of
from quantkit.numerics.grids import BlockWeight, Grid, QuantizedWeight
from quantkit.plan.parameters import Parameters
from quantkit.plan.plan import Plan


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
        self._rounded: dict[tuple[ir.Value, Grid, ir.Graph | None], ir.Value] = {}
        for node in model.graph.all_nodes():
            for slot, read in enumerate(node.inputs):
                if read is None:
                    continue
                rounding = [plan.writers.get(read), node if slot in plan.grid_inputs.get(node, ()) else None]
                for grid in dict.fromkeys(plan.grid_of(each, read) for each in rounding if each is not None):
                    self._round_input(self._nodes[name_of(node)], slot, parameters.grids[grid])

    def _round_input(self, node: ir.Node, slot: int, grid: Grid) -> None:
        editor, value = self._editor, input_of(node, slot)
        if (key := (value, grid, node.graph)) not in self._rounded:
            constants = [
                editor.constant(np.float32(grid.scale), "scale"),
                editor.constant(np.array(grid.zero_point, grid.dtype), "zero_point"),
            ]
            codes = editor.before(node, "QuantizeLinear", [value, *constants], "codes")
            self._rounded[key] = editor.before(node, "DequantizeLinear", [codes, *constants], "rounded")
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
