"""Judging a model with ONNX Runtime and numpy alone."""

import tempfile
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

RELEASE = tuple(map(int, ort.__version__.split(".")[:2]))
# Older releases apply Attention's soft cap after its mask. There quantkit leaves such a layer unfused.
CAPS_RIGHTLY = RELEASE >= (1, 27)


def session(model, simulated=False, **config):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    for key, value in (config | ({"disable_quant_qdq": "1"} if simulated else {})).items():
        options.add_session_config_entry(f"session.{key}", value)
    if simulated:
        # This rewrite takes every fp8 grid for one without negative numbers.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "ReluQuantRewrite")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, feeds, output=0, **settings):
    """One output over all the feeds, flattened."""
    opened = session(model, **settings)
    return np.concatenate([opened.run(None, feed)[output].ravel() for feed in feeds]).astype(np.float64)


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / (np.square(actual - expected).sum() + 1e-30))


def sqnr(original, quantized, feeds, output=0, **settings):
    return decibels(run(original, feeds, output), run(quantized, feeds, output, **settings))


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def operators(model):
    return Counter(node.op_type for node in all_nodes(model.graph))


def kernels(model):
    """The operators that the CPU provider runs, once it has fused what it can."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = f"{folder}/fused.onnx"
        ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return operators(onnx.load(options.optimized_model_filepath))


def constants(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def matrices(model):
    """The constants that have more than one axis longer than 1."""
    return [array for array in constants(model).values() if sum(size > 1 for size in array.shape) > 1]


def narrow_share(model):
    found = matrices(model)
    return sum(array.size for array in found if array.itemsize == 1) / sum(array.size for array in found)


def interface(model):
    # No CPU kernel takes fp8, yet ONNX Runtime 1.24 would fuse it into the integer ones.
    is_fp8 = any(tensor.data_type == onnx.TensorProto.FLOAT8E4M3FN for tensor in model.graph.initializer)
    opened = session(model, simulated=is_fp8)
    return [(each.name, each.type) for each in (*opened.get_inputs(), *opened.get_outputs())]


def assert_sound(original, quantized):
    """Valid ONNX with the same interface, and no scale that is zero or not finite."""
    onnx.checker.check_model(quantized)
    assert interface(quantized) == interface(original)
    known = constants(quantized)
    for node in all_nodes(quantized.graph):
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            assert np.isfinite(known[node.input[1]]).all() and (known[node.input[1]] > 0).all()
