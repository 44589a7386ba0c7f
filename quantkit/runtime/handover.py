"""Passing an in-memory model to the runtime without serialising its weights, so that size is no limit."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array

# Shape inference must be able to read small tensors, so those stay in the graph.
_INLINE_BYTES = 16384
_PLAIN_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Handover:
    graph: bytes
    arrays: dict[str, Array]
    # Where the weights that are still on disk lie.
    folder: str | None
    weight_bytes: int


def hand_over(model: ir.Model) -> Handover:
    arrays: dict[str, Array] = {}
    originals: list[tuple[ir.Value, ir.TensorProtocol]] = []
    folder, weight_bytes = None, 0
    try:
        for graph in model.graphs():
            for name, value in graph.initializers.items():
                tensor = value.const_value
                assert tensor is not None
                weight_bytes += tensor.nbytes
                if isinstance(tensor, ir.ExternalTensor):
                    folder = str(tensor.base_dir)
                elif graph is model.graph and tensor.nbytes > _INLINE_BYTES and tensor.dtype in _PLAIN_TYPES:
                    arrays[name] = np.ascontiguousarray(tensor.numpy())
                    originals.append((value, tensor))
                    shape = ir.Shape(arrays[name].shape)
                    value.const_value = ir.ExternalTensor("memory", 0, tensor.nbytes, tensor.dtype, shape=shape, name=name)
        return Handover(ir.serde.serialize_model(model).SerializeToString(), arrays, folder, weight_bytes)
    finally:
        for value, tensor in originals:
            value.const_value = tensor
