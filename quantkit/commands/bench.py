"""`quantkit bench` times models against each other."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Literal, cast

import numpy as np

from quantkit.calibration.file import Calibration
from quantkit.calibration.tables.formats import write_table
from quantkit.commands.export_table import table_of
from quantkit.commands.inputs import given_samples, open_calibration
from quantkit.commands.result import CommandResult
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.data.config import DataConfig
from quantkit.data.iterables import given_feeds
from quantkit.data.recording import is_recording
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.latency import Contender, clock_for, machine, summarise, time_in_turns
from quantkit.evaluate.memory import peak_memory
from quantkit.evaluate.profile import by_operator, profiling
from quantkit.files.atomic import scratch_folder
from quantkit.graph.load import ModelSource
from quantkit.graph.save import save
from quantkit.options.catalog import BenchOptions, StrPath
from quantkit.report.models import IntegerShare, Kernel
from quantkit.report.timings import Benchmarked, Footprint, PartTiming, Timed
from quantkit.report.verdict import Clock, Gate, GateName
from quantkit.report.wording import gate_failures
from quantkit.runtime.providers import CPU, Runtime, choose_runtime, short_name
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle, open_bundle, role_of
from quantkit.workloads.choose import brings_whole_feeds, choose_workload
from quantkit.workloads.race import PartTimes, Stopwatch, is_part_slower
from quantkit.workloads.workload import Phase, Workload


def bench(given: Sequence[ModelSource], options: BenchOptions) -> CommandResult:
    """Time the models in turns, at each thread count and batch size. Speed-ups are over the first model."""
    if not given:
        raise UsageError("Pass a model.")
    if "min_speedup" in options and len(given) < 2:
        raise UsageError("--min-speedup compares with the first model. Pass the float model, then the quantized one.")
    if "calibration" in options and short_name(options.get("provider", "cpu")) != "tensorrt":
        raise UsageError("--calibration hands a table to TensorRT. Use it with --provider tensorrt.")
    runtime = choose_runtime(options.get("provider", "cpu"), options.get("provider_option"))
    bundles = [open_bundle(model, nested=is_recording(DataConfig.of(options).path)) for model in given]
    data, whole_feeds = brings_whole_feeds(bundles[0], DataConfig.of(options))
    # Shapes for a decoder's other inputs ask for that one step.
    whole_feeds = whole_feeds or bool(data.input_shape.keys() - {"input_ids"})
    if data.path is None and data.data is not None:
        data = replace(data, data=list(islice(given_feeds(data), data.limit)))  # Every model reads it.
    if is_recording(data.path):
        bundles = [_with_recorded_digests(bundle, bundles[0]) for bundle in bundles]
    workloads = [choose_workload(bundle, runtime, data, whole_feeds=whole_feeds) for bundle in bundles]
    default_runs, default_warmup = workloads[0].bench_runs
    runs = options.get("runs", default_runs)
    warmup = options.get("warmup", default_warmup)
    rows: list[Timed] = []
    with scratch_folder() as folder:
        runtimes = [runtime] * len(workloads)
        if "calibration" in options:
            # The first of several models is the baseline, which must stay float.
            first_in_int8 = 1 if len(workloads) > 1 else 0
            in_int8 = with_tensorrt_table(runtime, options["calibration"], folder)
            runtimes[first_in_int8:] = [in_int8] * (len(workloads) - first_in_int8)
        models = [_TimedModel(workload, folder / f"{index}.onnx") for index, workload in enumerate(workloads)]
        for threads in _sweep(options.get("threads")):
            for batch in _sweep(options.get("batch_size")):
                threaded = [replace(own, threads=threads) for own in runtimes]
                rows += _measure(models, threaded, batch, runs, warmup, options.get("profile", False))
    gates = []
    if "min_speedup" in options:
        # Each setting has a row for each model, and the first of those is the baseline.
        speedups = [row.timing.speedup for index, row in enumerate(rows) if index % len(given) != 0]
        gates.append(Gate.held(GateName.MIN_SPEEDUP, options["min_speedup"], min(speedups)))
    failures = gate_failures(gates)
    inputs: Literal["real", "generated"] = "real" if data.is_real else "generated"
    result = Benchmarked(runtime.name, machine(), inputs, runs, warmup, rows, gates, failures, clock_for(runtime))
    return CommandResult(result, missed=f"{failures[0]}. --profile shows where the time goes." if failures else None)


def _with_recorded_digests(bundle: Bundle, recorded: Bundle) -> Bundle:
    """Give a model the digests of the recorded one, so that it is fed the calls that were recorded for that."""
    counterparts = (
        recorded.parts if len(bundle.parts) > 1 else dict(zip(bundle.parts, recorded.parts.values(), strict=False))
    )
    parts = {name: replace(part, digest=counterparts.get(name, part).digest) for name, part in bundle.parts.items()}
    return replace(bundle, parts=parts)


def _sweep(given: int | Sequence[int] | None) -> list[int | None]:
    """List the values to try for an option. None stands for its default."""
    return [None] if given is None else [int(value) for value in np.atleast_1d(given)]


def with_tensorrt_table(runtime: Runtime, calibration: StrPath, folder: Path) -> Runtime:
    """Hand TensorRT the calibration as a table. It is written as flatbuffers, whose reader takes any tensor name."""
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


class _TimedModel:
    """This model is timed from its files, as a program would load it. One that has no file is saved to `spare`."""

    def __init__(self, workload: Workload, spare: Path) -> None:
        self.workload = workload
        self.samples = given_samples(workload)
        self.paths = {name: part.path or spare for name, part in workload.bundle.parts.items()}
        for part in workload.bundle.parts.values():
            if part.path is None:
                save(part.model, spare)
        self._census: dict[str, list[Kernel]] = {}
        self.stopwatch = Stopwatch(clock_for(workload.runtime))

    def prepare(self, runtime: Runtime, batch: int | None, profile: bool) -> list[tuple[Footprint, Phase]]:
        """Load the model, and return each phase to be timed with its footprint: size, load time, memory and kernels."""
        parts = self.workload.bundle.parts
        sessions: dict[str, Session] = {}
        load_ms = 0.0

        @cache
        def open_part(name: str) -> Session:
            nonlocal load_ms
            start = time.perf_counter()
            sessions[name] = Session(self.paths[name], runtime, parts[name].label)
            load_ms += 1000 * (time.perf_counter() - start)
            return sessions[name]

        # A single model is timed through its bound session, with nothing in between.
        opener = cast(Callable[[str], Session], self.stopwatch.watching(open_part)) if len(parts) > 1 else open_part
        phases = self.workload.phases(opener, self.samples, batch)
        for phase in phases:
            phase.calls[0]()  # A part is opened when it first runs.
        counts_on_cpu = [session.nodes_on_cpu() for session in sessions.values()]
        fallback_nodes = None if None in counts_on_cpu else sum(filter(None, counts_on_cpu))
        rows = []
        for index, phase in enumerate(phases):
            memory = peak_memory(self.paths[next(iter(sessions))], runtime, phase.feed) if phase.feed else None
            footprint = Footprint(
                model=self.workload.bundle.label,
                threads=runtime.threads,
                batch_size=phase.batch,
                bytes=sum(parts[name].size for name in sessions),
                load_ms=load_ms,
                peak_memory_bytes=memory,
                integer_kernels=self._kernels(sessions) if runtime.provider == CPU else None,
                fallback_nodes=fallback_nodes,
                profile_ms=self._profile(runtime, batch, index) if profile else None,
                phase=phase.name,
            )
            rows.append((footprint, phase))
        return rows

    def contender(self, phase: Phase, clock: Clock) -> Contender:
        """Return a phase's calls for timing. In a folder, each also books its time to the parts."""
        if len(self.paths) == 1:
            return Contender(phase.calls, clock)
        return Contender([partial(self.stopwatch.run, call) for call in phase.calls], clock, self.stopwatch.book)

    def _kernels(self, names: Collection[str]) -> IntegerShare:
        """Count the integer kernels of the named parts. Each part is examined only once."""
        kernels = []
        for name in names:
            if name not in self._census:
                part = self.workload.bundle.parts[name]
                self._census[name] = kernel_census(part.model, part.label)
            kernels += self._census[name]
        return integer_share(kernels)

    def _profile(self, runtime: Runtime, batch: int | None, phase: int) -> dict[str, float]:
        """Run one phase under the runtime's profiler, and return the milliseconds of each operator."""
        with profiling(runtime) as profiler:
            open_part = cache(lambda name: profiler.open(self.paths[name], self.workload.bundle.parts[name].label))
            phases = self.workload.phases(open_part, self.samples, batch)
            return by_operator(profiler.time(phases[phase].calls[0]))


def _measure(
    models: list[_TimedModel], runtimes: list[Runtime], batch: int | None, runs: int, warmup: int, profile: bool
) -> list[Timed]:
    """Time the models at one setting. Return every model's row for the first phase, then those for the next."""
    prepared = [model.prepare(runtime, batch, profile) for model, runtime in zip(models, runtimes, strict=True)]
    clock = clock_for(runtimes[0])
    if len({len(phases) for phases in prepared}) > 1:
        raise UsageError("Some of these models generate text and some do not. Time each kind by itself.")
    rows: list[Timed] = []
    for same_phase in zip(*prepared, strict=True):
        contenders = [model.contender(phase, clock) for model, (_, phase) in zip(models, same_phase, strict=True)]
        times = time_in_turns(contenders, runs, warmup)
        timings = summarise(times, [phase.count for _, phase in same_phase])
        part_times = [model.stopwatch.reset() for model in models]
        for model, (footprint, _), timing, own_times in zip(models, same_phase, timings, part_times, strict=True):
            parts = _part_timings(model.workload.bundle, own_times, part_times[0])
            _warn_of_slower_parts(footprint, parts)
            rows.append(Timed(footprint, timing, parts))
    return rows


def _part_timings(bundle: Bundle, times: PartTimes, baseline_times: PartTimes) -> list[PartTiming]:
    """Return the time of each model of a folder, against that of its counterpart in the first folder."""
    if len(bundle.parts) == 1:
        return []
    baselines = {role_of(name): milliseconds for name, milliseconds in baseline_times.items()}
    rows = []
    for name, part in bundle.parts.items():
        row = PartTiming(name, part.size)
        if name in times:
            median_ms = float(np.median(times[name]))
            row = replace(row, median_ms=median_ms)
            if baseline := baselines.get(role_of(name)):
                speedup = float(np.median(baseline)) / median_ms
                row = replace(row, speedup=speedup, slower=speedup < 1 and is_part_slower(baseline, times[name]))
        rows.append(row)
    return rows


def _warn_of_slower_parts(footprint: Footprint, parts: Sequence[PartTiming]) -> None:
    during = f" in the {footprint.phase} phase" if footprint.phase else ""
    for part in parts:
        if part.slower:
            warn(
                f"{part.name} of {footprint.model} is slower than in the first folder{during}, "
                f"with {part.speedup:.2f} times its speed."
            )
