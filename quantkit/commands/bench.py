"""quantkit bench"""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from quantkit.calibration.file import Calibration
from quantkit.calibration.tables.formats import write_table
from quantkit.commands.export_table import table_of
from quantkit.commands.inputs import data_specs, dataset_of, open_calibration
from quantkit.commands.result import CommandResult
from quantkit.core.atomic import scratch_folder
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.options import BenchOptions, JudgeOptions, StrPath
from quantkit.core.types import Feed
from quantkit.data.dataset import feeds
from quantkit.data.generated import generated_feed
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.latency import machine, summarise, time_by_operator, time_in_turns
from quantkit.evaluate.memory import peak_memory
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import input_specs
from quantkit.graph.save import save
from quantkit.report.timings import Benchmarked, Footprint, Timed
from quantkit.report.verdict import Gate, GateName
from quantkit.report.wording import gate_failures
from quantkit.runtime.providers import CPU, Runtime, choose_runtime, short_name
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import open_bundle
from quantkit.workloads.generation.phases import TEXT_RUNS, TEXT_WARMUP, time_generators
from quantkit.workloads.generation.workload import generates

_MOST_SAMPLES = 16
DEFAULT_RUNS, DEFAULT_WARMUP = 50, 5


def bench(given: Sequence[ModelSource], options: BenchOptions) -> CommandResult:
    if not given:
        raise UsageError("Pass a model.")
    if "min_speedup" in options and len(given) < 2:
        raise UsageError("--min-speedup compares with the first model. Pass the float model, then the quantized one.")
    if "calibration" in options and short_name(options.get("provider", "cpu")) != "tensorrt":
        raise UsageError("--calibration hands a table to TensorRT. Use it with --provider tensorrt.")
    runtime = choose_runtime(options.get("provider", "cpu"), options.get("provider_option"))
    thread_counts, batch_sizes = _sweep(options.get("threads")), _sweep(options.get("batch_size"))
    bundles = [
        open_bundle(model, generates(cast(JudgeOptions, options)) and "input_shape" not in options) for model in given
    ]
    generative = any(bundle.chains for bundle in bundles)
    if generative and not all(bundle.chains for bundle in bundles):
        raise UsageError("Some of these models generate text and some do not. Time each kind by itself.")
    runs = options.get("runs", TEXT_RUNS if generative else DEFAULT_RUNS)
    warmup, rows = options.get("warmup", TEXT_WARMUP if generative else DEFAULT_WARMUP), []
    with scratch_folder() as folder:
        if "calibration" in options:
            runtime = with_tensorrt_table(runtime, options["calibration"], folder)
        entries = [
            _Entry(bundles.pop(0).entry, folder / f"{index}.onnx", options, batch_sizes, runtime)
            for index in range(0 if generative else len(given))
        ]
        for threads in thread_counts:
            if generative:
                rows += time_generators(bundles, replace(runtime, threads=threads), runs, warmup, options)
            for batch in batch_sizes if entries else ():
                rows += _measure(
                    entries, replace(runtime, threads=threads), batch, runs, warmup, options.get("profile", False)
                )
    later = [row.timing.speedup for index, row in enumerate(rows) if index % len(given)]
    gates = [Gate.held(GateName.MIN_SPEEDUP, options["min_speedup"], min(later))] if "min_speedup" in options else []
    failures, real = gate_failures(gates), bool(options.keys() & {"data", "reader"})
    result = Benchmarked(runtime.name, machine(), "real" if real else "generated", runs, warmup, rows, gates, failures)
    return CommandResult(result, missed=f"{failures[0]}. --profile shows where the time goes." if failures else None)


def _sweep(given: int | Sequence[int] | None) -> list[int | None]:
    return [None] if given is None else [int(each) for each in np.atleast_1d(given)]


def with_tensorrt_table(runtime: Runtime, calibration: StrPath, folder: Path) -> Runtime:
    """Always as flatbuffers, whose reader takes any tensor name."""
    found = open_calibration(calibration)
    table = table_of(found, found.method, symmetric=True) if isinstance(found, Calibration) else found
    path = folder / "calibration.flatbuffers"
    path.write_bytes(write_table(table, "flatbuffers"))
    # The provider joins the name onto its cache folder, which leaves an absolute path as it is.
    settings = {
        "trt_int8_enable": "True",
        "trt_int8_calibration_table_name": str(path),
        "trt_int8_use_native_calibration_table": "False",
    }
    return replace(runtime, options={**settings, **runtime.options})


class _Entry:
    """A model as a file, with its feeds. The graph itself is not kept, so that it holds no memory while timing."""

    def __init__(
        self, source: Source, spare: Path, options: BenchOptions, batch_sizes: list[int | None], runtime: Runtime
    ) -> None:
        self.label, self.size, self.path = source.label, source.size, source.path or spare
        if source.path is None:
            save(source.model, spare)
        dataset = dataset_of(source, options)
        specs = data_specs(source, options.get("input_shape", {}))
        self._feeds = (
            [feed for _, feed in feeds(dataset.spread(_MOST_SAMPLES).samples)] if dataset else [generated_feed(specs)]
        )
        self._free = {
            spec.name for spec in input_specs(source.model) if spec.shape is None or spec.shape[:1] == (None,)
        }
        batched = (array for name, array in self._feeds[0].items() if name in self._free or not self._free)
        self.batch = next((len(array) for array in batched if array.ndim), 1)
        if not self._free and (other := next((size for size in batch_sizes if size not in (None, self.batch)), None)):
            raise QuantkitError(
                f"{self.label}: has a fixed batch of {self.batch}, so --batch-size {other} cannot run. "
                "Export it with a dynamic batch."
            )
        self.kernels = integer_share(kernel_census(source.model, self.label)) if runtime.provider == CPU else None

    def feeds(self, batch: int | None) -> list[Feed]:
        if batch is None:
            return self._feeds
        return [
            {
                name: np.resize(array, (batch, *array.shape[1:])) if name in self._free else array
                for name, array in feed.items()
            }
            for feed in self._feeds
        ]


def _measure(
    entries: list[_Entry], runtime: Runtime, batch: int | None, runs: int, warmup: int, profile: bool
) -> list[Timed]:
    rows = []
    calls = []
    for entry in entries:
        own = entry.feeds(batch)
        start = time.perf_counter()
        session = Session(entry.path, runtime, entry.label)
        load_ms = 1000 * (time.perf_counter() - start)
        calls.append([session.bound(feed) for feed in own])
        memory = peak_memory(entry.path, runtime, own[0])
        spent = time_by_operator(entry.path, entry.label, runtime, own[0]) if profile else None
        rows.append(
            Footprint(
                entry.label,
                runtime.threads,
                batch or entry.batch,
                entry.size,
                load_ms,
                memory,
                entry.kernels,
                session.nodes_on_cpu(),
                spent,
            )
        )
    return list(map(Timed, rows, summarise(time_in_turns(calls, runs, warmup), [row.batch_size for row in rows])))
