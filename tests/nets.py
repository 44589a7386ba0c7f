"""Small float models, built from seeded weights."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def info(name, shape=None, dtype=FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


class Net:
    """Collects nodes. An array among a node's inputs becomes a constant, and `net.Relu(x)` adds a Relu."""

    def __init__(self, seed=0, prefix=""):
        self.rng = np.random.default_rng(seed)
        self.prefix, self.nodes, self.constants, self.inputs = prefix, [], [], []

    def input(self, name, shape, dtype=FLOAT):
        self.inputs.append(info(name, shape, dtype))
        return name

    def constant(self, array):
        array = np.asarray(array)
        name = f"{self.prefix}c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype("f") if array.dtype == float else array, name))
        return name

    def weights(self, *shape, fan_in=None):
        return (self.rng.standard_normal(shape) / np.sqrt(fan_in or np.prod(shape[1:]))).astype("f")

    def op(self, kind, *inputs, out=None, name=None, outputs=1, **attributes):
        name = f"{self.prefix}{kind.lower()}{len(self.nodes)}" if name is None else name
        base = out or f"{self.prefix}t{len(self.nodes)}"
        results = [base] + [f"{base}_{index}" for index in range(1, outputs)]
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, names, results, name, **attributes))
        return results if outputs > 1 else base

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)
        return lambda *inputs, **attributes: self.op(kind, *inputs, **attributes)

    def conv(self, x, inputs, outputs, size=3, group=1, rank=2, **attributes):
        weights = self.weights(outputs, inputs // group, *[size] * rank)
        attributes.setdefault("pads", [size // 2] * 2 * rank)
        return self.Conv(x, weights, 0.1 * self.weights(outputs), group=group, **attributes)

    def linear(self, x, inputs, outputs, **attributes):
        return self.Add(
            self.MatMul(x, self.weights(inputs, outputs, fan_in=inputs)), 0.1 * self.weights(outputs), **attributes
        )

    def batch_norm(self, x, channels):
        gamma, variance = self.rng.uniform(0.5, 1.5, (2, channels))
        return self.BatchNormalization(x, gamma, 0.1 * self.weights(channels), 0.1 * self.weights(channels), variance)

    def graph(self, *outputs):
        described = [info(each) if isinstance(each, str) else each for each in outputs]
        return helper.make_graph(self.nodes, f"{self.prefix}graph", self.inputs, described, self.constants)

    def model(self, *outputs, opset=17, **settings):
        domains = sorted({node.domain for node in self.nodes} - {""})
        imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(self.graph(*outputs), opset_imports=imports, ir_version=9, **settings)
        for output, inferred in zip(
            model.graph.output, onnx.shape_inference.infer_shapes(model).graph.output, strict=True
        ):
            output.CopyFrom(inferred)
        return model


def feeds_for(model, count=8, seed=0, free=5):
    """Normal floats, and integers of 0 or 1. A dynamic batch is 1, and other dynamic sizes are `free`."""
    rng, constants = np.random.default_rng(seed), {tensor.name for tensor in model.graph.initializer}

    def array(value):
        tensor = value.type.tensor_type
        shape = [
            each.dim_value if each.dim_value > 0 else free if axis else 1 for axis, each in enumerate(tensor.shape.dim)
        ]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return np.asarray(rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(0, 2, shape), dtype)

    return [{each.name: array(each) for each in model.graph.input if each.name not in constants} for _ in range(count)]


def classifier(shape=("batch", 3, 16, 16), opset=17, seed=0):
    """A stem with BatchNorm, a residual block, a depthwise layer and a linear head."""
    net = Net(seed)
    x = net.Relu(net.batch_norm(net.conv(net.input("x", shape), shape[1], 16, name="stem"), 16))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    branch = net.conv(net.Relu(net.conv(x, 16, 16, name="block.0")), 16, 16, name="block.1")
    x = net.Relu(net.conv(net.Relu(net.Add(branch, x)), 16, 16, group=16, name="depthwise"))
    x = net.Flatten(net.GlobalAveragePool(x))
    return net.model(net.Gemm(x, net.weights(10, 16), net.weights(10), transB=1, name="head", out="y"), opset=opset)


def encoder(width=32, outlier=1.0, length="length", heads=None):
    """One transformer block with an embedding table and a float-minimum mask."""
    net = Net(1)
    ids, mask = (net.input(name, ["batch", length], INT64) for name in ("input_ids", "attention_mask"))

    def norm(x):
        gamma = np.ones(width)
        gamma[3] = outlier
        return net.LayerNormalization(x, gamma, np.zeros(width))

    def project(x, outputs=width):
        weights = net.weights(width, outputs, fan_in=width)
        weights[3] /= outlier
        return net.Add(net.MatMul(x, weights), 0.1 * net.weights(outputs))

    def apart(x):
        return net.Transpose(net.Reshape(x, [0, 0, heads, width // heads]), perm=[0, 2, 1, 3]) if heads else x

    x = net.Gather(net.weights(100, width, fan_in=1), ids, name="embedding")
    bias = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze(mask, [1, 2] if heads else [1]), to=FLOAT)), np.finfo("f").min)
    normed = norm(x)
    queries, keys = apart(project(normed)), apart(project(normed))
    turned = net.Transpose(keys, perm=[0, 1, 3, 2] if heads else [0, 2, 1])
    scores = net.Mul(net.MatMul(queries, turned), width**-0.5)
    attended = net.MatMul(net.Softmax(net.Add(scores, bias), name="softmax"), apart(project(normed)))
    if heads:
        attended = net.Reshape(net.Transpose(attended, perm=[0, 2, 1, 3]), [0, 0, width])
    x = net.Add(x, net.linear(attended, width, width))
    hidden = project(norm(x), 2 * width)
    hidden = net.Mul(net.Mul(hidden, net.Add(net.Erf(net.Div(hidden, 2**0.5)), 1.0)), 0.5)
    return net.model(net.Add(x, net.linear(hidden, 2 * width, width), out="y"))


def token_feeds(count=12, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(6, 20, count)
    return [
        {"input_ids": rng.integers(0, 100, (1, n)), "attention_mask": (np.arange(n) < n - 2)[None].astype(np.int64)}
        for n in lengths
    ]


def detector(side=32, classes=3):
    """SiLU convolutions and a YOLOv5 head: boxes in pixels and scores share one output."""
    net, cells = Net(2), side // 4
    x = net.input("images", [1, 3, side, side])
    for inputs in (3, 16):
        x = net.conv(x, inputs, 16, strides=[2, 2])
        x = net.Mul(x, net.Sigmoid(x))
    x = net.Conv(x, 8 * net.weights(5 + classes, 16, 1, 1), name="head")
    x = net.Sigmoid(net.Transpose(net.Reshape(x, [1, 5 + classes, -1]), perm=[0, 2, 1]))
    centres, sizes, scores = net.Split(x, [2, 2, 1 + classes], axis=2, outputs=3)
    grid = np.indices((cells, cells)).reshape(2, -1).T[None, :, ::-1].astype("f")
    return net.model(
        net.Concat(net.Mul(net.Add(centres, grid), 4.0), net.Add(net.Mul(sizes, 4.0), 8.0), scores, axis=2, out="y")
    )


def chain(layers, width=8):
    net = Net()
    x = net.input("x", [1, width])
    for _ in range(layers):
        x = net.Relu(net.Gemm(x, np.eye(width) + 0.01 * net.weights(width, width), np.zeros(width)))
    return net.model(x)


def uneven_depthwise():
    net, gains = Net(), np.geomspace(0.01, 1, 16).reshape(-1, 1, 1, 1)
    x = net.Relu(net.Conv(net.input("x", [1, 8, 12, 12]), net.weights(16, 8, 1, 1) * gains, name="expand"))
    x = net.Relu(net.Conv(x, net.weights(16, 1, 3, 3) / gains, group=16, name="depthwise"))
    return net.model(net.conv(x, 16, 8, 1, name="project"))


def same_sign(kind):
    """Weights near their largest, all of one sign in each output channel."""
    net = Net()
    shape, group = {
        "matmul": ((8, 65), 1),
        "plain": ((8, 16, 3, 3), 1),
        "odd": ((8, 3, 3, 3), 1),
        "grouped": ((8, 5, 3, 1), 2),
        "depthwise": ((8, 1, 3, 3), 8),
    }[kind]
    weights = (net.rng.uniform(0.5, 1, shape).T * np.resize([1, -1], 8)).T
    if kind == "matmul":
        return net.model(net.MatMul(net.input("x", [4, 65]), weights.T))
    return net.model(net.Conv(net.input("x", [1, shape[1] * group, 8, 8]), weights, group=group))


def passing_on(shape, change=lambda net, x: net.Identity(x), **metadata):
    """A model whose output is its input, or a change of it, so that a test can say what it puts out."""
    net = Net()
    model = net.model(net.Identity(change(net, net.input("x", shape)), out="y"))
    helper.set_model_props(model, metadata)
    return model
