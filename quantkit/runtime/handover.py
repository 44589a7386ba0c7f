"""Passing an in-memory model to the runtime without serialising its weights, so that size is no limit."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.protos import reference, serialised
from quantkit.core.spool import mapped
from quantkit.core.types import Array

# Shape inference must be able to read small tensors, so those stay in the graph.
_INLINE_BYTES = 16384
# Weights that are computed for the occasion, as float32 ones from float16, go to a file past this.
_MOST_IN_MEMORY = 1 << 29
_PLAIN_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Handover:
    graph: bytes
    arrays: dict[str, Array]
    # Where the weights that are still on disk lie.
    folder: str | None
    weight_bytes: int


def hand_over(model: ir.Model) -> Handover:
    arrays, stand_ins = {}, {}
    folder, weight_bytes = None, 0
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        weight_bytes += tensor.nbytes
        if isinstance(tensor, ir.ExternalTensor):
            folder = str(tensor.base_dir)
        elif tensor.nbytes > _INLINE_BYTES and tensor.dtype in _PLAIN_TYPES:
            arrays[name] = np.ascontiguousarray(tensor.numpy())
            if isinstance(tensor, ir.LazyTensor) and weight_bytes > _MOST_IN_MEMORY:
                arrays[name] = mapped(arrays[name])
            stand_ins[value] = reference(value, "memory")
    return Handover(serialised(model, stand_ins).SerializeToString(), arrays, folder, weight_bytes)
