"""One session in which each tensor's rounding, and each layer's, can be switched on and off."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.calibration.statistics import LARGEST_SIGNAL
from quantkit.core.modes import Mode
from quantkit.core.numerics.formats import Granularity
from quantkit.core.numerics.qparams import BlockWeight, QParams, QuantizedWeight
from quantkit.core.types import Array, Feed
from quantkit.evaluate.runners import open_runner
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import dims, input_of, is_constant, opset_of
from quantkit.quantize.plan.parameters import Parameters
from quantkit.quantize.plan.plan import Plan
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import SIMULATED, Settings

# A tensor on a grid, or the node of a layer for its weights.
Switch = ir.Value | ir.Node
_SWITCHES = "quantkit.switches"


class SensitivityAnalysis:
    """Weights are switched only up to `most_weights`, as every run copies them. The first `outputs` count."""

    def __init__(
        self,
        plan: Plan,
        parameters: Parameters,
        some: Sequence[Feed],
        runtime: Runtime,
        most_weights: int,
        outputs: int | None = None,
    ) -> None:
        self._model, self._feeds, self._outputs = plan.model.clone(), some, outputs
        self._editor = Editor(self._model)
        self._input = ir.Value(name=_SWITCHES, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([None]))
        self._model.graph.inputs.append(self._input)
        # In the order in which they are met.
        self.switches: dict[Switch, int] = {}
        twins = dict(zip(plan.placements, self._model.graph.all_nodes(), strict=True))
        layers, rounded = find_layers(self._model), dict[tuple[ir.Value, ir.Graph | None], ir.Value]()
        with_weights = sum(layer.weight.size for layer in plan.layers.values() if layer.is_linear) <= most_weights
        for node, twin in twins.items():
            for slot, read in enumerate(node.inputs):
                user = (
                    plan.writers.get(read) or (node if slot in plan.quantized_inputs.get(node, ()) else None)
                    if read
                    else None
                )
                if read is None or user is None or is_constant(read):
                    continue
                if (key := (read, twin.graph)) not in rounded:
                    qparams = parameters.qparams[plan.qparams_id(user, read)]
                    rounded[key] = self._rounded(twin, input_of(twin, slot), qparams, plan.owners[read])
                twin.replace_input_with(slot, rounded[key])
            if node not in plan.layers or plan.mode(node) is Mode.STORED:
                continue
            if plan.mode(node) is Mode.DYNAMIC:
                again = self._rounded_at_run_time(twin, plan.activations(node).granularity is Granularity.TOKEN)
                twin.replace_input_with(0, self._either(twin, input_of(node), again, input_of(twin)))
            weight = plan.layers[node].weight
            as_stored = layers[twin].is_linear and weight.order == plan.formats[weight.value].weight.order
            if (with_weights or plan.mode(node) is Mode.BLOCKS) and as_stored:
                self._switch_weights(
                    node, layers[twin], parameters.weights[plan.layers[node].weight.value], parameters.biases.get(node)
                )
        self._runner = open_runner(self._model, runtime, "the simulated model", Settings("none", SIMULATED))
        self._exact = self._run(())

    def _either(self, anchor: ir.Node, switch: Switch, on: ir.Value, off: ir.Value) -> ir.Value:
        """An If, so that what is switched off takes no time."""
        editor, index = self._editor, self.switches.setdefault(switch, len(self.switches))
        state = editor.before(anchor, "Gather", [self._input, editor.constant(np.array(index), "switch")], "state")
        branches = {}
        for side, value in (("then_branch", on), ("else_branch", off)):
            nodes, last = list[ir.Node](), editor.node("Identity", [value], "branch")
            while (maker := value.producer()) is not None and maker.graph is None:
                nodes.insert(0, maker)
                value = input_of(maker)
            last.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
            branches[side] = ir.Graph([], last.outputs, nodes=[*nodes, last], name=side)
        return editor.before(anchor, "If", [state], "switched", **branches)

    def _rounded(self, anchor: ir.Node, value: ir.Value, qparams: QParams, switch: Switch) -> ir.Value:
        editor = self._editor
        constants = [
            editor.constant(np.float32(qparams.scale), "scale"),
            editor.constant(np.array(qparams.zero_point, qparams.dtype), "zero"),
        ]
        qvalues = editor.node("QuantizeLinear", [value, *constants], "codes").outputs[0]
        return self._either(
            anchor, switch, editor.node("DequantizeLinear", [qvalues, *constants], "rounded").outputs[0], value
        )

    def _rounded_at_run_time(self, reader: ir.Node, by_token: bool) -> ir.Value:
        editor, value, peaks = self._editor, input_of(reader), None
        if by_token:
            sizes, last = editor.before(reader, "Abs", [value], "sizes"), editor.constant(np.array([-1]), "last")
            if opset_of(self._model) < 18:
                peaks = editor.before(reader, "ReduceMax", [sizes], "peaks", axes=[-1])
            else:
                peaks = editor.before(reader, "ReduceMax", [sizes, last], "peaks")
            peaks = editor.before(reader, "Add", [peaks, editor.constant(np.float32(1e-20), "least")], "peaks")
            value = editor.node("Div", [value, peaks], "by_token").outputs[0]
        qvalues = editor.node("DynamicQuantizeLinear", [value], "codes", outputs=3).outputs
        value = editor.node("DequantizeLinear", qvalues, "rounded").outputs[0]
        return value if peaks is None else editor.node("Mul", [value, peaks], "rounded").outputs[0]

    def _switch_weights(
        self, switch: ir.Node, layer: Layer, weight: QuantizedWeight | BlockWeight, bias: Array | None
    ) -> None:
        stored = layer.weight.tensor(weight.dequantized()[:, : layer.weight.columns])
        changes = [((layer.node, 1), stored.T if layer.weight.transposed else stored)]
        if bias is not None and (site := layer.bias_site()):
            changes.append((site, bias.reshape(dims(input_of(*site)))))
        for (node, slot), array in changes:
            on = self._editor.constant(array.astype(np.float32), "rounded_weights")
            node.replace_input_with(slot, self._either(node, switch, on, input_of(node, slot)))

    def _run(self, on: Iterable[Switch]) -> list[list[Any]]:
        states = np.zeros(len(self.switches), bool)
        states[[self.switches[each] for each in on]] = True
        return [list(self._runner.run(feed | {_SWITCHES: states}).values())[: self._outputs] for feed in self._feeds]

    def error(self, on: Iterable[Switch]) -> float:
        """The outputs' noise as a share of their power, with only these roundings."""
        total = 0.0
        for sides in zip(self._exact, self._run(on), strict=True):
            for exact, noisy in zip(*sides, strict=True):
                if isinstance(exact, np.ndarray) and exact.dtype.kind == "f" and exact.shape == noisy.shape:
                    exact, noisy = exact.astype(np.float32, copy=False), noisy.astype(np.float32, copy=False)
                    signal = np.abs(exact) < LARGEST_SIGNAL
                    noise, power = (
                        np.square(each, dtype=np.float64).sum()
                        for each in (noisy[signal] - exact[signal], exact[signal])
                    )
                    total += float(np.nan_to_num(noise / (power + 1e-30), nan=1.0, posinf=1.0))
        return total / len(self._feeds)


def sensitivities(
    board: SensitivityAnalysis, first_groups: int, most_runs: int, least_share: float
) -> dict[Switch, float]:
    """Errors add up, near enough. So groups are measured, and the worst is halved for as long as it matters."""
    switches = list(board.switches)
    size = -(-len(switches) // first_groups) or 1
    groups = [
        (board.error(group), group)
        for start in range(0, len(switches), size)
        for group in [switches[start : start + size]]
    ]
    for _ in range((most_runs - len(groups)) // 2):
        error, group = max((each for each in groups if len(each[1]) > 1), key=lambda each: each[0], default=(0.0, []))
        if error <= least_share * sum(each for each, members in groups if len(members) > 1):
            break
        groups.remove((error, group))
        groups += [(board.error(half), half) for half in (group[: len(group) // 2], group[len(group) // 2 :])]
    return {switch: error / len(group) for error, group in groups for switch in group}
