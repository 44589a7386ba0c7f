"""How each node of a small graph is planned to run, written out by hand."""

import nets
import numpy as np
import pytest

import quantkit


def planned(model, quantize=quantkit.quantize_static, **options):
    """The names of the nodes, by how they run."""
    modes = {}
    for node in quantize(model, dry_run=True, **options).report["nodes"]:
        modes.setdefault(node["mode"], []).append(node["name"])
    return {mode: " ".join(names) for mode, names in modes.items()}


def residual():
    net = nets.Net()
    x = net.Relu(net.conv(net.input("x", [1, 8, 6, 6]), 8, 8, name="first"), name="relu")
    x = net.Add(net.conv(x, 8, 8, name="branch"), x, name="add")
    x = net.conv(net.MaxPool(x, kernel_shape=[2, 2], name="pool"), 8, 8, name="last")
    return net.model(net.Sigmoid(x, name="sigmoid"))


def attention():
    net = nets.Net()
    x = net.LayerNormalization(net.Gather(net.weights(200, 8), net.input("ids", [1, 4], nets.INT64), name="table"),
                               np.ones(8), np.zeros(8), name="norm")  # fmt: skip
    query = net.MatMul(x, net.weights(8, 8), name="query")
    scores = net.Softmax(net.MatMul(query, net.Transpose(x, perm=[0, 2, 1], name="keys"), name="scores"), name="soft")
    return net.model(net.MatMul(net.MatMul(scores, x, name="mix"), net.weights(8, 8), name="out"))


def broken_by_tanh():
    net = nets.Net()
    x = net.Tanh(net.conv(net.input("x", [1, 8, 6, 6]), 8, 8, name="first"), name="tanh")
    return net.model(net.conv(net.MaxPool(x, kernel_shape=[2, 2], name="pool"), 8, 8, name="last"))


@pytest.mark.parametrize(
    ("build", "options", "expected"),
    [
        (residual, {}, {"integer": "first relu branch add pool last", "float": "sigmoid"}),
        (residual, {"target": "tensorrt"}, {"integer": "first branch add last", "float": "relu pool sigmoid"}),
        (residual, {"exclude": ["branch"]}, {"integer": "first relu last", "float": "branch add pool sigmoid"}),
        (residual, {"exclude": ["relu"]}, {"integer": "first branch add pool last", "float": "relu sigmoid"}),
        (residual, {"include": ["first"]}, {"integer": "first relu", "float": "branch add pool last sigmoid"}),
        (residual, {"op_types": ["Conv"]}, {"integer": "first relu branch last", "float": "add pool sigmoid"}),
        (broken_by_tanh, {}, {"integer": "first last", "float": "tanh pool"}),
        (attention, {}, {"stored": "table", "dynamic": "query out", "float": "norm keys scores soft mix"}),
        (
            attention,
            {"method": "auto"},
            {"stored": "table", "integer": "query out", "float": "norm keys scores soft mix"},
        ),
    ],
)
def test_static_plans(build, options, expected):
    assert planned(build(), **options) == expected


@pytest.mark.parametrize(
    ("build", "options", "expected"),
    [
        (residual, {}, {"stored": "first branch last"}),
        (residual, {"op_types": ["Conv"]}, {"dynamic": "first branch last"}),
        (attention, {}, {"stored": "table", "dynamic": "query out"}),
        (attention, {"weight_only": True}, {"stored": "table", "blocks": "query out"}),
    ],
)
def test_plans_without_data(build, options, expected):
    found = planned(build(), quantkit.quantize_dynamic, **options)
    del found["float"]
    assert found == expected
