"""Each command has a public function here, which takes its flags as keywords."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Unpack, cast

import onnx

from quantkit.api.command import Result, command, result_of
from quantkit.backend.plan.scheme import Scheme, choose_scheme
from quantkit.commands import bench as benching
from quantkit.commands import calibrate as calibrating
from quantkit.commands import compare as comparing
from quantkit.commands import export_table as exporting
from quantkit.commands import inspection
from quantkit.commands import preprocess as preprocessing
from quantkit.commands import quantize as quantizing
from quantkit.commands.compare_program import compare_program
from quantkit.commands.config import resolve
from quantkit.data.recording import is_recording
from quantkit.graph.load import ModelSource
from quantkit.hub.fetch import fetched
from quantkit.options.catalog import (
    TABLE_FORMAT,
    AutoOptions,
    BenchOptions,
    CalibrateOptions,
    CalibrationSource,
    CompareOptions,
    DynamicOptions,
    InspectOptions,
    PreprocessOptions,
    StaticOptions,
    StrPath,
    TableFormat,
    TableOptions,
)


def _local(model: ModelSource, options: Mapping[str, object]) -> ModelSource:
    """Download the model if it is on the hub. With a recording as the data, that may take several of its files."""
    data = options.get("data")
    return fetched(model, has_recording=isinstance(data, str | PathLike) and is_recording(Path(data)))


def _quantize(model: ModelSource, output: StrPath | None, scheme: Scheme | None, options: AutoOptions) -> Result:
    """Carry out one of the three quantize commands. With no scheme, the run chooses one."""
    config = resolve(_local(model, options), output, scheme, options)
    return result_of(quantizing.quantize(config))


@command(AutoOptions)
def quantize(model: ModelSource, output: StrPath | None = None, **options: Unpack[AutoOptions]) -> Result:
    """Measure the schemes that suit the model, and make the fastest one that meets the gates."""
    return _quantize(model, output, None, options)


@command(StaticOptions)
def quantize_static(model: ModelSource, output: StrPath | None = None, **options: Unpack[StaticOptions]) -> Result:
    """Quantize weights and activations, from data or a calibration, and check the result against float."""
    scheme = choose_scheme(options.get("quant_format", "qdq"), options)
    return _quantize(model, output, scheme, cast(AutoOptions, options))


@command(DynamicOptions)
def quantize_dynamic(model: ModelSource, output: StrPath | None = None, **options: Unpack[DynamicOptions]) -> Result:
    """Quantize the weights, and leave activations to be quantized at run time, or in float. No data is needed."""
    scheme = choose_scheme(
        "weight-only" if options.get("weight_only") else "dynamic", options, options.get("block_size")
    )
    return _quantize(model, output, scheme, cast(AutoOptions, options))


@command(CompareOptions)
def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    *,
    command: Sequence[StrPath] | None = None,
    **options: Unpack[CompareOptions],
) -> Result:
    """Measure how closely a quantized model, from any tool, follows its float original.

    With a `command`, run that Python program with each of the two, and compare its output and its time.
    """
    if command is not None:
        # A program, like a recording, shows how several files are used.
        models = (fetched(float_model, has_recording=True), fetched(quantized_model, has_recording=True))
        return result_of(compare_program(*models, command, options))
    float_model = _local(float_model, options)
    quantized_model = _local(quantized_model, options)
    return result_of(comparing.compare(float_model, quantized_model, options))


@command(BenchOptions)
def bench(models: ModelSource | Sequence[ModelSource], **options: Unpack[BenchOptions]) -> Result:
    """Time models in turns. Speed-ups are over the first."""
    sources = [models] if isinstance(models, str | PathLike | onnx.ModelProto) else list(models)
    return result_of(benching.bench([_local(source, options) for source in sources], options))


@command(InspectOptions)
def inspect(model: ModelSource | bytes, **options: Unpack[InspectOptions]) -> Result:
    """Describe a model or a calibration file. With a target, hold the model to that target's rules."""
    return result_of(inspection.inspect(model if isinstance(model, bytes) else fetched(model), options))


@command(CalibrateOptions)
def calibrate(model: ModelSource, output: StrPath | None = None, **options: Unpack[CalibrateOptions]) -> Result:
    """Record statistics of every float activation in one pass over the data."""
    return result_of(calibrating.calibrate(_local(model, options), output, options))


@command(TableOptions)
def export_table(
    calibration: CalibrationSource | Sequence[CalibrationSource],
    output: StrPath | None = None,
    *,
    format: TableFormat,
    **options: Unpack[TableOptions],
) -> Result:
    """Write the ranges of calibration files, of another table or of a Q/DQ model as a table."""
    return result_of(exporting.export_table(calibration, output, TABLE_FORMAT.checked("format", format), options))


@command(PreprocessOptions)
def preprocess(model: ModelSource, output: StrPath | None = None, **options: Unpack[PreprocessOptions]) -> Result:
    """Raise the opset, fold constants and BatchNorm, name the nodes and infer shapes."""
    return result_of(preprocessing.preprocess(fetched(model), output, options))
