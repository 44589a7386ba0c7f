"""Small models with what the GPU targets treat in their own way."""

import numpy as np
from nets import INT64, Net

import quantkit


def tied(width, is_tied=True):
    """A table, a hidden layer, and an output layer that may be the table again."""
    net = Net()
    table = net.weights(48, width)
    x = net.Tanh(net.linear(net.Gather(table, net.input("ids", ["batch", "length"], INT64)), width, width))
    return net.model(net.MatMul(x, np.ascontiguousarray(table.T) if is_tied else net.weights(width, 48)))


def id_feeds(count=4):
    return [{"ids": ids} for ids in np.random.default_rng(0).integers(48, size=(count, 2, 24))]


def recurrent():
    net = Net()
    x = net.linear(net.input("x", [6, 1, 32]), 32, 32)
    states = net.LSTM(x, net.weights(1, 64, 32), net.weights(1, 64, 16), hidden_size=16)
    return net.model(net.linear(states, 16, 8))


def upsampler(opset=17, between="Relu"):
    net = Net()
    x = net.op(between, net.conv(net.input("x", [1, 4, 8, 8]), 4, 8))
    x = net.ConvTranspose(x, net.weights(8, 4, 2, 2), strides=[2, 2])
    return net.model(net.conv(net.Tanh(x), 4, 4), opset=opset)


def in_blocks(model, target, bits):
    """With a gate that 4 bits meet, no layer keeps 8."""
    options = {"data": id_feeds(8), "min_sqnr": 5, "weight_type": "int4"} if bits == 4 else {}
    return (quantkit.quantize if options else quantkit.quantize_dynamic)(model, target=target, **options).model
