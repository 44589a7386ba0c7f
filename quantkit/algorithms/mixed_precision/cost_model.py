"""The cost model estimates the time and the size that more precision adds to a quantized model.

Time is counted from the graph, in integer multiply-accumulates, so that a model always gets the same fallbacks.
"""

from collections.abc import Mapping

import onnx_ir as ir

from quantkit.algorithms.mixed_precision.node_times import NodeTimes
from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.plan import Plan
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.graph.costs import count_elements, count_macs
from quantkit.graph.nodes import input_of, is_constant, name_of
from quantkit.runtime.providers import Runtime

# These four factors are estimates for a CPU, with no timings on record. They rank fallbacks, and hold them to a
# budget of time.
# A float multiply-accumulate takes as long as this many integer ones.
_FLOAT_MAC_TIME = 2.0
# Reading or writing one element takes as long as this many.
_ELEMENT_TIME = 16.0
# Per-token scales and 16-bit activations add these shares to a layer's own time.
_TOKEN_SCALES_SLOWDOWN = 0.15
_SIXTEEN_BITS_SLOWDOWN = 0.8
# A weight grows by this many bytes when it goes from 8 bits to float, or from 4-bit blocks to 8-bit blocks.
_EXTRA_BYTES = {Mode.FLOAT: 3, Mode.BLOCKS: 0.5}


class CostModel:
    """The costs are those of a plan's nodes on one feed. Measured `times` replace the estimates of float kernels."""

    def __init__(self, context: ModelContext, plan: Plan, feed: Feed, times: NodeTimes | None) -> None:
        self.macs = count_macs(plan.model, feed, context.source.label, Runtime(threads=context.runtime.threads))
        self.all_macs = sum(self.macs.values()) or 1
        self.weight_counts = {name_of(node): layer.weight.size for node, layer in plan.layers.items()}
        self._all_weights = sum(self.weight_counts.values()) or 1
        self._memory_times = _memory_times(plan, feed, context.source.label)
        self._total_time = sum(self.macs.values()) + sum(self._memory_times.values()) + 1
        # Each layer's float kernel was measured to take this much longer than its integer one, in the estimate's units.
        self._measured_delays: dict[str, float] = {}
        if times:
            for name, integer_time in times.integers.items():
                if name in times.floats:
                    milliseconds = max(times.floats[name] - integer_time, 0)
                    self._measured_delays[name] = milliseconds * self._total_time / times.total

    def added_slowdown(self, added: Mapping[str, Choice], chosen: Mapping[str, Choice]) -> float:
        """Return the time that these choices add to the ones already chosen, as a share of the default's time."""
        delays = (self._delay(name, choice) - self._delay(name, chosen.get(name)) for name, choice in added.items())
        return sum(delays) / self._total_time

    def added_size(self, added: Mapping[str, Choice]) -> float:
        """Return the bytes that these choices add, as a share of the model's weights in 8 bits."""
        extra_bytes = 0.0
        for name, choice in added.items():
            extra_bytes += _EXTRA_BYTES.get(choice.precision.mode, 0) * self.weight_counts.get(name, 0)
        return extra_bytes / self._all_weights

    def _delay(self, name: str, choice: Choice | None) -> float:
        """Return how much longer a node takes with this choice than by default."""
        if choice is None or choice.precision.mode is Mode.BLOCKS:
            return 0.0
        macs = self.macs.get(name, 0)
        memory_time = self._memory_times.get(name, 0)
        if choice.precision.mode is Mode.DYNAMIC:
            return _TOKEN_SCALES_SLOWDOWN * (macs + memory_time)
        if choice.precision.mode is Mode.INTEGER:
            # The only fallback that stays in this mode is to 16-bit activations.
            return _SIXTEEN_BITS_SLOWDOWN * (macs + memory_time)
        kernel_delay = self._measured_delays.get(name, (_FLOAT_MAC_TIME - 1) * macs)
        # A layer's tensors also have to be converted at the edge of the integer region.
        conversion_time = memory_time / 2 if name in self.weight_counts else 0.0
        return kernel_delay + conversion_time


def _memory_times(plan: Plan, feed: Feed, label: str) -> dict[str, float]:
    """Estimate how long each layer and each integer node takes to read its first input and write its first output."""
    tensors_by_node: dict[ir.Node, tuple[ir.Value, ir.Value]] = {}
    activations: list[ir.Value] = []
    for node in plan.placements:
        if node in plan.quantized_inputs or node in plan.layers:
            output = next(value for value in node.outputs if value.name)
            tensors_by_node[node] = (input_of(node), output)
            activations += [value for value in tensors_by_node[node] if not is_constant(value)]
    sizes = count_elements(plan.model, list(dict.fromkeys(activations)), feed, label)
    times = {}
    for node, tensors in tensors_by_node.items():
        elements = sum(sizes.get(name_of(value), 0) for value in tensors)
        times[name_of(node)] = _ELEMENT_TIME * elements
    return times
