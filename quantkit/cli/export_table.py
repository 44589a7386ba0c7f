"""This module declares `quantkit export-table` and lays out its result."""

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts
from quantkit.options.catalog import TABLE_FORMAT, TableOptions
from quantkit.report.calibrations import ExportedTable
from quantkit.report.figures import counted

_VARIANTS = {"nvidia": "NVIDIA's algorithm", "quantkit": "quantkit's variant; --format trt has NVIDIA's"}


def _render(report: ExportedTable, verbose: bool) -> list[Block]:
    method = f", by {report.method}" if report.method else ""
    if report.entropy_variant:
        method += f" ({_VARIANTS[report.entropy_variant]})"
    return [Facts([("Wrote", f"{report.output} ({report.format}): {counted(report.tensors, 'range')}{method}")])]


command = Command(
    "export-table",
    "Write ranges as a TensorRT or ONNX Runtime table.",
    "CALIBRATION is the file or the shards of one `calibrate` run, or a table or Q/DQ model to convert. "
    "Tables serve TensorRT 10 and older; `quantize-static --target tensorrt` serves every version.",
    ["quantkit export-table model.calib -o model.cache --format trt --method entropy"],
    [
        options.model_argument("calibration", nargs=-1, required=True),
        options.output("the table"),
        options.Flag("format", TABLE_FORMAT, required=True),
        *options.flags(TableOptions),
    ],
    _render,
)
