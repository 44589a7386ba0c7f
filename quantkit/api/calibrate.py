"""quantkit calibrate"""

import hashlib
import json
from dataclasses import asdict, replace
from typing import Unpack

from quantkit.api.command import Result, command
from quantkit.api.inputs import RANDOM_DATA_WARNING, dataset_of, load_for, method_of, require_data, runtime_of
from quantkit.calibration.collect import collect, float_activations
from quantkit.calibration.file import FORMAT_VERSION, Calibration, encode
from quantkit.core.atomic import write_bytes
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.core.options import CalibrateOptions, StrPath
from quantkit.core.types import Report
from quantkit.core.wording import counted
from quantkit.data.dataset import feeds
from quantkit.graph.load import ModelSource, fingerprint
from quantkit.graph.nodes import all_values, name_of
from quantkit.graph.prepare import prepared


@command(CalibrateOptions)
def calibrate(model: ModelSource, output: StrPath | None = None, **options: Unpack[CalibrateOptions]) -> Result:
    """Record statistics of every float activation in one pass over the data."""
    require_data(options)
    method, runtime = method_of(options), runtime_of(options)
    index, shards = options.get("shard", (1, 1))
    if not 1 <= index <= shards:
        raise UsageError(f"--shard {index}/{shards}: I counts from 1 to N.")
    source, destination = load_for(output, model, options)
    dataset = dataset_of(source, options)
    assert dataset is not None
    if not dataset.real:
        warn(RANDOM_DATA_WARNING)
    samples = dataset.samples[index - 1 :: shards]
    ready = prepared(source.model)
    statistics = collect(ready, float_activations(ready), samples, runtime, source.label)
    if unbounded := [name for name, stats in statistics.items() if not stats.finite]:
        warn(
            f"{counted(len(unbounded), 'tensor')} held non-finite values and will stay float, such as {unbounded[0]!r}."
        )
    names = [name for sample in dataset.samples for name in sample.names]
    _, first = next(feeds(samples), (None, {}))
    calibration = Calibration(
        statistics,
        fingerprint(source.model),
        method,
        replace(dataset, samples=samples).count,
        hashlib.sha256(json.dumps([names, options.get("seed", 0)]).encode()).hexdigest()[:16],
        dataset.real,
        asdict(dataset.recipe) if dataset.recipe else None,
        {name: list(array.shape) for name, array in first.items()},
        frozenset(statistics) - {name_of(value) for value in all_values(source.model)},
        (index, shards),
    )
    content = encode(calibration)
    if destination:
        write_bytes(destination, content)
    written = {"model": source.label, "output": destination and str(destination), "bytes": len(content)}
    return Result(written | describe(calibration) | {"skipped_images": len(dataset.skipped)}, content=content)


def describe(calibration: Calibration) -> Report:
    return {
        "format_version": FORMAT_VERSION,
        "fingerprint": calibration.fingerprint,
        "method": calibration.method.name,
        "percentile": calibration.method.percentile,
        "samples": calibration.samples,
        "real_data": calibration.real_data,
        "shard": calibration.shard,
        "preprocessing": calibration.preprocessing,
        "tensors": len(calibration.statistics),
        "non_finite_tensors": [name for name, stats in calibration.statistics.items() if not stats.finite],
    }
