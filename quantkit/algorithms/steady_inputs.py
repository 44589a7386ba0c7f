"""An input that never varied in the samples has no range, and neither has what is computed from it."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.precision import Reason
from quantkit.core.events import warn
from quantkit.core.types import Feed
from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.graph.nodes import default_feed, name_of, operator_of, subgraphs_of
from quantkit.graph.operators import Family
from quantkit.graph.segments import reads
from quantkit.pipeline.state import State
from quantkit.report.figures import counted


def spare_steady_inputs(state: State) -> State:
    """A recording is the real use, so what is steady there stays so."""
    fitting = state.samples.real
    if fitting is None or fitting.kind is not SampleKind.ARRAYS or state.workload.samples_itself:
        return state
    choices = {name: _choices(state.parts[name].context, data) for name, data in state.samples.feeds.items()}
    return state.reassigned(choices)


def _choices(context: ModelContext, data: Dataset) -> dict[str, Choice]:
    inputs = {name_of(value): value for value in context.base.graph.inputs}
    calibrated = context.plan().integer_layers()
    steady = _steady_inputs(data, default_feed(context.base)) if len(inputs) > 1 and calibrated else {}
    if not steady or len(steady) == len(inputs):
        return {}
    # Zeros are how a state starts. Once it is fed back, all that it reaches has other values.
    reached = _downstream(context.base, {inputs[name] for name, array in steady.items() if not array.any()})
    varying = _downstream(context.base, {value for name, value in inputs.items() if name not in steady})
    # A default value is there to be changed. Scaling at run time allows for that where it costs no speed.
    adjustable = _downstream(context.base, {inputs[name] for name in steady if inputs[name].is_initializer()})
    choices = {}
    for layer in calibrated:
        own = context.assignment.of(layer.node)
        has_kernel = layer.family is Family.MATRIX and context.scheme.target.dynamic_ops
        is_unknown = layer.source in reached or layer.source not in varying
        if (is_unknown or (has_kernel and layer.source in adjustable)) and not own.is_pinned:
            precision = own.precision.dynamic() if has_kernel else own.precision.stored()
            choices[name_of(layer.node)] = Choice(precision, Reason.NEVER_VARIED)
    if choices:
        warn(
            f"The input {', '.join(map(repr, steady))} is the same in every sample, so "
            f"{counted(len(choices), 'layer')} behind it got no calibrated range. If it is a state that is fed back, "
            "the check says little too: pass a recording from `quantkit record` as --data."
        )
    return choices


def _steady_inputs(data: Dataset, defaults: Feed) -> Feed:
    """One sample shows only which inputs are all zeros."""
    loaded = (defaults | feed for _, feed in feeds(data.samples))
    first = {name: array for name, array in next(loaded, {}).items() if array.dtype.kind == "f" and array.size}
    steady = {name: array for name, array in first.items() if len(data.samples) > 1 or not array.any()}
    for feed in loaded:
        steady = {
            name: array
            for name, array in steady.items()
            if np.array_equal(array, feed[name]) or not (array.any() or feed[name].any())
        }
        if not steady:
            break
    return {name: array for name, array in steady.items() if "mask" not in name.lower()}


def _downstream(model: ir.Model, values: set[ir.Value]) -> set[ir.Value]:
    reached = set(values)
    for node in model.graph.all_nodes():
        if not operator_of(node).reads_shape_only and not reached.isdisjoint(reads(node)):
            reached.update(node.outputs, *(body.inputs for body in subgraphs_of(node)))
    return reached
