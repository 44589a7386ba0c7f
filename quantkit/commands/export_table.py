"""`quantkit export-table` writes activation ranges as a table for TensorRT or ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import replace

from quantkit.calibration.file import Calibration
from quantkit.calibration.methods import RangeMethod, choose_range
from quantkit.calibration.tables.formats import write_table
from quantkit.calibration.tables.table import Table
from quantkit.commands.inputs import method_of, open_calibration
from quantkit.commands.result import CommandResult
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.export.overwriting import writable
from quantkit.files.atomic import write_bytes
from quantkit.numerics.ranges import nvidia_entropy_range
from quantkit.options.catalog import CalibrationSource, StrPath, TableFormat, TableOptions
from quantkit.report.calibrations import EntropyVariant, ExportedTable
from quantkit.report.figures import counted

# TensorRT refuses a scale of zero, which a tensor that was always zero would get.
_LEAST_AMAX = 1e-12


def export_table(
    calibration: CalibrationSource | Sequence[CalibrationSource],
    output: StrPath | None,
    format: TableFormat,
    options: TableOptions,
) -> CommandResult:
    """Write a calibration's ranges in the given format, or convert an existing table to it."""
    if "trt_version" in options and format != "trt":
        raise UsageError("--trt-version sets the header of a TensorRT cache. Use it with --format trt.")
    found = open_calibration(calibration)
    destination = writable(output)
    method = method_of(options, found)
    # Only the JSON formats store both ends of a range. The others store its largest magnitude.
    symmetric = format not in ("json", "ort-json")
    table = table_of(found, method, symmetric) if isinstance(found, Calibration) else found
    content = write_table(replace(table, trt_version=options.get("trt_version", table.trt_version)), format)
    if destination:
        write_bytes(destination, content)
    written = str(destination) if destination else None
    variant = _entropy_variant(method, symmetric) if isinstance(found, Calibration) else None
    report = ExportedTable(written, format, table.method, len(table.ranges), len(content), variant)
    return CommandResult(report, content=content)


def table_of(calibration: Calibration, method: RangeMethod, symmetric: bool) -> Table:
    """Choose an 8-bit range for each tensor of the user's own model, leaving out those that must stay float."""
    if calibration.parts:
        raise QuantkitError(
            f"The calibration is of {', '.join(calibration.parts)} together, and a table is for one model. "
            "Calibrate that file by itself."
        )
    own = {name: stats for name, stats in calibration.statistics.items() if name not in calibration.internal}
    if unusable := [name for name, stats in own.items() if not stats.usable]:
        warn(
            f"Left out {counted(len(unusable), 'tensor')} with non-finite or enormous values, which must stay float, "
            f"such as {unusable[0]!r}."
        )
    # Symmetric int8 runs from -127 to 127, which is one step fewer.
    steps = 254 if symmetric else 255
    variant = _entropy_variant(method, symmetric)
    ranges = {}
    for name, stats in own.items():
        if not stats.usable:
            continue
        if variant == "nvidia" and stats.histogram is not None:
            low, high = nvidia_entropy_range(stats.histogram, stats.extremes)
        else:
            low, high = choose_range(stats, method, steps, symmetric)
        is_wide_enough = not symmetric or max(-low, high) >= _LEAST_AMAX
        ranges[name] = (low, high) if is_wide_enough else (0.0, _LEAST_AMAX)
    return Table(ranges, method.name)


def _entropy_variant(method: RangeMethod, symmetric: bool) -> EntropyVariant | None:
    """Return whose entropy method a table gets. The symmetric formats are TensorRT's, and so get NVIDIA's."""
    if method.name != "entropy":
        return None
    return "nvidia" if symmetric else "quantkit"
