"""Passing an in-memory model to the runtime without serialising its weights, so that size is no limit."""

import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantkit.core.errors import full_temporary_folder
from quantkit.core.types import Array
from quantkit.runtime.protos import reference, serialised

# Shape inference must be able to read small tensors, so those stay in the graph.
_INLINE_BYTES = 16384
# The runtime copies the arrays that it is handed, and maps a file. Past this size, writing that file pays.
MOST_COPIED = 1 << 30
_PLAIN_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Handover:
    graph: bytes
    arrays: dict[str, Array]
    # Where the weights that are still on disk lie.
    folder: str | None
    weight_bytes: int


def hand_over(model: ir.Model) -> Handover:
    arrays, synthetic_samples = {}, {}
    folder, weight_bytes = None, 0
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        weight_bytes += tensor.nbytes
        if isinstance(tensor, ir.ExternalTensor):
            folder = str(tensor.base_dir)
        elif _leaves_graph(tensor):
            # The runtime drops a constant that nothing reads, and then refuses an array of that name.
            if value.uses() or value.is_graph_output():
                arrays[name] = np.ascontiguousarray(tensor.numpy())
            synthetic_samples[value] = reference(value, "memory")
    return Handover(serialised(model, synthetic_samples).SerializeToString(), arrays, folder, weight_bytes)


def _leaves_graph(tensor: ir.TensorProtocol) -> bool:
    return tensor.nbytes > _INLINE_BYTES and tensor.dtype in _PLAIN_TYPES


def needs_file(model: ir.Model) -> bool:
    """The runtime maps from one folder only, so the weights that are on disk already would be written again."""
    tensors = [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]
    on_disk = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
    return sum(tensor.nbytes for tensor in tensors) - on_disk > max(MOST_COPIED, on_disk)


def hand_over_in_file(model: ir.Model, folder: Path) -> Handover:
    synthetic_samples = {}
    try:
        with (folder / "weights").open("wb") as file:
            for value in model.graph.initializers.values():
                tensor = value.const_value
                assert tensor is not None
                if _leaves_graph(tensor) or isinstance(tensor, ir.ExternalTensor):
                    file.write(bytes(-file.tell() % mmap.ALLOCATIONGRANULARITY))
                    synthetic_samples[value] = reference(value, "weights", file.tell())
                    file.write(tensor.tobytes())
            size = file.tell()
    except OSError as error:
        raise full_temporary_folder(error) from error
    return Handover(serialised(model, synthetic_samples).SerializeToString(), {}, str(folder), size)
