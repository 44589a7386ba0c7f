"""High effort: each layer in turn is fitted to give the float model's output from the quantized model's input.

A layer's weights first move to undo what they can of the error that reaches them. They are then rounded with
GPTQ, and the bias takes up the mean of what is left.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.bias_correction import takes_new_bias
from quantkit.algorithms.gptq import Gptq
from quantkit.algorithms.reconstruction.moments import Moments, measure_moments
from quantkit.algorithms.reconstruction.walker import Walker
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

# For the tensors that both networks hold between layers. With more samples than fit, an even spread is used.
_HELD_BYTES = 2 << 30
# Its covariance takes half a gigabyte.
_WIDEST_LAYER = 8192
# For rows up to each length, the multiples of a row's unclipped scale to try. Long rows cost more and gain less.
_SCALE_TRIALS = ((256, tuple(np.linspace(0.85, 1.1, 11))), (1600, (1.0, 0.92, 0.84)), (_WIDEST_LAYER, (1.0,)))


def refittable_layers(plan: Plan) -> list[Layer]:
    return [layer for layer in plan.layers.values() if _can_refit(layer, plan)]


def refit(
    plan: Plan, layers: list[Layer], start: Parameters, samples: Sequence[Sample], runtime: Runtime
) -> Parameters:
    model = plan.model
    parameters = replace(start, weights=dict(start.weights), biases=dict(start.biases))
    if not layers:
        return parameters
    for layer in layers:
        if takes_new_bias(layer, plan) and not plan.formats[layer.weight.value].blocks:
            parameters.biases.setdefault(layer.node, layer.bias())
    feeds = _affordable_feeds(model, layers, samples, runtime)
    simulation = Simulation(plan, parameters)
    exact, rounded = Walker(model, feeds, runtime), Walker(simulation.model, feeds, runtime)
    del feeds
    for layer in track(layers, "Fitting layers", len(layers)):
        moments = measure_moments(
            layer,
            rounded.fetch(simulation.input_of(layer.node)),
            exact.fetch(layer.node.outputs[0]),
            layer.node in parameters.biases,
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
    first = next(feed for sample in samples if (feed := sample.load()) is not None)
    trial = Walker(model, [first], runtime)
    for layer in layers:
        trial.fetch(layer.node.outputs[0])
    count = min(len(samples), max(1, _HELD_BYTES // (2 * trial.peak_bytes + 1)))
    if count < len(samples):
        note(f"To bound memory, layers are fitted on {count} of the {len(samples)} samples.")
    return [feed for sample in evenly(samples, count) if (feed := sample.load()) is not None] or [first]


def _fit(
    layer: Layer, moments: Moments, plan: Plan, parameters: Parameters
) -> tuple[QuantizedWeight | BlockWeight, Array]:
    form = plan.formats[layer.weight.value]
    original = layer.weight.matrix().reshape(layer.groups, -1, layer.weight.columns)
    feedback = factor(moments.covariance, moments.count, layer.kernel)
    wanted = original + regress(feedback, moments.cross).swapaxes(1, 2)
    trials = next(trials for longest, trials in _SCALE_TRIALS if layer.weight.columns <= longest)
    least = least_scales([layer], plan, parameters.qparams, layer.weight.rows)
    weight = Gptq([(slice(None), feedback)]).quantize(wanted.reshape(layer.weight.rows, -1), form, trials, least)
    if form.blocks:
        return weight, layer.bias()
    moved = weight.dequantized().reshape(original.shape) - original
    return weight, layer.bias() + (moments.error_mean - np.einsum("grk,gkr->gr", moved, moments.mean)).reshape(-1)
