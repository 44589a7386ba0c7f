"""quantkit calibrate"""

import hashlib
import json
from dataclasses import asdict, replace

from quantkit.calibration.collect import collect, float_activations
from quantkit.calibration.file import Calibration, encode
from quantkit.commands.inputs import RANDOM_DATA_WARNING, dataset_of, method_of, recipe_of, require_data, runtime_of
from quantkit.commands.result import CommandResult
from quantkit.core.atomic import writable, write_bytes
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.core.options import CalibrateOptions, StrPath
from quantkit.core.wording import counted
from quantkit.data.dataset import feeds
from quantkit.graph.fingerprint import fingerprint, semantics
from quantkit.graph.load import ModelSource, load
from quantkit.graph.nodes import all_values, name_of
from quantkit.graph.passes.prepare import prepared
from quantkit.report.calibrations import Calibrated, CalibrationFacts


def calibrate(model: ModelSource, output: StrPath | None, options: CalibrateOptions) -> CommandResult:
    require_data(options)
    method, runtime = method_of(options), runtime_of(options)
    index, shards = options.get("shard", (1, 1))
    if not 1 <= index <= shards:
        raise UsageError(f"--shard {index}/{shards}: I counts from 1 to N.")
    destination, source = writable(output), load(model)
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
    # Shards merge only if this is the same in all, so it covers what the samples hold and not only their names.
    identity = [dataset.names, options.get("seed", 0), *([dataset.digest()] if shards > 1 else [])]
    _, first = next(feeds(samples), (None, {}))
    calibration = Calibration(
        statistics,
        fingerprint(source.model),
        method,
        replace(dataset, samples=samples).count,
        hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16],
        dataset.real,
        asdict(dataset.recipe) if dataset.recipe else None,
        {name: list(array.shape) for name, array in first.items()},
        frozenset(statistics) - {name_of(value) for value in all_values(source.model)},
        (index, shards),
        semantics(source.model),
    )
    content = encode(calibration)
    if destination:
        write_bytes(destination, content)
    written = str(destination) if destination else None
    return CommandResult(
        Calibrated(source.label, written, len(content), describe(calibration), len(dataset.skipped)), content=content
    )


def describe(calibration: Calibration) -> CalibrationFacts:
    return CalibrationFacts(
        calibration.version,
        calibration.fingerprint,
        calibration.method.name,
        calibration.method.percentile,
        calibration.samples,
        calibration.real_data,
        calibration.shard,
        asdict(recipe) if (recipe := recipe_of(calibration)) else None,
        len(calibration.statistics),
        [name for name, stats in calibration.statistics.items() if not stats.finite],
    )
