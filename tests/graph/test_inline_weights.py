"""Weights that are read past protobuf are those that protobuf would give."""

import io

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from quantkit.graph.inline_weights import parse_model


def model_with_weights():
    rng = np.random.default_rng(0)
    arrays = {
        "odd": rng.standard_normal((101, 103)).astype("f2"),
        "small": rng.standard_normal(5).astype("f4"),
        "large": rng.standard_normal((700, 800)).astype("f4"),
        "integers": rng.integers(99, size=9000),
    }
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    tensors[2].metadata_props.add(key="origin", value="kept")
    tensors.append(helper.make_tensor("listed", onnx.TensorProto.FLOAT, [6000], rng.random(6000)))
    tensors.append(onnx.TensorProto(name="too short", data_type=1, dims=[9000], raw_data=bytes(20000)))
    return helper.make_model(helper.make_graph([], "weights", [], [], tensors), doc_string="long " * 5000)


def parsed(content):
    return parse_model(io.BufferedReader(io.BytesIO(content)))


def test_the_message_and_the_arrays_add_up_to_the_model():
    model = model_with_weights()
    proto, arrays = parsed(model.SerializeToString())
    assert list(arrays) == ["odd", "large"]
    for tensor in proto.graph.initializer:
        if tensor.name in arrays:
            array = arrays[tensor.name]
            assert not tensor.raw_data and array.shape == tuple(tensor.dims)
            assert array.flags.aligned and not array.flags.writeable
            tensor.raw_data = array.tobytes()
    assert proto == model


@pytest.mark.parametrize("length", [1, 30_000, 1_000_000, -1])
def test_a_truncated_file_is_refused(length):
    with pytest.raises(DecodeError):
        parsed(model_with_weights().SerializeToString()[:length])
