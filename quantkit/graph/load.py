"""Loading a model, and saying plainly why a file is not one."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from quantkit.core.errors import QuantkitError, one_line
from quantkit.files.text import read_bytes
from quantkit.graph.nodes import all_values, name_of, opset_of, subgraphs_of, tensor_array
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.tidy import tidy
from quantkit.options.catalog import StrPath
from quantkit.recorder.identity import digest_of
from quantkit.runtime.protos import deserialised

ModelSource = StrPath | onnx.ModelProto
OLDEST_OPSET = 7
DEEPEST_SUBGRAPH = 16

_PYTORCH = (
    "is a PyTorch checkpoint, not an ONNX model. Export it first: `yolo export model={name} format=onnx` "
    "for a YOLO model, or torch.onnx.export for others."
)
_TENSORRT = "is a TensorRT engine, which cannot be turned back into ONNX. Pass the ONNX model that it was built from."
_TENSORFLOW = "is a TensorFlow model, not an ONNX one. Convert it first with tf2onnx."
_SAFETENSORS = (
    "holds safetensors weights but no graph. Export the model first, as with `optimum-cli export onnx -m FOLDER OUT`."
)
_TFLITE = (
    "is a TensorFlow Lite model. Convert it first: `python -m tf2onnx.convert --tflite {name} --output model.onnx`."
)
_ORT = "is in ONNX Runtime's own format. Pass the .onnx model that it was converted from."
_BY_SUFFIX = {
    ".pt": _PYTORCH, ".pth": _PYTORCH, ".ckpt": _PYTORCH, ".engine": _TENSORRT, ".plan": _TENSORRT, ".trt": _TENSORRT,
    ".safetensors": _SAFETENSORS, ".tflite": _TFLITE, ".h5": _TENSORFLOW, ".keras": _TENSORFLOW, ".ort": _ORT,
}  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"
_TOO_DEEP = f"nests subgraphs more than {DEEPEST_SUBGRAPH} deep, which is the limit. Flatten its control flow."

logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Source:
    """A model as it was given, tidied but computing every tensor under its own name. Stages work on clones."""

    model: ir.Model
    label: str
    path: Path | None
    side_files: tuple[Path, ...]
    size: int
    node_names: frozenset[str]
    node_count: int
    # What a recording knows it by: a hash of its file and of its side files.
    digest: Callable[[], str]


def load(source: ModelSource) -> Source:
    if isinstance(source, onnx.ModelProto):
        path, label, proto = None, "the model", source
    else:
        path = Path(source)
        label, proto = str(path), _parse(path)
    if proto.graph.sparse_initializer:
        raise QuantkitError(f"{label}: has sparse initializers, which are not supported. Export it with dense weights.")
    try:
        model = deserialised(proto)
        _check_wiring(model)
        side_files = _detach_tensors(model, path, label)
        node_names = [name_of(node) for node in model.graph.all_nodes()]
        _check_limits(model, label)
        tidy(model)
    except (ir.serde.SerdeError, ir.passes.PassError, ValueError, TypeError) as error:
        cause = one_line(error.__cause__ or error, 160)
        raise QuantkitError(f"{label}: is not a valid ONNX model ({cause}). Export it again.") from error
    infer_shapes(model)
    size = sum(file.stat().st_size for file in (path, *side_files)) if path else proto.ByteSize()
    digest = cache(partial(_digest, source))
    return Source(model, label, path, side_files, size, frozenset(node_names), len(node_names), digest)


def _digest(source: ModelSource) -> str:
    return digest_of(source.SerializeToString() if isinstance(source, onnx.ModelProto) else Path(source))


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        raise QuantkitError(f"{path}: is a folder. Name the .onnx file itself.")
    if not path.exists():
        raise QuantkitError(f"{path}: no such file. Check the path.")
    proto, failure = onnx.ModelProto(), ""
    try:
        if path.stat().st_size < 1 << 31:
            proto.ParseFromString(read_bytes(path))
    except DecodeError as error:
        failure = str(error)
    if failure or not proto.graph.output or not proto.opset_import:
        raise QuantkitError(f"{path}: {_diagnose(path, failure).replace('{name}', path.name)}")
    return proto


def _diagnose(path: Path, failure: str) -> str:
    head = read_bytes(path, 256)
    if head.startswith(_LFS_POINTER):
        return "is a Git LFS pointer, not the model itself. Run `git lfs pull`."
    if known := _BY_SUFFIX.get(path.suffix.lower()):
        return known
    if not head:
        return "is empty. Download or export the model again."
    if b"calibration.json" in head:
        return "is a calibration file, not a model. Pass it with --calibration."
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "is a web page, not a model. Download the raw file."
    signs = {_PYTORCH: b"data.pkl" in head, _TFLITE: head[4:8] == b"TFL3", _ORT: head[4:8] == b"ORTM"}
    signs |= {_SAFETENSORS: head[8:10] == b'{"', _TENSORRT: head[:4] in (b"ftrt", b"ptrt")}
    if known := next((message for message, present in signs.items() if present), None):
        return known
    if "depth" in failure.lower():
        return _TOO_DEEP
    return "is not an ONNX model, or is truncated. Download or export it again, and compare its size with the source's."


def _check_wiring(model: ir.Model) -> None:
    nodes = list(model.graph.all_nodes())
    for name in (*map(name_of, nodes), *map(name_of, all_values(model))):
        if isinstance(name, bytes):
            raise ValueError(f"the name {name!r} is not UTF-8")
    for value in (*(value for node in nodes for value in node.inputs), *model.graph.outputs):
        if value and value.name and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"nothing computes the tensor {value.name!r}")


def _check_limits(model: ir.Model, label: str) -> None:
    level = [model.graph]
    for _ in range(DEEPEST_SUBGRAPH + 1):
        level = [body for graph in level for node in graph for body in subgraphs_of(node)]
    if level:
        raise QuantkitError(f"{label}: {_TOO_DEEP}")
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if 0 < opset_of(model) < OLDEST_OPSET:
        raise QuantkitError(
            f"{label}: has opset {opset_of(model)}; the oldest supported is {OLDEST_OPSET}. "
            "Export it again with opset 17."
        )
    if opset_of(model) > onnx.defs.onnx_opset_version():
        raise QuantkitError(
            f"{label}: its opset, {opset_of(model)}, is too new for onnx {onnx.__version__}. "
            "Run `pip install -U onnx onnxruntime`, or export it with a lower opset, such as 17."
        )


def _detach_tensors(model: ir.Model, path: Path | None, label: str) -> tuple[Path, ...]:
    """Move tensors out of the protobuf, which can then be freed and is never changed. Returns the side files."""
    side_files: dict[str, Path] = {}

    def detached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            if path is None:
                raise QuantkitError(f"{label}: refers to external data. Pass its path, or load it with its data.")
            location = str(tensor.location)
            if location not in side_files:
                side_files[location] = _side_file(path, location)
            if (tensor.offset or 0) + tensor.nbytes > side_files[location].stat().st_size:
                raise QuantkitError(
                    f"{side_files[location]}: is truncated: {path.name} needs more of it. Copy or download it again."
                )
            return _stored(tensor, path, side_files[location])
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        return ir.Tensor(tensor.numpy(), dtype=tensor.dtype, name=tensor.name)

    graphs = [
        *model.graphs(),
        *(body for function in model.functions.values() for body in (function.graph, *function.subgraphs())),
    ]
    for graph in graphs:
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = detached(value.const_value)
        for node in graph:
            for name, found in list(node.attributes.items()):
                if found.type == ir.AttributeType.TENSOR and not found.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, detached(found.value))
    return tuple(side_files.values())


def _home(model: Path, file: Path) -> Path | None:
    """The folder that really holds a side file. In the hub's cache, the model and it both link into `blobs`."""
    real = model.resolve()
    homes = (model.parent.resolve(), real.parent, *(each for each in real.parents[:3] if each.name == "blobs"))
    return next((home for home in homes if file.resolve().is_relative_to(home)), None)


def _stored(tensor: ir.ExternalTensor, model: Path, file: Path) -> ir.TensorProtocol:
    """A large tensor stays on disk, under a path with no link in it."""
    home = _home(model, file)
    assert home is not None
    if tensor.dtype.bitwidth < 8:
        packed = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
        return ir.PackedTensor(packed, tensor.dtype, shape=tensor.shape, name=tensor.name)
    place = file.resolve().relative_to(home).as_posix()
    direct = ir.ExternalTensor(
        place, tensor.offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=home
    )
    return direct if tensor.nbytes > 16384 else ir.Tensor(tensor_array(direct), dtype=tensor.dtype, name=tensor.name)


def _side_file(model: Path, location: str) -> Path:
    file = model.parent / location
    if Path(location).is_absolute() or os.path.normpath(location).startswith("..") or _home(model, file) is None:
        raise QuantkitError(
            f"{model}: its weights path {location!r} leaves the model's folder, which is refused. "
            "Copy the weights, as a real file, beside the model."
        )
    if not file.is_file():
        raise QuantkitError(
            f"{model}: its external data file {location!r} is missing. Copy it into the model's folder."
        )
    if read_bytes(file, 64).startswith(_LFS_POINTER):
        raise QuantkitError(f"{file}: is a Git LFS pointer, not the weights themselves. Run `git lfs pull`.")
    return file
