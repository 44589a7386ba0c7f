"""Every option is declared here once. Each key is a flag, a config key and a keyword of the Python API.

An option that is not given is absent, so its default lives where it is used. This module imports nothing heavy,
so that `--help` stays quick.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Annotated, Any, Literal, Protocol, TypedDict

from quantkit.options import kinds
from quantkit.options.declaration import Option
from quantkit.options.kinds import (
    CALIBRATION,
    COUNT,
    FILE,
    FLAG,
    HOOK,
    NATURAL,
    NUMBERS,
    PATH,
    choice,
    number,
    repeated,
)

StrPath = str | PathLike[str]

Method = Literal["auto", "minmax", "entropy", "percentile", "mse"]
TargetName = Literal["cpu", "vnni", "arm", "tensorrt", "directml", "openvino", "qnn", "webgpu", "cuda"]
ActivationType = Literal["uint8", "int8", "uint16", "int16", "fp8", "float16", "float32"]
WeightType = Literal["int8", "uint8", "int4", "fp8", "float16"]
QuantFormat = Literal["qdq", "qoperator"]
Effort = Literal["default", "high"]
Step = Literal[
    "pair-limit", "bias-correction", "equalize", "smooth", "range-search", "rounding", "token-scales", "repair", "fuse"
]
Loader = Literal["genai", "transformers.js"]
TableFormat = Literal["trt", "flatbuffers", "json", "ort-json", "ort-text"]
Preset = Literal["imagenet", "inception", "yolo", "yolov3"]
Resize = Literal["stretch", "crop", "letterbox"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Layout = Literal["nchw", "nhwc"]
Color = Literal["rgb", "bgr", "gray"]
PadSide = Literal["center", "bottom-right"]
TaskName = Literal[
    "auto", "none", "classify", "tag", "detect", "segment", "embed", "ctc", "generate", "audio", "retrieve", "answer"
]

DEFAULT_PERCENTILE = 99.999


class DataReader(Protocol):
    """A reader yields samples as ONNX Runtime's `CalibrationDataReader` does."""

    def get_next(self) -> Mapping[str, Any] | None: ...


DataSource = StrPath | Iterable[Mapping[str, Any]] | DataReader
# A calibration is given as a file, a folder of shards, or the content that `calibrate` returned.
CalibrationSource = StrPath | bytes


# Each of these declares an option under one heading of --help.
_data = partial(Option, "Data")
_images = partial(Option, "Images")
_ranges = partial(Option, "Ranges")
_own = partial(Option, "Options")
_quantization = partial(Option, "Quantization")
_runtime = partial(Option, "Runtime")
_task = partial(Option, "Task")
_search = partial(Option, "Search")
_gates = partial(Option, "Gates (exit 3 if missed)")

Shapes = Mapping[str, Sequence[int]]
Numbers = float | Sequence[float]
_SHAPE_EXAMPLE = "as in images=1x3x640x640. Repeatable."
_THREADS = "The runtime's threads. Default: a core each."
# This is far more than any range needs to settle.
_MOST_RANDOM = 100_000
_THREAD_COUNT = number("N", 1, 1024, whole=True)
_BY_CHANNEL = _images(NUMBERS, "One number, or one for each channel in the model's order.")
_HTML = _own(FILE, "Also write a self-contained report page, even if a gate is missed.")
_GLOBS = repeated(kinds.text("GLOB"))
TABLE_FORMAT = _own(choice(TableFormat), "The table's format.")


class ImageOptions(TypedDict, total=False):
    preset: Annotated[
        Preset, _images(choice(Preset), "How images are prepared; the flags below override single steps.")
    ]
    size: Annotated[int | Sequence[int], _images(kinds.SIZE, "Height and width. Default: the model's.")]
    resize: Annotated[Resize, _images(choice(Resize), "How an image is fitted to that size.")]
    pad_side: Annotated[PadSide, _images(choice(PadSide), "Where a letterbox is padded. Default: center.")]
    pad_value: Annotated[float, _images(number("PIXEL", 0, 255), "The padding, before normalisation. Default: 114.")]
    interpolation: Annotated[Interpolation, _images(choice(Interpolation), "Default: bilinear.")]
    scale: Annotated[
        Numbers,
        _images(
            NUMBERS, "In (pixel * scale - mean) / std, on pixels of 0..255. Default: 1/255, or 1 for a mean above 1."
        ),
    ]
    mean: Annotated[Numbers, _BY_CHANNEL]
    std: Annotated[Numbers, _BY_CHANNEL]
    layout: Annotated[Layout, _images(choice(Layout), "Default: the model's.")]
    color: Annotated[Color, _images(choice(Color), "Default: rgb, or gray for one channel.")]


class DataOptions(ImageOptions, total=False):
    data: Annotated[
        DataSource,
        _data(
            kinds.SAMPLES,
            "A recording, a folder of images, audio or arrays, an array file, a list of paths, or lines or a table of "
            "text.",
        ),
    ]
    random: Annotated[
        int, _data(number("N", 1, _MOST_RANDOM, whole=True), "Use N random samples. They calibrate poorly.")
    ]
    reader: Annotated[str, _data(HOOK, "A function that returns an iterable of {input name: array}.")]
    limit: Annotated[int, _data(COUNT, "Use at most N samples, chosen across folders.")]
    seed: Annotated[int, _data(NATURAL, "Seed of --limit, --random and held-out samples. Default: 0.")]
    input_shape: Annotated[Shapes, _data(kinds.SHAPES, f"Sizes for an input's dynamic dimensions, {_SHAPE_EXAMPLE}")]
    tokenizer: Annotated[StrPath, _data(FILE, "The tokenizer.json for texts. Default: the one beside the model.")]
    text_column: Annotated[
        Sequence[str], _data(repeated(kinds.text("NAME")), "A table's column of texts. Twice for pairs.")
    ]
    label_column: Annotated[str, _data(kinds.text("NAME"), "A table's column of labels. Default: label.")]


class MethodOptions(TypedDict, total=False):
    method: Annotated[
        Method, _ranges(choice(Method), "How a tensor's range is chosen. Default: the calibration file's, or auto.")
    ]
    percentile: Annotated[
        float, _ranges(number("P", 50, 100), f"For --method percentile. Default: {DEFAULT_PERCENTILE}.")
    ]


class QuantOptions(TypedDict, total=False):
    target: Annotated[
        TargetName, _quantization(choice(TargetName), "The runtime that will run the model. Default: cpu.")
    ]
    activation_type: Annotated[
        ActivationType,
        _quantization(
            choice(ActivationType, "TYPE"), "Default: the target's. float16 and float32 are for GPU targets."
        ),
    ]
    weight_type: Annotated[
        WeightType,
        _quantization(
            choice(WeightType, "TYPE"),
            "Default: int8. int4 is block-wise, as with --weight-only. fp8 is for tensorrt. "
            "float16 halves the model, with no integers.",
        ),
    ]
    per_channel: Annotated[
        bool, _quantization(FLAG, "A weight scale for each output channel (the default), or one.", "per_tensor")
    ]
    reduce_range: Annotated[bool, _quantization(FLAG, "Plain 7-bit weights, which saturate on no consumer.")]
    op_types: Annotated[Sequence[str], _quantization(kinds.TYPES, "Quantize only these operator types.")]
    include: Annotated[Sequence[str], _quantization(_GLOBS, "Quantize only the nodes with these names. Repeatable.")]
    exclude: Annotated[
        Sequence[str],
        _quantization(_GLOBS, "Keep the nodes with these names in float. Repeatable; wins over --include."),
    ]
    skip: Annotated[Sequence[Step], _quantization(repeated(choice(Step, "STEP")), "Switch a step off. Repeatable.")]
    dry_run: Annotated[bool, _quantization(FLAG, "Print the plan for each node, and write nothing.")]
    force: Annotated[bool, _quantization(FLAG, "Write even a ruined result.")]


class EvaluationOptions(DataOptions, total=False):
    task: Annotated[
        TaskName, _task(choice(TaskName), "The model's job. The default, auto, names one only on evidence.")
    ]
    postprocess: Annotated[str, _task(HOOK, "A function from one sample's outputs to the task's standard form.")]
    labels: Annotated[StrPath, _task(PATH, "Class folders, a table of classes or texts, YOLO or COCO boxes, or masks.")]
    class_names: Annotated[StrPath, _task(FILE, "The names of the labels' class numbers: one a line, or a YOLO YAML.")]
    vocabulary: Annotated[StrPath, _task(FILE, "For ctc: a symbol a line, or a vocab.json. Default: the model's own.")]
    metric: Annotated[
        str, _task(HOOK, "A function from (sample name, outputs) pairs to a number or a dict of numbers.")
    ]
    max_drop: Annotated[
        float, _gates(number("POINTS", 0), "The most that --metric, or else the score on labels, may fall.")
    ]
    max_kl: Annotated[
        float, _gates(number("NATS", 0), "The most mean KL divergence from float, for a class or a token.")
    ]
    min_sqnr: Annotated[float, _gates(number("DB"), "The least SQNR of the worst output.")]
    min_agreement: Annotated[
        float, _gates(number("PERCENT", 0, 100), "The least agreement with float, by the task's measure.")
    ]


class LibraryOptions(TypedDict, total=False):
    custom_ops: Annotated[
        StrPath | Sequence[StrPath],
        _runtime(repeated(kinds.path("LIBRARY")), "A library of your own operators, which stay float. Repeatable."),
    ]


class ProviderOptions(LibraryOptions, total=False):
    provider: Annotated[
        str,
        _runtime(kinds.text("NAME"), "The execution provider: cpu (the default), cuda, tensorrt, openvino and others."),
    ]
    provider_option: Annotated[Mapping[str, str], _runtime(kinds.SETTINGS, "An option for that provider. Repeatable.")]


class RuntimeOptions(ProviderOptions, total=False):
    threads: Annotated[int, _runtime(_THREAD_COUNT, _THREADS)]


class CalibrateOptions(DataOptions, MethodOptions, RuntimeOptions, total=False):
    shard: Annotated[
        tuple[int, int],
        _own(kinds.SHARD, "Take only part I of N of the samples, counted from 1. Later commands merge the parts."),
    ]


class QuantizeOptions(EvaluationOptions, QuantOptions, RuntimeOptions, total=False):
    effort: Annotated[Effort, _quantization(choice(Effort), "high reads the data again and fits each layer.")]
    html: Annotated[StrPath, _HTML]
    loader: Annotated[Loader, _own(choice(Loader), "Write the folder as this library loads it. Default: as it came.")]
    search: Annotated[bool, _search(FLAG, "Write the fastest model that is found to meet the gates.")]
    save_plan: Annotated[StrPath, _search(FILE, "Also write each layer's precision, as JSON to review and commit.")]
    plan: Annotated[StrPath, _search(FILE, "Take each layer's precision from a saved plan, with no search or repair.")]
    eval_reader: Annotated[str, _gates(HOOK, "In place of --eval-data: a function, as for --reader.")]
    eval_data: Annotated[
        DataSource,
        _gates(kinds.SAMPLES, "Samples to check on. Without it, a gate holds a fifth of --data out of fitting."),
    ]


class StaticOptions(QuantizeOptions, MethodOptions, total=False):
    calibration: Annotated[
        CalibrationSource | Sequence[CalibrationSource],
        _own(repeated(CALIBRATION), "In place of data: a calibration file, a folder of shards or a table. Repeatable."),
    ]
    quant_format: Annotated[QuantFormat, _quantization(choice(QuantFormat), "Default: qdq.")]
    max_float: Annotated[
        float, _gates(number("PERCENT", 0, 100), "Let up to this share of MACs go back to float to meet a gate.")
    ]


class DynamicOptions(QuantizeOptions, total=False):
    weight_only: Annotated[
        bool,
        _quantization(
            FLAG, "Block-wise weights (MatMulNBits). The runtime may round their inputs to 8 bits, block by block."
        ),
    ]
    block_size: Annotated[int, _quantization(COUNT, "Weights that share a scale: 16 to 256. Default: 32.")]


class AutoOptions(StaticOptions, DynamicOptions, total=False):
    min_speedup: Annotated[float, _gates(number("X", 0), "The least speed, as a multiple of float's on this machine.")]
    max_size: Annotated[
        int | str, _gates(kinds.FILE_SIZE, "The most that the model may take, as in 30MB, or as in 25% of float.")
    ]


class PreprocessOptions(LibraryOptions, total=False):
    input_shape: Annotated[
        Shapes, _own(kinds.SHAPES, f"Fix an input's dynamic dimensions in the model, {_SHAPE_EXAMPLE}")
    ]
    opset: Annotated[int, _own(COUNT, "Raise the opset to N. Default: at least 13.")]


class TableOptions(MethodOptions, total=False):
    trt_version: Annotated[
        int, _own(COUNT, "The version in a trt header: 8601 is 8.6.1. Default: the source's, or 100300.")
    ]


class BenchOptions(DataOptions, ProviderOptions, total=False):
    threads: Annotated[int | Sequence[int], _runtime(repeated(_THREAD_COUNT), f"{_THREADS} Repeat it to sweep.")]
    runs: Annotated[int, _own(COUNT, "Timed runs of each model. Default: 50.")]
    warmup: Annotated[int, _own(NATURAL, "Runs before timing. Default: 5.")]
    batch_size: Annotated[
        int | Sequence[int], _own(repeated(COUNT), "For a model with a dynamic batch. Repeat it to sweep.")
    ]
    profile: Annotated[bool, _own(FLAG, "Also show the time by operator type.")]
    min_speedup: Annotated[
        float, _own(number("X", 0), "Exit 3 unless every later model is X times as fast as the first.")
    ]
    calibration: Annotated[
        StrPath,
        _own(
            CALIBRATION,
            "A calibration file or table for TensorRT's int8 engines. The first of several models stays float.",
        ),
    ]


class CompareOptions(EvaluationOptions, RuntimeOptions, total=False):
    layers: Annotated[bool, _own(FLAG, "Rank the layers by error, and suggest flags.")]
    min_speedup: Annotated[
        float,
        _gates(number("X", 0), "The least speed, as a multiple of float's: of the command, or else of the model."),
    ]
    html: Annotated[StrPath, _HTML]


class InspectOptions(LibraryOptions, total=False):
    threads: Annotated[int, _runtime(_THREAD_COUNT, _THREADS)]
    target: Annotated[TargetName, _own(choice(TargetName), "Show what this device would take. Exit 3 if it refuses.")]
    input_shape: Annotated[Shapes, _own(kinds.SHAPES, f"The shape for MACs and TensorRT's builder, {_SHAPE_EXAMPLE}")]


class RecordOptions(TypedDict, total=False):
    limit: Annotated[int, _own(COUNT, "Keep at most N samples of each model. Default: 128.")]
