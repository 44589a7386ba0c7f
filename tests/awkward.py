"""Models as exporters and converters really write them. Each function builds one kind."""

import numpy as np
import onnx
from nets import BOOL, FLOAT, INT64, Net, classifier, info
from onnx import TensorProto, helper, numpy_helper

KINDS = {}
MS = {"domain": "com.microsoft"}


def kind(function):
    KINDS[function.__name__] = function
    return function


def start(shape=(1, 8, 10, 10)):
    net = Net()
    return net, net.input("x", shape)


def old_opset(opset):
    net, x = start()
    x = net.batch_norm(net.conv(x, 8, 8), 8)
    x = net.Clip(x, min=0.0, max=6.0) if opset < 11 else net.Clip(x, 0.0, 6.0)
    if opset < 9:
        x = net.Upsample(x, scales=[1.0, 1.0, 2.0, 2.0])
    elif opset < 11:
        x = net.op("Upsample" if opset == 9 else "Resize", x, [1.0, 1.0, 1.5, 1.5], mode="linear")
    return net.model(net.Softmax(net.conv(x, 8, 4), axis=1), opset=opset)


for version in (7, 8, 9, 10, 11, 12):
    KINDS[f"opset_{version}"] = lambda version=version: old_opset(version)
KINDS["opset_21"] = lambda: classifier(opset=21)


@kind
def weights_in_constant_nodes():
    model = classifier()
    nodes = [helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    nodes += model.graph.node
    model.graph.CopyFrom(helper.make_graph(nodes, "g", model.graph.input, model.graph.output))
    return model


@kind
def weights_listed_as_inputs():
    model = classifier(opset=9)
    model.ir_version = 3
    model.graph.input.extend(info(each.name, each.dims) for each in model.graph.initializer)
    return model


@kind
def weights_behind_wrappers():
    net, x = start((4, 16))
    x = net.Relu(net.MatMul(x, net.Identity(net.weights(16, 16))))
    x = net.Relu(net.MatMul(x, net.Cast(net.weights(16, 16).astype(np.float16), to=FLOAT)))
    return net.model(net.MatMul(x, net.Transpose(net.weights(8, 16))))


@kind
def local_function():
    body = [helper.make_node("MatMul", ["a", "w"], ["p"]), helper.make_node("Relu", ["p"], ["b"])]
    function = helper.make_function("local", "Dense", ["a", "w"], ["b"], body, [helper.make_opsetid("", 17)])
    net, x = start((4, 16))
    for _ in range(2):
        x = net.Dense(x, net.weights(16, 16), domain="local")
    return net.model(x, functions=[function])


@kind
def unnamed_nodes():
    model = classifier()
    for node in model.graph.node:
        node.name = ""
    return model


@kind
def stale_shapes():
    model = classifier()
    model.graph.value_info.extend(info(node.output[0], [1, 99, 7, 7]) for node in model.graph.node[:1])
    return model


KINDS["minus_one_dimensions"] = lambda: classifier((-1, 3, 16, 16))
KINDS["question_mark_dimensions"] = lambda: classifier(("?", 3, "?", "?"))


@kind
def contrib_operators():
    net, x = start((1, 6, 16))
    x = net.BiasGelu(net.MatMul(x, net.weights(16, 16)), net.weights(16), **MS)
    x = net.FusedMatMul(x, net.weights(16, 16), alpha=0.5, transB=1, **MS)
    return net.model(info(net.linear(net.FastGelu(x, **MS), 16, 8), [1, 6, 8]))


@kind
def fused_convolution():
    net, x = start()
    x = net.FusedConv(x, net.weights(8, 8, 3, 3), activation="Relu", **MS)
    return net.model(info(net.conv(x, 8, 8), [1, 8, 8, 8]))


@kind
def fused_attention():
    net, x = start((1, 6, 16))
    x = net.Attention(x, net.weights(16, 48, fan_in=16), net.weights(48), num_heads=2, **MS)
    return net.model(info(net.linear(x, 16, 8), [1, 6, 8]))


@kind
def float16():
    model = classifier()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


@kind
def channels_last():
    net, x = start((1, 10, 10, 3))
    for inputs in (3, 8):
        x = net.Transpose(net.conv(net.Transpose(x, perm=[0, 3, 1, 2]), inputs, 8), perm=[0, 2, 3, 1])
        x = net.Relu(net.Add(x, net.weights(8)))
    return net.model(net.linear(x, 8, 8))


@kind
def shared_weights_and_bias():
    net, x = start()
    weights, bias = net.constant(net.weights(8, 8, 3, 3)), net.constant(net.weights(8))
    return net.model(net.Conv(net.Mul(net.Relu(net.Conv(x, weights, bias)), 20.0), weights, bias))


@kind
def tied_embedding():
    net = Net()
    table = net.constant(net.weights(64, 32))
    x = net.Tanh(net.Gather(table, net.input("ids", [1, 6], INT64)))
    return net.model(net.MatMul(x, net.Transpose(table)))


def gemm(trans_a, trans_b, bias):
    net, x = start((16, 4) if trans_a else (4, 16))
    weights = net.weights(*((8, 16) if trans_b else (16, 8)), fan_in=16)
    addend = [] if bias is None else [net.rng.standard_normal(bias)]
    return net.model(net.Gemm(x, weights, *addend, transA=trans_a, transB=trans_b, alpha=0.5, beta=2.0))


for index, shape in enumerate((None, (), (1,), (8,), (1, 8), (4, 1), (4, 8))):
    KINDS[f"gemm_bias_{shape}"] = lambda index=index, shape=shape: gemm(index % 2, index // 2 % 2, shape)


def ending_in(activation):
    net, x = start((4, 16))
    return net.model(net.op(activation, net.linear(net.op(activation, net.MatMul(x, net.weights(16, 16))), 16, 8)))


for activation in ("Relu", "Tanh", "Sigmoid", "LeakyRelu"):
    KINDS[f"ending_in_{activation}"] = lambda activation=activation: ending_in(activation)


@kind
def batched_matmul_weights():
    net, x = start((3, 5, 16))
    return net.model(net.MatMul(net.Relu(net.MatMul(x, net.weights(3, 16, 16, fan_in=16))), net.weights(1, 16, 4)))


@kind
def vector_and_left_weights():
    net, x = start((16, 12))
    return net.model(net.MatMul(net.MatMul(net.weights(12, 16), x), net.weights(12)))


@kind
def weights_on_the_left():
    net, x = start((2, 16, 6))
    x = net.Relu(net.MatMul(net.Identity(net.weights(12, 16)), x))
    return net.model(net.Gemm(net.weights(12, 8), net.Reshape(x, [12, 12]), net.weights(8, 1), transA=1, alpha=0.5))


def einsum(equation, shape, weight_shape, weights_first=False):
    net, x = start(shape)
    operands = [x, net.weights(*weight_shape, fan_in=16)]
    return net.model(net.Einsum(*(operands[::-1] if weights_first else operands), equation=equation))


for case in (
    ("bsd,df->bsf", (2, 5, 16), (16, 8)),
    ("...d,fd->...f", (2, 5, 16), (8, 16)),
    ("bsd,dhk->bhsk", (2, 5, 16), (16, 2, 8)),
    ("bshk,hkd->bsd", (2, 5, 2, 8), (2, 8, 16)),
    ("bhsk,hkd->bhsd", (2, 3, 5, 16), (3, 16, 8)),
    ("oc,bchw->bohw", (1, 16, 4, 4), (8, 16), True),
    ("ij,jk", (4, 16), (16, 8)),
):
    KINDS[f"einsum_{case[0]}"] = lambda case=case: einsum(*case)


def convolution(rank, group):
    net, x = start((1, 8, *[6] * rank))
    return net.model(net.conv(net.Relu(net.conv(x, 8, 16, group=group, rank=rank)), 16, 4, rank=rank))


for rank, group in ((1, 1), (1, 8), (2, 2), (2, 8), (3, 1), (3, 4)):
    KINDS[f"conv_{rank}d_in_{group}_groups"] = lambda rank=rank, group=group: convolution(rank, group)


@kind
def grouped_transposed_convolution():
    net, x = start()
    x = net.ConvTranspose(
        net.Relu(net.conv(x, 8, 8)), net.weights(8, 3, 2, 2), net.weights(12), group=4, strides=[2, 2]
    )
    return net.model(net.conv(net.batch_norm(x, 12), 12, 4))


@kind
def dead_channels_with_a_bias():
    net, x = start()
    weights = net.weights(8, 8, 3, 3)
    weights[0], weights[1] = 0, 1e-12 * weights[1]
    return net.model(net.Conv(x, weights, np.full(8, 3.0)))


@kind
def always_zero_tensor():
    net, x = start()
    dead = net.Relu(net.Conv(x, net.weights(8, 8, 1, 1), np.full(8, -100.0)))
    return net.model(net.Add(net.conv(dead, 8, 8), net.conv(x, 8, 8)))


@kind
def if_with_weights_in_branches():
    net, x = start((4, 16))
    outer, branches = net.Relu(net.linear(x, 16, 16)), {}
    for seed, name in enumerate(("then_branch", "else_branch"), 1):
        body = Net(seed, name)
        branches[name] = body.graph(body.linear(outer, 16, 8))
    return net.model(net.If(net.input("flag", [], BOOL), **branches))


@kind
def branch_that_calibration_never_takes():
    net, x = start((4, 16))
    branches = {}
    for seed, name in enumerate(("then_branch", "else_branch"), 1):
        body = Net(seed, name)
        branches[name] = body.graph(body.linear(body.Relu(body.linear(x, 16, 16)), 16, 8))
    return net.model(net.If(net.Greater(net.ReduceMax(x, keepdims=0), -100.0), **branches))


@kind
def loop_with_scan_output():
    net, x = start((4, 16))
    outer, body = net.linear(x, 16, 16), Net(1, "body")
    body.input("step", [], INT64)
    going, state = body.input("going", [], BOOL), body.input("state", [4, 16])
    new = body.Tanh(body.Add(body.linear(state, 16, 16), outer))
    graph = body.graph(info(body.Identity(going), [], BOOL), info(new, [4, 16]), info(body.Identity(new), [4, 16]))
    last, each = net.Loop(np.array(3), np.array(True), x, body=graph, outputs=2)
    return net.model(info(net.Add(net.linear(each, 16, 16), last), [3, 4, 16]))


@kind
def scan():
    net, x = start((5, 2, 16))
    body = Net(1, "body")
    state, row = body.input("state", [2, 16]), body.input("row", [2, 16])
    new = body.Tanh(body.Add(body.linear(row, 16, 16), state))
    _, each = net.Scan(np.zeros((2, 16)), x, body=body.graph(new, body.Identity(new)), num_scan_inputs=1, outputs=2)
    return net.model(each)


def recurrent(operator, gates):
    net, x = start((6, 1, 16))
    weights = [net.weights(2, gates * 8, size, fan_in=size) for size in (16, 8)]
    return net.model(net.op(operator, x, *weights, hidden_size=8, direction="bidirectional"))


KINDS["lstm"] = lambda: recurrent("LSTM", 4)
KINDS["gru"] = lambda: recurrent("GRU", 3)


@kind
def empty_tensor():
    net, x = start((4, 16))
    nothing = net.Slice(x, [0], [0], [0])
    return net.model(net.linear(net.Concat(x, net.Relu(nothing), axis=0), 16, 8))


@kind
def infinite_mask():
    net, x = start((4, 16))
    hidden = net.And(net.input("hide", [4, 16], BOOL), np.arange(16) > 0)
    return net.model(net.linear(net.Softmax(net.Where(hidden, -np.inf, net.linear(x, 16, 16))), 16, 8))


@kind
def inner_tensor_is_an_output():
    net, x = start()
    inner = net.Relu(net.conv(x, 8, 8))
    return net.model(net.conv(inner, 8, 8), inner, net.Identity(x))


@kind
def hard_swish_and_squeeze_excite():
    net, x = start()
    x = net.HardSwish(net.conv(x, 8, 16))
    gate = net.conv(net.Relu(net.conv(net.ReduceMean(x, axes=[2, 3]), 16, 8, 1)), 8, 16, 1)
    x = net.conv(net.Mul(x, net.HardSigmoid(gate)), 16, 16, group=16)
    x = net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0)
    return net.model(net.conv(net.Add(net.Mul(x, [1.5]), [0.2]), 16, 8))


@kind
def partly_quantized():
    net, x = start((4, 16))
    grid = [net.constant(0.03), net.constant(np.uint8(128))]
    weights = net.DequantizeLinear(net.rng.integers(-60, 60, (16, 16), np.int8), 0.01, np.int8(0))
    x = net.MatMul(net.DequantizeLinear(net.QuantizeLinear(x, *grid), *grid), weights)
    return net.model(net.linear(net.Tanh(x), 16, 8))


def with_external_data(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def fake_quantized(net, x, scale, zero=np.int8(0), **attributes):  # noqa: B008
    grid = [net.constant(np.float32(scale)), net.constant(np.broadcast_to(zero, np.shape(scale)))]
    return net.DequantizeLinear(net.QuantizeLinear(x, *grid, **attributes), *grid, **attributes)


def trained_conv(net, x, inputs, outputs, zero=np.int8(0), **attributes):  # noqa: B008
    """As training with Q/DQ exports it: the weights are float, behind a pair."""
    weights = net.weights(outputs, inputs, 3, 3)
    rounded = fake_quantized(net, weights, np.abs(weights).max((1, 2, 3)) / 127, axis=0)
    x = fake_quantized(net, x, 0.04, zero)
    return net.Conv(x, rounded, 0.1 * net.weights(outputs), pads=[1] * 4, **attributes)


def audio_front_end(net, x, bins=16, channels=8):
    """From a waveform to the logarithm of a filter bank's power."""
    angles = np.outer(np.arange(bins), np.arange(2 * bins)) * np.pi / bins
    window = np.hanning(2 * bins)
    real, imaginary = (net.Conv(x, (wave(angles) * window)[:, None], strides=[bins]) for wave in (np.cos, np.sin))
    power = net.Transpose(net.Add(net.Mul(real, real), net.Mul(imaginary, imaginary)), perm=[0, 2, 1])
    bank = np.kron(np.eye(channels), np.ones((bins // channels, 1)))
    return net.Log(net.Add(net.MatMul(power, bank), 1e-9))
