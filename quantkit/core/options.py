"""The option groups that commands share. Each key is a flag's name, and a keyword of the Python API.

This module imports nothing heavy, so that `--help` stays quick.
"""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypedDict

StrPath = str | PathLike[str]

Method = Literal["auto", "minmax", "entropy", "percentile", "mse"]
TargetName = Literal["cpu", "arm", "tensorrt", "directml", "openvino", "qnn"]
ActivationType = Literal["uint8", "int8", "uint16", "int16"]
WeightType = Literal["int8", "uint8", "int4"]
QuantFormat = Literal["qdq", "qoperator"]
Effort = Literal["default", "high"]
Step = Literal["pair-limit", "bias-correction", "equalize", "smooth", "range-search", "rounding"]
TableFormat = Literal["trt", "flatbuffers", "json", "ort-json", "ort-text"]
Preset = Literal["imagenet", "inception", "yolo", "yolov3"]
Resize = Literal["stretch", "crop", "letterbox"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Layout = Literal["nchw", "nhwc"]
Color = Literal["rgb", "bgr", "gray"]

DEFAULT_PERCENTILE = 99.999


class DataReader(Protocol):
    """ONNX Runtime's `CalibrationDataReader`."""

    def get_next(self) -> Mapping[str, Any] | None: ...


DataSource = StrPath | Iterable[Mapping[str, Any]] | DataReader
# A file or a folder of shards, or the content that `calibrate` returned.
CalibrationSource = StrPath | bytes


class DataOptions(TypedDict, total=False):
    data: DataSource
    random: int
    reader: str
    limit: int
    seed: int
    input_shape: Mapping[str, Sequence[int]]
    tokenizer: StrPath
    preset: Preset
    size: int | Sequence[int]
    resize: Resize
    interpolation: Interpolation
    scale: float | Sequence[float]
    mean: float | Sequence[float]
    std: float | Sequence[float]
    layout: Layout
    color: Color


class MethodOptions(TypedDict, total=False):
    method: Method
    percentile: float


class QuantOptions(TypedDict, total=False):
    target: TargetName
    activation_type: ActivationType
    weight_type: WeightType
    per_channel: bool
    reduce_range: bool
    op_types: Sequence[str]
    include: Sequence[str]
    exclude: Sequence[str]
    skip: Sequence[Step]
    dry_run: bool
    force: bool


class GateOptions(TypedDict, total=False):
    min_sqnr: float
    min_agreement: float


class ProviderOptions(TypedDict, total=False):
    provider: str
    provider_option: Mapping[str, str]


class RuntimeOptions(ProviderOptions, total=False):
    threads: int


class CalibrateOptions(DataOptions, MethodOptions, RuntimeOptions, total=False):
    shard: tuple[int, int]


class QuantizeOptions(DataOptions, QuantOptions, GateOptions, RuntimeOptions, total=False):
    eval_data: DataSource


class StaticOptions(QuantizeOptions, MethodOptions, total=False):
    calibration: CalibrationSource | Sequence[CalibrationSource]
    quant_format: QuantFormat
    effort: Effort
    max_float: float
    html: StrPath


class DynamicOptions(QuantizeOptions, total=False):
    weight_only: bool
    block_size: int


class PreprocessOptions(TypedDict, total=False):
    input_shape: Mapping[str, Sequence[int]]
    opset: int


class TableOptions(MethodOptions, total=False):
    trt_version: int


class BenchOptions(DataOptions, ProviderOptions, total=False):
    threads: int | Sequence[int]
    batch_size: int | Sequence[int]
    runs: int
    warmup: int
    profile: bool
    min_speedup: float
    calibration: StrPath


class CompareOptions(DataOptions, GateOptions, RuntimeOptions, total=False):
    labels: StrPath
    metric: str
    layers: bool
    html: StrPath


class InspectOptions(TypedDict, total=False):
    target: TargetName
    input_shape: Mapping[str, Sequence[int]]
