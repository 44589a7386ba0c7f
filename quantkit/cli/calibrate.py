"""This module declares `quantkit calibrate` and lays out its result."""

from collections.abc import Mapping
from typing import Any

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts
from quantkit.options.catalog import CalibrateOptions
from quantkit.report.calibrations import Calibrated, CalibrationFacts
from quantkit.report.figures import counted, shape_text, size_text


def calibration_facts(report: CalibrationFacts, skipped: int = 0) -> list[tuple[str, str]]:
    """Return the labelled rows that describe a calibration. `skipped` counts the files that could not be read."""
    samples = f"{report.samples:,}{'' if report.real_data else ', random'}"
    if skipped:
        samples += f" ({counted(skipped, 'unreadable file')} skipped)"
    rows = [
        ("Samples", samples),
        ("Tensors", f"{report.tensors:,}"),
        ("Method", f"{report.method}, unless a later command asks for another"),
    ]
    if report.shard[1] > 1:
        rows.append(("Shard", "{} of {}".format(*report.shard)))
    if report.preprocessing:
        rows.append(("Images", _preprocessing_text(report.preprocessing)))
    return rows


def _preprocessing_text(steps: Mapping[str, Any]) -> str:
    """Say how the images were resized, coloured and normalised."""
    resizing = "each in its own shape" if steps["edges"] else f"{steps['resize']} to {shape_text(steps['size'])}"
    parts = [resizing, steps["color"]]
    for key in ("scale", "mean", "std"):
        numbers = ",".join(f"{number:.4g}" for number in steps[key])
        parts.append(f"{key} {numbers}")
    return ", ".join(parts)


def _render(report: Calibrated, verbose: bool) -> list[Block]:
    wrote = ("Wrote", f"{report.output} ({size_text(report.bytes)})")
    return [Facts([wrote, *calibration_facts(report.facts, report.skipped_images)])]


command = Command(
    "calibrate",
    "Record a model's activation statistics in a file.",
    "One pass over the data, in constant memory. quantize-static and export-table can then work out any method's "
    "ranges from the file alone.",
    ["quantkit calibrate model.onnx --data photos/ --preset imagenet -o model.calib"],
    [options.model_argument(), options.output("the calibration file"), *options.flags(CalibrateOptions)],
    _render,
)
