"""One streaming pass over the samples."""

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
    """Every tensor that is, or may turn out to be, a float activation."""
    return [
        value
        for value in all_values(model)
        if value.name
        and not is_constant(value)
        and (value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype in FLOAT_TYPES))
    ]


def collect(
    model: ir.Model, tensors: Sequence[ir.Value], samples: Sequence[Sample], runtime: Runtime, label: str
) -> Statistics:
    """Workers decode, run and summarise a sample each; summaries merge in sample order, so the result is repeatable."""
    cores = runtime.threads or usable_cores()
    workers = min(cores, _MOST_WORKERS) if runtime.provider == CPU else 1
    axes = {name_of(value): axis for value, axis in channel_axes(model).items()}
    # The workers share the session's pool, and each joins in as one more thread.
    pooled = replace(runtime, threads=cores - workers + 1)
    taps = Taps(model, map(name_of, tensors), pooled, label, Settings(plan_memory=False))

    sources = {name_of(layer.source) for layer in find_layers(model).values()}

    def summarise(sample: Sample) -> Statistics:
        part: dict[str, TensorStats] = {}
        feed = sample.load()
        for name, arrays in taps.run(feed).items() if feed is not None else ():
            for array in arrays:
                if array.dtype.kind == "f" and (stats := observe(array, axes.get(name), sample.index)):
                    merge_into(part, {name: stats})
        if feed is not None and any(not part[name].usable for name in sources & part.keys()):
            _blame_the_data(sample, feed)
        return part

    total: dict[str, TensorStats] = {}
    for part in track(ordered_map(summarise, samples, workers), "Calibrating", len(samples)):
        merge_into(total, part)
    return with_responses(total, model)


def _blame_the_data(sample: Sample, feed: Feed) -> None:
    """A mask or a missing value may look the same, but those never reach a weighted layer."""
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
    """The statistics of this model's tensors, in its order, each with what its readers do to it."""
    values = (value for value in all_values(model) if value.name in statistics)
    return {
        name_of(value): replace(statistics[name_of(value)], response=Response(*response_to(value))) for value in values
    }
