"""Each layer in turn is fitted to give the float model's output from the quantized model's input.

A layer's weights first move to undo what they can of the error that reaches them. They are then rounded with
GPTQ, and the bias takes up the mean of what is left.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.bias_correction import takes_new_bias
from quantkit.algorithms.gptq import Gptq
from quantkit.algorithms.reconstruction.layerwise_runner import LayerwiseRunner
from quantkit.algorithms.reconstruction.moments import Moments, measure_moments
from quantkit.algorithms.simulation import Simulation
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import Reason
from quantkit.core.events import note, track
from quantkit.core.modes import Mode
from quantkit.core.types import Array, Feed, Sample
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import is_constant
from quantkit.graph.trained import trained_weights
from quantkit.numerics.gptq import factor, regress
from quantkit.numerics.qparams import BlockWeight, QuantizedWeight
from quantkit.numerics.subsampling import evenly
from quantkit.pipeline.solve import least_scales
from quantkit.runtime.providers import Runtime

# The tensors that both networks hold between layers may take this much. If the samples need more, fewer are used.
_HELD_BYTES = 2 << 30
# The Hessian of a layer this wide takes half a gigabyte.
_WIDEST_LAYER = 8192
# Rows up to each length try these multiples of their unclipped scale. Long rows cost more and gain less.
_SCALE_TRIALS = ((256, tuple(np.linspace(0.85, 1.1, 11))), (1600, (1.0, 0.92, 0.84)), (_WIDEST_LAYER, (1.0,)))


def refittable_layers(plan: Plan) -> list[Layer]:
    """Return the layers that reconstruction can improve, in running order."""
    return [layer for layer in plan.layers.values() if _can_refit(layer, plan)]


def refit(
    plan: Plan, layers: list[Layer], start: Parameters, samples: Sequence[Sample], runtime: Runtime
) -> Parameters:
    """Return a copy of the parameters in which these layers' weights and biases are reconstructed on the samples."""
    model = plan.model
    parameters = replace(start, weights=dict(start.weights), biases=dict(start.biases))
    if not layers:
        return parameters
    for layer in layers:
        if takes_new_bias(layer, plan) and not plan.formats[layer.weight.value].blocks:
            parameters.biases.setdefault(layer.node, layer.bias())
    feeds = _affordable_feeds(model, layers, samples, runtime)
    simulation = Simulation(plan, parameters)
    float_runner = LayerwiseRunner(model, feeds, runtime)
    quantized_runner = LayerwiseRunner(simulation.model, feeds, runtime)
    # The runners free each input after its last reader, which works only if nothing else holds it.
    del feeds
    for layer in track(layers, "Fitting layers", len(layers)):
        moments = measure_moments(
            layer,
            sources=quantized_runner.fetch(simulation.input_of(layer.node)),
            outputs=float_runner.fetch(layer.node.outputs[0]),
            centred=layer.node in parameters.biases,
        )
        if moments is None:
            continue
        weight, bias = _fit(layer, moments, plan, parameters)
        parameters.weights[layer.weight.value] = weight
        simulation.set_weight(layer.weight.value, weight)
        if layer.node in parameters.biases:
            parameters.biases[layer.node] = bias
            simulation.set_bias(layer.node, bias)
    return parameters


def _can_refit(layer: Layer, plan: Plan) -> bool:
    """Return whether the layer has rounded weights of its own, lies in the main graph, and is not too wide."""
    mode = plan.mode(layer.node)
    # A layer that fell back to float arithmetic still has rounded weights.
    fell_back = mode is Mode.STORED and plan.placements[layer.node].reason in (Reason.REPAIR, Reason.PLAN)
    return (
        (fell_back or mode in (Mode.INTEGER, Mode.DYNAMIC, Mode.BLOCKS))
        and layer.is_linear
        and layer.owns_weight
        and layer.node.graph is plan.model.graph
        and not is_constant(layer.source)
        and not trained_weights(layer.weight.value)
        and layer.weight.columns <= _WIDEST_LAYER
    )


def _affordable_feeds(model: ir.Model, layers: list[Layer], samples: Sequence[Sample], runtime: Runtime) -> list[Feed]:
    """Load as many evenly spaced samples as fit in memory. A run of the first one tells what each needs."""
    first = next(_loaded(samples))
    trial = LayerwiseRunner(model, [first], runtime)
    for layer in layers:
        trial.fetch(layer.node.outputs[0])
    # Both the float and the quantized network hold each sample's tensors.
    bytes_per_sample = 2 * trial.peak_bytes + 1
    count = min(len(samples), max(1, _HELD_BYTES // bytes_per_sample))
    if count < len(samples):
        note(f"To bound memory, layers are fitted on {count} of the {len(samples)} samples.")
    return list(_loaded(evenly(samples, count))) or [first]


def _loaded(samples: Iterable[Sample]) -> Iterator[Feed]:
    """Yield the feed of each sample that can be loaded."""
    for sample in samples:
        feed = sample.load()
        if feed is not None:
            yield feed


def _fit(
    layer: Layer, moments: Moments, plan: Plan, parameters: Parameters
) -> tuple[QuantizedWeight | BlockWeight, Array]:
    """Return the layer's reconstructed weights, rounded, and the bias that goes with them."""
    form = plan.formats[layer.weight.value]
    original = layer.weight.matrix().reshape(layer.groups, -1, layer.weight.columns)
    hessian_factor = factor(moments.hessian, moments.count, layer.kernel)
    # A regression of the output's error on the input tells how the weights should move to undo it.
    corrected = original + regress(hessian_factor, moments.cross).swapaxes(1, 2)

    scale_trials = next(trials for longest, trials in _SCALE_TRIALS if layer.weight.columns <= longest)
    smallest_scales = least_scales([layer], plan, parameters.qparams, layer.weight.rows)
    gptq = Gptq([(slice(None), hessian_factor)])
    weight = gptq.quantize(corrected.reshape(layer.weight.rows, -1), form, scale_trials, smallest_scales)
    if form.blocks:
        return weight, layer.bias()

    weight_change = weight.dequantized().reshape(original.shape) - original
    mean_output_change = np.einsum("grk,gkr->gr", weight_change, moments.patch_mean)
    return weight, layer.bias() + (moments.error_mean - mean_output_change).reshape(-1)
