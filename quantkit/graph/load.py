"""Loads a model, or says plainly why a file is not one."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.garbage import collection_paused
from quantkit.core.types import Array
from quantkit.files.text import read_bytes, reading
from quantkit.graph.inline_weights import parse_model
from quantkit.graph.nodes import all_values, name_of, opset_of, subgraphs_of, tensor_array
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.tidy import tidy
from quantkit.options.catalog import StrPath
from quantkit.recorder.identity import digest_of
from quantkit.runtime.protos import deserialised

ModelSource = StrPath | onnx.ModelProto
OLDEST_OPSET = 7
DEEPEST_SUBGRAPH = 16
# A protobuf message must be smaller than 2 GB.
_PROTOBUF_LIMIT = 1 << 31
# External tensors up to this size are read at once, since keeping them on disk would save little memory.
_SMALL_TENSOR_BYTES = 16384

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
    """The model as the user gave it. It is tidied, but computes every tensor under its own name.

    Later stages work on clones, and leave this model unchanged.
    """

    model: ir.Model
    label: str
    path: Path | None
    side_files: tuple[Path, ...]
    size: int
    node_names: frozenset[str]
    node_count: int
    # This returns the hash of the model's file and side files, by which a recording identifies it.
    digest: Callable[[], str]


@collection_paused()
def load(source: ModelSource) -> Source:
    """Read, check and tidy a model from a path or a protobuf. Large external weights stay on disk."""
    if isinstance(source, onnx.ModelProto):
        path = None
        label = "the model"
        proto = source
        weights: dict[str, Array] = {}
    else:
        path = Path(source)
        label = str(path)
        proto, weights = _parse(path)
    if proto.graph.sparse_initializer:
        raise QuantkitError(f"{label}: has sparse initializers, which are not supported. Export it with dense weights.")
    try:
        model = deserialised(proto)
        for name, array in weights.items():
            model.graph.initializers[name].const_value = ir.Tensor(array, name=name)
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


def _parse(path: Path) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Parse an ONNX file without its external data, or raise an error that says what the file is instead.

    The data of its large weights is returned apart, by name.
    """
    if path.is_dir():
        raise QuantkitError(f"{path}: is a folder. Name the .onnx file itself.")
    if not path.exists():
        raise QuantkitError(f"{path}: no such file. Check the path.")
    proto = onnx.ModelProto()
    weights: dict[str, Array] = {}
    failure = ""
    try:
        if not path.is_file():
            # A pipe can only be read from its start to its end.
            proto.ParseFromString(read_bytes(path))
        elif path.stat().st_size < _PROTOBUF_LIMIT:
            with reading(path) as file:
                proto, weights = parse_model(file)
    except DecodeError as error:
        failure = str(error)
    if failure or not proto.graph.output or not proto.opset_import:
        raise QuantkitError(f"{path}: {_diagnose(path, failure).replace('{name}', path.name)}")
    return proto, weights


def _diagnose(path: Path, failure: str) -> str:
    """Guess from its suffix and first bytes what a file is that did not parse. Return a message's predicate."""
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
    if b"data.pkl" in head:
        return _PYTORCH
    if head[4:8] == b"TFL3":
        return _TFLITE
    if head[4:8] == b"ORTM":
        return _ORT
    if head[8:10] == b'{"':
        return _SAFETENSORS
    if head[:4] in (b"ftrt", b"ptrt"):
        return _TENSORRT
    if "depth" in failure.lower():
        return _TOO_DEEP
    return "is not an ONNX model, or is truncated. Download or export it again, and compare its size with the source's."


def _check_wiring(model: ir.Model) -> None:
    """Raise ValueError if a name is not text, or if a tensor is read that nothing provides."""
    nodes = list(model.graph.all_nodes())
    for name in (*map(name_of, nodes), *map(name_of, all_values(model))):
        if isinstance(name, bytes):
            raise ValueError(f"the name {name!r} is not UTF-8")
    node_inputs = chain.from_iterable(node.inputs for node in nodes)
    for value in chain(node_inputs, model.graph.outputs):
        if value and value.name and not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"nothing computes the tensor {value.name!r}")


def _check_limits(model: ir.Model, label: str) -> None:
    """Refuse subgraphs that nest too deeply and unsupported opsets. The standard domain gets its usual name, ''."""
    graphs_at_depth = [model.graph]
    for _ in range(DEEPEST_SUBGRAPH + 1):
        bodies = []
        for node in chain.from_iterable(graphs_at_depth):
            bodies += subgraphs_of(node)
        graphs_at_depth = bodies
    if graphs_at_depth:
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
    """Move tensors out of the protobuf, so that it can be freed and is never changed. Return the side files."""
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
            return _open_external(tensor, path, side_files[location])
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        return ir.Tensor(tensor.numpy(), dtype=tensor.dtype, name=tensor.name)

    graphs = list(model.graphs())
    for function in model.functions.values():
        graphs += [function.graph, *function.subgraphs()]
    for graph in graphs:
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = detached(value.const_value)
        for node in graph:
            for name, attr in list(node.attributes.items()):
                if attr.type == ir.AttributeType.TENSOR and not attr.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, detached(attr.value))
    return tuple(side_files.values())


def _allowed_folder(model: Path, file: Path) -> Path | None:
    """Return the model's folder that holds the side file once links are resolved, or None if it lies elsewhere.

    In the Hugging Face cache, the model and its side file are both links into a `blobs` folder.
    """
    real_model = model.resolve()
    folders = [model.parent.resolve(), real_model.parent]
    folders += [parent for parent in real_model.parents[:3] if parent.name == "blobs"]
    for folder in folders:
        if file.resolve().is_relative_to(folder):
            return folder
    return None


def _open_external(tensor: ir.ExternalTensor, model: Path, file: Path) -> ir.TensorProtocol:
    """Return a tensor of a side file. A large one stays on disk, under a path with no link in it."""
    folder = _allowed_folder(model, file)
    assert folder is not None
    if tensor.dtype.bitwidth < 8:
        packed = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
        return ir.PackedTensor(packed, tensor.dtype, shape=tensor.shape, name=tensor.name)
    location = file.resolve().relative_to(folder).as_posix()
    on_disk = ir.ExternalTensor(
        location, tensor.offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=folder
    )
    if tensor.nbytes > _SMALL_TENSOR_BYTES:
        return on_disk
    return ir.Tensor(tensor_array(on_disk), dtype=tensor.dtype, name=tensor.name)


def _side_file(model: Path, location: str) -> Path:
    """Return the path of an external data file, after checking that it is there and inside the model's folder."""
    file = model.parent / location
    points_outside = Path(location).is_absolute() or os.path.normpath(location).startswith("..")
    if points_outside or _allowed_folder(model, file) is None:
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
