"""Small models whose quantized constants lie where TensorRT does, or does not, take them."""

import ml_dtypes
import numpy as np
from nets import BOOL, Net
from onnx import TensorProto, numpy_helper

INTEGERS = np.arange(-32, 32, dtype="i1").reshape(8, 8)


def transposed_integers():
    net = Net()
    weights = net.DequantizeLinear(net.Transpose(INTEGERS), 0.1, np.int8(0))
    return net.model(net.MatMul(net.input("x", [2, 8]), weights))


def _branches(shares_integers):
    net, branches = Net(), {}
    x = net.input("x", [2, 8])
    shared = net.constant(INTEGERS)
    for name in ("then_branch", "else_branch"):
        body = Net(prefix=name)
        integers = shared if shares_integers or not branches else net.constant(INTEGERS)
        branches[name] = body.graph(body.MatMul(x, body.DequantizeLinear(integers, 0.1, np.int8(0))))
    return net.model(net.If(net.input("flag", [], BOOL), **branches))


def branches_that_share_integers():
    return _branches(shares_integers=True)


def branches_with_their_own_integers():
    return _branches(shares_integers=False)


def blocks(row_length=64, dtype=ml_dtypes.int4):
    net = Net()
    scales = np.ones((-(-row_length // 64), 8))
    weights = net.DequantizeLinear(np.ones((row_length, 8), dtype), scales, axis=0, block_size=64)
    model = net.model(net.MatMul(net.input("x", [2, row_length]), weights), opset=21)
    model.ir_version = 10
    return model


def unsigned_blocks():
    return blocks(dtype=ml_dtypes.uint4)


def short_last_block():
    return blocks(row_length=65)


def branches_that_share_weights():
    """A merged decoder is built so. One branch reads the weights as they are tied to a table, through a Transpose."""
    net, branches = Net(), {}
    x = net.input("x", [2, 64])
    shared, tied = net.constant(net.weights(64, 64)), net.constant(net.weights(64, 64))
    outer = net.MatMul(x, tied)
    for name in ("then_branch", "else_branch"):
        body = Net(prefix=name)
        hidden = body.Tanh(body.MatMul(outer, shared))
        branches[name] = body.graph(hidden if branches else body.MatMul(hidden, body.Transpose(tied)))
    return net.model(net.If(net.input("flag", [], BOOL), **branches))


def products():
    """The weights lie plainly, or transposed by a Gemm or a Transpose. Then come a short block, and a single row."""
    net = Net()
    x = net.Tanh(net.linear(net.input("x", ["batch", 128]), 128, 64))
    x = net.Tanh(net.Gemm(x, net.weights(128, 64), net.weights(128), transB=1))
    wide = net.Tanh(net.MatMul(x, net.Transpose(net.weights(100, 128))))
    x = net.linear(wide, 100, 64)
    return net.model(net.Add(x, net.MatMul(x, net.weights(64, 1, fan_in=64))))


def float16_products():
    model = products()
    for tensor in model.graph.initializer:
        array = numpy_helper.to_array(tensor).astype(np.float16)
        # A channel that training left dead has a scale below all that float16 can hold.
        array[..., 0] = 0
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def attention_with_a_cache():
    net = Net()
    x, past = net.input("x", [1, 2, 4, 16]), net.input("past", [1, 2, 4, 16])
    model = net.model(*net.Attention(x, x, x, "", past, past, outputs=3), opset=23)
    model.ir_version = 11
    return model
