"""An input that never varied in the samples has no range, and neither has what is computed from it."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.precision import Reason
from quantkit.core.events import warn
from quantkit.core.types import Array, Feed
from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.graph.nodes import default_feed, name_of, operator_of, subgraphs_of
from quantkit.graph.operators import Family
from quantkit.graph.segments import reads
from quantkit.pipeline.protocol import RunAlgorithm
from quantkit.pipeline.state import State
from quantkit.report.figures import counted


class SteadyInputs(RunAlgorithm):
    """The layers behind a steady input are scaled at run time, or else compute in float."""

    name = "steady-inputs"

    def why_not(self, state: State) -> str | None:
        # A recording is the real use, so what is steady there stays so.
        samples = state.samples.real
        if samples is None or samples.kind is not SampleKind.ARRAYS or state.workload.derives_inputs:
            return "the samples are not arrays that the user made"
        return None

    def apply(self, state: State) -> State:
        choices = {name: _choices(state.parts[name].context, data) for name, data in state.samples.feeds.items()}
        return state.reassigned(choices)


def _choices(context: ModelContext, data: Dataset) -> dict[str, Choice]:
    """Return a precision that needs no calibration for each layer whose range the samples cannot show."""
    model = context.base
    inputs = {name_of(value): value for value in model.graph.inputs}
    calibrated_layers = context.plan().integer_layers()
    if len(inputs) < 2 or not calibrated_layers:
        return {}
    steady = _steady_inputs(data, default_feed(model))
    if not steady or len(steady) == len(inputs):
        return {}
    # Zeros are how a state starts. Once it is fed back, all that it reaches has other values.
    behind_zeros = _downstream(model, {inputs[name] for name, array in steady.items() if not array.any()})
    varying = _downstream(model, {value for name, value in inputs.items() if name not in steady})
    # A default value is there to be changed. Scaling at run time allows for that where it costs no speed.
    behind_defaults = _downstream(model, {inputs[name] for name in steady if inputs[name].is_initializer()})
    choices = {}
    for layer in calibrated_layers:
        choice = context.assignment.of(layer.node)
        if choice.is_pinned:
            continue
        has_dynamic_kernel = layer.family is Family.MATRIX and context.scheme.target.dynamic_ops
        has_unknown_range = layer.source in behind_zeros or layer.source not in varying
        if has_dynamic_kernel and (has_unknown_range or layer.source in behind_defaults):
            choices[name_of(layer.node)] = Choice(choice.precision.dynamic(), Reason.NEVER_VARIED)
        elif has_unknown_range:
            choices[name_of(layer.node)] = Choice(choice.precision.stored(), Reason.NEVER_VARIED)
    if choices:
        warn(
            f"The input {', '.join(map(repr, steady))} is the same in every sample, so "
            f"{counted(len(choices), 'layer')} behind it got no calibrated range. If it is a state that is fed back, "
            "the check says little too: pass a recording from `quantkit record` as --data."
        )
    return choices


def _steady_inputs(data: Dataset, defaults: Feed) -> Feed:
    """Return the float inputs that are the same in every sample, with their values."""
    loaded = (defaults | feed for _, feed in feeds(data.samples))
    steady = {}
    for name, array in next(loaded, {}).items():
        # A single sample cannot show what varies, so only its zeros count.
        if array.dtype.kind == "f" and array.size and (len(data.samples) > 1 or not array.any()):
            steady[name] = array
    for feed in loaded:
        steady = {name: array for name, array in steady.items() if _are_same(array, feed[name])}
        if not steady:
            break
    # A mask is steady whenever nothing is padded, and its values are known all the same.
    return {name: array for name, array in steady.items() if "mask" not in name.lower()}


def _are_same(first: Array, second: Array) -> bool:
    """Return whether the arrays are equal, or both all zeros in any shape."""
    return np.array_equal(first, second) or not (first.any() or second.any())


def _downstream(model: ir.Model, values: set[ir.Value]) -> set[ir.Value]:
    """Return these values, and all that are computed from their contents."""
    reached = set(values)
    for node in model.graph.all_nodes():
        if not operator_of(node).reads_shape_only and not reached.isdisjoint(reads(node)):
            reached.update(node.outputs, *(body.inputs for body in subgraphs_of(node)))
    return reached
