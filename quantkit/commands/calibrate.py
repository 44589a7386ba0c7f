"""`quantkit calibrate` stores the statistics of a model's activations in a file."""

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
from quantkit.pipeline.ranges import preprocessing_of
from quantkit.report.calibrations import Calibrated, CalibrationFacts
from quantkit.report.figures import counted
from quantkit.workloads.workload import Workload


def calibrate(model: ModelSource, output: StrPath | None, options: CalibrateOptions) -> CommandResult:
    """Run the float model on this shard of the samples, and write the statistics of every float activation."""
    DataConfig.of(options).require_samples()
    method = method_of(options)
    index, shards = options.get("shard", (1, 1))
    if not 1 <= index <= shards:
        raise UsageError(f"--shard {index}/{shards}: I counts from 1 to N.")
    destination = writable(output, FileKind.CALIBRATION)
    workload = open_workload(model, options, runtime_of(options))
    open_float = cache(workload.open_float)
    given = given_samples(workload)
    if given:
        dataset = workload.affordable(given)
    else:
        _, dataset = workload.synthetic_samples(open_float, {}, to_fit=False)
    if not dataset.real:
        warn(RANDOM_DATA_WARNING)
    shard = replace(dataset, samples=dataset.samples[index - 1 :: shards])
    part_datasets = workload.part_feeds(workload.completed(shard, open_float) if given else shard, open_float)
    open_float.cache_clear()
    statistics, internal = _statistics(workload, part_datasets)
    data_hash = _data_hash(dataset, workload.data.seed, is_sharded=shards > 1)
    parts = workload.bundle.parts
    first_dataset = next(iter(part_datasets.values()))
    _, first_feed = next(feeds(first_dataset.samples), (None, {}))
    calibration = Calibration(
        statistics,
        joined_hash(fingerprint(part.model) for part in parts.values()),
        method,
        shard.count,
        data_hash,
        dataset.real,
        asdict(dataset.preprocessing) if dataset.preprocessing else None,
        {name: list(array.shape) for name, array in first_feed.items()},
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


def _data_hash(dataset: Dataset, seed: int | None, is_sharded: bool) -> str:
    """Identify the samples. Shards merge only if this is the same in all, so for them it covers the contents too."""
    identity: list[object] = [dataset.names, seed]
    if is_sharded:
        identity.append(dataset.digest())
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _statistics(workload: Workload, part_datasets: Mapping[str, Dataset]) -> tuple[Statistics, frozenset[str]]:
    """Collect every part's statistics. Also return the names of the tensors that only the prepared model has."""
    statistics = {}
    internal = set()
    parts = workload.bundle.parts
    for part, dataset in part_datasets.items():
        source = parts[part]
        model = prepared(source.model)
        original_names = {name_of(value) for value in all_values(source.model)}
        collected = collect(model, float_activations(model), dataset.samples, workload.runtime, source.label)
        for name, stats in collected.items():
            key = tensor_name(part, name, parts) if len(parts) > 1 else name
            statistics[key] = stats
            if name not in original_names:
                internal.add(key)
    non_finite = [name for name, stats in statistics.items() if not stats.finite]
    if non_finite:
        tensors = counted(len(non_finite), "tensor")
        warn(f"{tensors} held non-finite values and will stay float, such as {non_finite[0]!r}.")
    return statistics, frozenset(internal)


def describe(calibration: Calibration) -> CalibrationFacts:
    """Summarise a calibration for the reports of `calibrate` and `inspect`."""
    preprocessing = preprocessing_of(calibration)
    return CalibrationFacts(
        format_version=calibration.version,
        fingerprint=calibration.fingerprint,
        method=calibration.method.name,
        percentile=calibration.method.percentile,
        samples=calibration.samples,
        real_data=calibration.real_data,
        shard=calibration.shard,
        preprocessing=asdict(preprocessing) if preprocessing else None,
        tensors=len(calibration.statistics),
        non_finite_tensors=[name for name, stats in calibration.statistics.items() if not stats.finite],
    )
