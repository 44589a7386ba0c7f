"""quantkit calibrate"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache

from quantkit.calibration.collect import collect, float_activations
from quantkit.calibration.file import FORMAT_VERSION, Calibration, encode, tensor_name
from quantkit.calibration.statistics import Statistics
from quantkit.commands.inputs import RANDOM_DATA_WARNING, given_samples, method_of, open_workload, runtime_of
from quantkit.commands.result import CommandResult
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.data.config import DataConfig
from quantkit.data.dataset import Dataset, feeds
from quantkit.export.overwriting import FileKind, writable
from quantkit.files.atomic import write_bytes
from quantkit.graph.fingerprint import fingerprint, joined_hash, semantics
from quantkit.graph.load import ModelSource
from quantkit.graph.nodes import all_values, name_of
from quantkit.options.catalog import CalibrateOptions, StrPath
from quantkit.passes.prepare.prepare import prepared
from quantkit.pipeline.ranges import recipe_of
from quantkit.report.calibrations import Calibrated, CalibrationFacts
from quantkit.report.figures import counted
from quantkit.workloads.workload import Workload


def calibrate(model: ModelSource, output: StrPath | None, options: CalibrateOptions) -> CommandResult:
    DataConfig.of(options).require_samples()
    method = method_of(options)
    index, shards = options.get("shard", (1, 1))
    if not 1 <= index <= shards:
        raise UsageError(f"--shard {index}/{shards}: I counts from 1 to N.")
    destination = writable(output, FileKind.CALIBRATION)
    workload = open_workload(model, options, runtime_of(options))
    open_float = cache(workload.open_float)
    given = given_samples(workload)
    dataset = workload.affordable(given) if given else workload.synthetic_samples(open_float, {}, to_fit=False)[1]
    if not dataset.real:
        warn(RANDOM_DATA_WARNING)
    share = replace(dataset, samples=dataset.samples[index - 1 :: shards])
    fed = workload.part_feeds(workload.completed(share, open_float) if given else share, open_float)
    open_float.cache_clear()
    statistics, internal = _statistics(workload, fed)
    # Shards merge only if this is the same in all, so it covers what the samples hold and not only their names.
    identity = [dataset.names, workload.data.seed, *([dataset.digest()] if shards > 1 else [])]
    parts = workload.bundle.parts
    _, first = next(feeds(next(iter(fed.values())).samples), (None, {}))
    calibration = Calibration(
        statistics,
        joined_hash(fingerprint(part.model) for part in parts.values()),
        method,
        share.count,
        hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16],
        dataset.real,
        asdict(dataset.recipe) if dataset.recipe else None,
        {name: list(array.shape) for name, array in first.items()},
        internal,
        (index, shards),
        joined_hash(semantics(part.model) for part in parts.values()),
    )
    if len(parts) > 1:
        calibration = replace(calibration, version=FORMAT_VERSION, parts=tuple(parts))
    content = encode(calibration)
    if destination:
        write_bytes(destination, content)
    written = str(destination) if destination else None
    outcome = Calibrated(workload.bundle.label, written, len(content), describe(calibration), len(dataset.skipped))
    return CommandResult(outcome, content=content)


def _statistics(workload: Workload, fed: Mapping[str, Dataset]) -> tuple[Statistics, frozenset[str]]:
    """With the names of the tensors that only the normalised model has."""
    statistics, internal = {}, set()
    parts = workload.bundle.parts
    for part, data in fed.items():
        source = parts[part]
        ready = prepared(source.model)
        own = {name_of(value) for value in all_values(source.model)}
        for name, stats in collect(
            ready, float_activations(ready), data.samples, workload.runtime, source.label
        ).items():
            key = tensor_name(part, name) if len(parts) > 1 else name
            statistics[key] = stats
            internal |= set() if name in own else {key}
    if unbounded := [name for name, stats in statistics.items() if not stats.finite]:
        warn(
            f"{counted(len(unbounded), 'tensor')} held non-finite values and will stay float, such as {unbounded[0]!r}."
        )
    return statistics, frozenset(internal)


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
