"""These functions open what a command was given: its runtime, its data, and its calibration."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from quantkit.backend.plan.targets import Target
from quantkit.calibration.file import Calibration, is_calibration_file, merge_shards
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.tables.formats import read_table
from quantkit.calibration.tables.table import Table
from quantkit.commands.idle_options import warn_of_idle_data_options
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note
from quantkit.data.config import DataConfig
from quantkit.data.dataset import Dataset
from quantkit.files.ledger import note_input
from quantkit.graph.load import ModelSource, Source
from quantkit.hub.address import address_of
from quantkit.hub.fetch import fetch
from quantkit.options.catalog import CalibrationSource, DataOptions, MethodOptions, RuntimeOptions, Shapes, TaskName
from quantkit.runtime.providers import Runtime, choose_runtime
from quantkit.workloads.bundle import data_specs, open_bundle
from quantkit.workloads.choose import brings_whole_feeds, choose_workload
from quantkit.workloads.workload import Workload

RANDOM_DATA_WARNING = (
    "Random data calibrates poorly: the result is fit for timing, but its accuracy is unknown. Use --data."
)


def runtime_of(options: RuntimeOptions) -> Runtime:
    return choose_runtime(options.get("provider", "cpu"), options.get("provider_option"), options.get("threads"))


def open_workload(model: ModelSource, options: DataOptions, runtime: Runtime, task: TaskName = "auto") -> Workload:
    """Open a model or a folder, and choose the kind of workload that feeds it and runs it."""
    bundle = open_bundle(model)
    data, whole_feeds = brings_whole_feeds(bundle, DataConfig.of(options))
    return choose_workload(bundle, runtime, data, task, whole_feeds)


def given_samples(workload: Workload, has_labels: bool = False) -> Dataset | None:
    """Open the user's samples, if there are any, and warn of the data options that have no effect on them."""
    samples = workload.open_samples(workload.data)
    warn_of_idle_data_options(workload, [samples] if samples else [], has_labels)
    return samples


def method_of(options: MethodOptions, stored: Calibration | Table | None = None) -> RangeMethod:
    """Choose the range method from the options, or else from the stored calibration. Refuse contradictions."""
    if isinstance(stored, Table):
        if options.keys() & {"method", "percentile"}:
            raise UsageError(
                "A table holds finished ranges, so --method cannot apply. Pass a file from `quantkit calibrate`."
            )
        return RangeMethod("minmax")
    recorded = stored.method if stored else RangeMethod()
    name = options.get("method", "percentile" if "percentile" in options else recorded.name)
    if "percentile" in options and name != "percentile":
        raise UsageError(f"--percentile has no effect on --method {name}. Use --method percentile, or drop it.")
    if "percentile" in options and "method" not in options and recorded.name != name:
        note("--percentile was given, so the method is percentile.")
    return RangeMethod(name, options.get("percentile", recorded.percentile))


def static_shapes(source: Source, given: Shapes, target: Target) -> Shapes:
    """Return a static shape for each input. A dynamic batch becomes 1, and other dynamic sizes are refused."""
    shapes = {}
    for spec in data_specs(source, given):
        if spec.shape is None or None in spec.shape[1:]:
            raise UsageError(
                f"The {target.name} target needs static shapes. Fix the input's with --input-shape {spec.name}=1x..."
            )
        if None in spec.shape:
            note(f"The dynamic batch of {spec.name!r} is fixed at 1, because {target.name} needs static shapes.")
        shapes[spec.name] = tuple(1 if size is None else size for size in spec.shape)
    return shapes


def open_calibration(given: CalibrationSource | Sequence[CalibrationSource]) -> Calibration | Table:
    """Read calibration files and merge them into one, or read a single table of ranges."""
    sources = find_calibration(given)
    tables = [source for source in sources if isinstance(source, Path) and not is_calibration_file(source)]
    if not sources or (tables and len(sources) > 1):
        raise UsageError("Pass the calibration files of one run, or a single table: tables cannot be merged.")
    return read_table(tables[0]) if tables else merge_shards(sources)


def find_calibration(given: CalibrationSource | Sequence[CalibrationSource]) -> list[Path | bytes]:
    """List the calibration files and tables that were given, and note them as inputs."""
    sources: list[Path | bytes] = []
    named = [given] if isinstance(given, str | bytes | PathLike) else given
    for source in named:
        if isinstance(source, bytes):
            sources.append(source)
            continue
        address = address_of(source)
        path = fetch(address).path if address else Path(source)
        if path.is_dir():
            found = [file for file in sorted(path.rglob("[!.]*")) if is_calibration_file(file)]
            if not found:
                raise QuantkitError(f"{path}: holds no calibration files. Make them with `quantkit calibrate`.")
            sources += found
        elif not path.exists():
            raise QuantkitError(f"{path}: no such file. Make it with `quantkit calibrate`.")
        else:
            note_input(path)
            sources.append(path)
    return sources
