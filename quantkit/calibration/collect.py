"""This module collects the activations' statistics in one streaming pass over the samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.calibration.statistics import LARGEST_SIGNAL, Statistics, TensorStats, merge_into, observe
from quantkit.core.errors import QuantkitError
from quantkit.core.events import track
from quantkit.core.types import Feed, Sample
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import FLOAT_TYPES, all_values, is_constant, name_of
from quantkit.graph.roles import channel_axes, response_to
from quantkit.graph.taps import Taps
from quantkit.numerics.parallel import ordered_map, usable_cores
from quantkit.numerics.responses import Response
from quantkit.runtime.providers import CPU, Runtime
from quantkit.runtime.session import Settings

# Each worker holds one sample's tensors.
_MOST_WORKERS = 2


def float_activations(model: ir.Model) -> list[ir.Value]:
    """Return every tensor that is a float activation, or may be one because its type is unknown."""
    return [value for value in all_values(model) if value.name and not is_constant(value) and _may_be_float(value)]


def _may_be_float(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_TYPES)


def collect(
    model: ir.Model, tensors: Sequence[ir.Value], samples: Sequence[Sample], runtime: Runtime, label: str
) -> Statistics:
    """Run the model on every sample, and return the statistics of these tensors.

    Each worker decodes, runs and summarises one sample. The summaries merge in sample order, so the result repeats.
    """
    cores = runtime.threads or usable_cores()
    workers = min(cores, _MOST_WORKERS) if runtime.provider == CPU else 1
    axes = {name_of(value): axis for value, axis in channel_axes(model).items()}
    # The workers share the session's pool, and each joins in as one more thread.
    pooled = replace(runtime, threads=cores - workers + 1)
    taps = Taps(model, map(name_of, tensors), pooled, label, Settings(plan_memory=False))

    layer_inputs = {name_of(layer.source) for layer in find_layers(model).values()}

    def summarise(sample: Sample) -> Statistics:
        part: dict[str, TensorStats] = {}
        feed = sample.load()
        if feed is None:
            return part
        for name, arrays in taps.run(feed).items():
            for array in arrays:
                if array.dtype.kind == "f" and (stats := observe(array, axes.get(name), sample.index)):
                    merge_into(part, {name: stats})
        if any(not part[name].usable for name in layer_inputs & part.keys()):
            _raise_if_data_is_bad(sample, feed)
        return part

    total: dict[str, TensorStats] = {}
    for part in track(ordered_map(summarise, samples, workers), "Calibrating", len(samples)):
        merge_into(total, part)
    return with_responses(total, model)


def _raise_if_data_is_bad(sample: Sample, feed: Feed) -> None:
    """Raise an error that names the sample, if one of its inputs holds NaN or an enormous value.

    A mask or a missing value may look the same, so call this only once such a value has reached a weighted layer.
    """
    for name, array in feed.items():
        if array.dtype.kind != "f":
            continue
        is_missing = np.isnan(array)
        is_enormous = float(np.abs(array[~is_missing]).max(initial=0)) >= LARGEST_SIGNAL
        if is_enormous or is_missing.any():
            fault = "an infinite or enormous value" if is_enormous else "NaN"
            raise QuantkitError(
                f"{' or '.join(sample.names)}: the data for {name!r} holds {fault}, "
                "which reaches a weighted layer. Mend or remove this sample."
            )


def with_responses(statistics: Statistics, model: ir.Model) -> Statistics:
    """Return the statistics of this model's tensors in graph order, each with the curve that its readers apply."""
    result = {}
    for value in all_values(model):
        if value.name in statistics:
            name = name_of(value)
            result[name] = replace(statistics[name], response=Response(*response_to(value)))
    return result
