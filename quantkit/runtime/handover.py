"""Pass an in-memory model to the runtime without serialising its weights, so that protobuf's size limit is avoided."""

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
# Weights of these types can be handed over as NumPy arrays.
_PLAIN_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Handover:
    """A handover holds a serialised model, and the large weights that it only refers to."""

    graph: bytes
    arrays: dict[str, Array]
    # The weights that are on disk lie in this folder.
    folder: str | None
    weight_bytes: int


def hand_over(model: ir.Model) -> Handover:
    """Serialise a model without its large weights. Those in memory are passed as arrays, and the rest stay on disk."""
    arrays = {}
    references = {}
    folder = None
    weight_bytes = 0
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        weight_bytes += tensor.nbytes
        if isinstance(tensor, ir.ExternalTensor):
            folder = str(tensor.base_dir)
        elif _is_passed_separately(tensor):
            # The runtime drops a constant that nothing reads, and then refuses an array of that name.
            if value.uses() or value.is_graph_output():
                arrays[name] = np.ascontiguousarray(tensor.numpy())
            references[value] = reference(value, "memory")
    return Handover(serialised(model, references).SerializeToString(), arrays, folder, weight_bytes)


def _is_passed_separately(tensor: ir.TensorProtocol) -> bool:
    return tensor.nbytes > _INLINE_BYTES and tensor.dtype in _PLAIN_TYPES


def needs_file(model: ir.Model) -> bool:
    """Return whether so many weights are in memory that they should be written to a file for the runtime to map.

    The runtime maps from one folder only, so the weights that are on disk already would be written again. They must
    therefore be the smaller part.
    """
    tensors = [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]
    on_disk = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
    in_memory = sum(tensor.nbytes for tensor in tensors) - on_disk
    return in_memory > max(MOST_COPIED, on_disk)


def hand_over_in_file(model: ir.Model, folder: Path) -> Handover:
    """Write a model's large weights to one file in `folder`, and serialise the model with references to it."""
    references = {}
    try:
        with (folder / "weights").open("wb") as file:
            for value in model.graph.initializers.values():
                tensor = value.const_value
                assert tensor is not None
                if _is_passed_separately(tensor) or isinstance(tensor, ir.ExternalTensor):
                    # Each tensor starts at an offset from which a file can be mapped.
                    padding = -file.tell() % mmap.ALLOCATIONGRANULARITY
                    file.write(bytes(padding))
                    references[value] = reference(value, "weights", file.tell())
                    file.write(tensor.tobytes())
            size = file.tell()
    except OSError as error:
        raise full_temporary_folder(error) from error
    return Handover(serialised(model, references).SerializeToString(), {}, str(folder), size)
