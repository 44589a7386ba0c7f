"""The models on which `inspect --target` is held to a real runtime, and those that OpenVINO trips over."""

import numpy as np
import onnx
from awkward import KINDS
from decoders import Decoder
from llama import Llama
from nets import BOOL, Net, encoder, info

import quantkit


def inspected(model, target):
    try:
        return quantkit.inspect(model, target=target).report
    except quantkit.GateError as error:
        return error.report


def broken_rules(model, target):
    return [each["rule"] for each in inspected(model, target)["violations"]]


def empty_in_one_branch():
    """Optimum's merged decoders return such a constant for a cache that they leave as it is."""
    net, cached, fresh = Net(), Net(prefix="then"), Net(prefix="else")
    x = net.linear(net.input("x", ["batch", 4, 16]), 16, 16, out="y")
    empty = cached.Constant(value=onnx.numpy_helper.from_array(np.zeros((0, 4, 16), "f")))
    branches = {"then_branch": cached.graph(empty), "else_branch": fresh.graph(fresh.Relu(x))}
    return net.model(x, info(net.If(net.input("cached", [1], BOOL), **branches), [None, 4, 16]))


def squeezed_if_single(rows):
    """PyTorch exports `squeeze(1)` like this where it does not know the size."""
    net, single, several = Net(), Net(prefix="then"), Net(prefix="else")
    x = net.linear(net.input("x", ["batch", rows, 16]), 16, 16)
    is_single = net.Equal(net.Gather(net.Shape(x), [1]), [1])
    branches = {"then_branch": single.graph(single.Squeeze(x, [1])), "else_branch": several.graph(several.Identity(x))}
    return net.model(info(net.Reshape(net.If(is_single, **branches), [-1, 16]), [None, 16]))


def float64_input():
    net = Net()
    x = net.Cast(net.input("x", [2, 16], onnx.TensorProto.DOUBLE), to=onnx.TensorProto.FLOAT)
    return net.model(net.linear(net.Relu(net.linear(x, 16, 16)), 16, 8))


def scaled_columns():
    net = Net()
    x = net.Scaler(net.input("x", [2, 16]), offset=[0.5], scale=[2.0], domain="ai.onnx.ml")
    return net.model(info(net.linear(x, 16, 8), [2, 8]))


MODELS = KINDS | {
    "empty_in_one_branch": empty_in_one_branch,
    "squeeze_of_a_free_size": lambda: squeezed_if_single("rows"),
    "squeeze_of_a_fixed_size": lambda: squeezed_if_single(1),
    "float64_input": float64_input,
    "scaled_columns": scaled_columns,
    "encoder": lambda: encoder(heads=2),
    "decoder": lambda: Decoder().model(),
    "llama": lambda: Llama().model(),
    "llama_with_interleaved_pairs": lambda: Llama(rope="interleaved", turned=0.5).model(),
}
