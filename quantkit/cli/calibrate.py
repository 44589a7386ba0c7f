"""quantkit calibrate"""

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts
from quantkit.options.catalog import CalibrateOptions
from quantkit.report.calibrations import Calibrated, CalibrationFacts
from quantkit.report.figures import counted, shape_text, size_text


def calibration_facts(report: CalibrationFacts, skipped: int = 0) -> list[tuple[str, str]]:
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
    if steps := report.preprocessing:
        numbers = ", ".join(
            f"{key} {','.join(f'{each:.4g}' for each in steps[key])}" for key in ("scale", "mean", "std")
        )
        fit = "each in its own shape" if steps["edges"] else f"{steps['resize']} to {shape_text(steps['size'])}"
        rows.append(("Images", f"{fit}, {steps['color']}, {numbers}"))
    return rows


def _render(report: Calibrated, verbose: bool) -> list[Block]:
    return [
        Facts(
            [
                ("Wrote", f"{report.output} ({size_text(report.bytes)})"),
                *calibration_facts(report.facts, report.skipped_images),
            ]
        )
    ]


command = Command(
    "calibrate",
    "Record a model's activation statistics in a file.",
    "One pass over the data, in constant memory. quantize-static and export-table can then work out any method's "
    "ranges from the file alone.",
    ["quantkit calibrate model.onnx --data photos/ --preset imagenet -o model.calib"],
    [options.model_argument(), options.output("the calibration file"), *options.flags(CalibrateOptions)],
    _render,
)
