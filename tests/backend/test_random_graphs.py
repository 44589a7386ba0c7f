"""Random small graphs: every result loads and is close to float, and every float rewrite is exact."""

import json
import tempfile
from pathlib import Path

import awkward
import nets
import numpy as np
import oracles
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit.backend.context import open_context
from quantkit.backend.draft import Draft
from quantkit.backend.plan.scheme import choose_scheme
from quantkit.backend.plan.selection import Selection
from quantkit.calibration.collect import collect, float_activations
from quantkit.calibration.methods import RangeMethod
from quantkit.core.types import Sample
from quantkit.graph.load import load
from quantkit.graph.save import to_proto
from quantkit.pipeline.algorithms import builder_for
from quantkit.runtime.providers import Runtime

C = 8


def uneven_conv(net, x, other):
    gains = 10 ** net.rng.uniform(-1.5, 0, C)
    x = net.Relu(net.Conv(x, net.weights(C, C, 1, 1) * gains.reshape(-1, 1, 1, 1)))
    return net.Conv(x, net.weights(C, 1, 3, 3) / gains.reshape(-1, 1, 1, 1), group=C, pads=[1] * 4)


def tokens(net, x, other):
    x = net.LayerNormalization(net.Transpose(x, perm=[0, 2, 3, 1]), net.rng.uniform(0.2, 2, C), net.weights(C))
    return net.Transpose(net.linear(x, C, C), perm=[0, 3, 1, 2])


STEPS = {
    "conv": lambda net, x, other: net.conv(x, C, C),
    "pointwise": lambda net, x, other: net.conv(x, C, C, 1),
    "grouped": lambda net, x, other: net.conv(x, C, C, group=2),
    "depthwise": lambda net, x, other: net.conv(x, C, C, group=C),
    "uneven": uneven_conv,
    "tokens": tokens,
    "norm": lambda net, x, other: net.batch_norm(x, C),
    "scale": lambda net, x, other: net.Mul(x, net.rng.uniform(-1.5, 1.5, (C, 1, 1))),
    "shift": lambda net, x, other: net.Sub(0.5, x),
    "relu": lambda net, x, other: net.Relu(x),
    "relu6": lambda net, x, other: net.Clip(x, 0.0, 6.0),
    "clip": lambda net, x, other: net.Clip(x, 0.1, 3.0),
    "leaky": lambda net, x, other: net.LeakyRelu(x, alpha=0.1),
    "silu": lambda net, x, other: net.Mul(x, net.Sigmoid(x)),
    "hardswish": lambda net, x, other: net.HardSwish(x),
    "tanh": lambda net, x, other: net.Tanh(x),
    "excite": lambda net, x, other: net.Mul(x, net.Sigmoid(net.conv(net.GlobalAveragePool(other), C, C, 1))),
    "add": lambda net, x, other: net.Add(x, other),
    "concat": lambda net, x, other: net.conv(net.Concat(x, other, axis=1), 2 * C, C, 1),
    "swap": lambda net, x, other: net.Concat(*net.Split(x, [3, C - 3], axis=1, outputs=2)[::-1], axis=1),
    "pad": lambda net, x, other: net.conv(net.Pad(x, [0, 0, 1, 1] * 2), C, C, pads=[0] * 4),
    "average": lambda net, x, other: net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "resample": lambda net, x, other: net.Resize(
        net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), "", [1.0, 1, 2, 2]
    ),
    "transpose": lambda net, x, other: net.Transpose(x, perm=[0, 1, 3, 2]),
    "identity": lambda net, x, other: net.Identity(x),
    "einsum": lambda net, x, other: net.Einsum(x, net.weights(C, C), equation="bchw,oc->bohw"),
    "left": lambda net, x, other: net.MatMul(net.weights(8, 8), x),
    "sequence": lambda net, x, other: net.ConcatFromSequence(net.SplitToSequence(x, axis=1), axis=1),
    "magnitude": lambda net, x, other: net.Sqrt(net.Add(net.Pow(net.conv(x, C, C, 1), 2.0), 1e-4)),
    "trained": lambda net, x, other: awkward.trained_conv(net, x, C, C),
}


@st.composite
def graphs(draw, without=()):
    net = nets.Net(draw(st.integers(0, 99)))
    values = [net.conv(net.input("x", ["batch", C, 8, 8]), C, C)]
    for step in draw(
        st.lists(st.sampled_from([step for step in STEPS if step not in without]), min_size=2, max_size=7)
    ):
        values.append(STEPS[step](net, values[-1], draw(st.sampled_from(values))))
    last = net.conv(values[-1], C, C) if draw(st.booleans()) else values[-1]
    return net.model(*dict.fromkeys([last, draw(st.sampled_from([last, *values]))]))


SCHEMES = [
    {},
    {"quant_format": "qoperator"},
    {"effort": "high"},
    {"weight_type": "uint8", "method": "mse"},
    {"activation_type": "int8", "method": "minmax"},
    {"activation_type": "uint16", "method": "percentile"},
    {"exclude": ["*[13]"], "quant_format": "qoperator"},
    {"target": "arm", "quant_format": "qoperator"},
    *({"target": target} for target in ("arm", "vnni", "tensorrt", "directml", "openvino", "qnn")),
    {"target": "qnn", "activation_type": "uint16"},
]


@settings(max_examples=150)
@given(graphs(), st.sampled_from(SCHEMES))
def test_static_results_load_and_are_close(model, options):
    quantized = quantkit.quantize_static(model, data=nets.feeds_for(model, 32), **options).model
    oracles.assert_sound(model, quantized)
    exact = {"simulated": "target" in options}
    for output in range(len(model.graph.output)):
        assert oracles.sqnr(model, quantized, nets.feeds_for(model, seed=1), output, **exact) > 18


@settings(max_examples=40)
@given(graphs(), st.sampled_from([{}, {"op_types": ["Conv", "MatMul"]}, {"weight_only": True}]))
def test_dynamic_results_load_and_are_close(model, options):
    quantized = quantkit.quantize_dynamic(model, **options).model
    oracles.assert_sound(model, quantized)
    assert oracles.sqnr(model, quantized, nets.feeds_for(model)) > 20


MIXES = {
    "cpu": ("default", "float", "stored", "dynamic", "per-token", "16-bit"),
    "qnn": ("default", "float", "16-bit"),
    "tensorrt": ("default", "float", "stored"),
}


@settings(max_examples=60)
@given(graphs(), st.sampled_from(list(MIXES)), st.data())
def test_any_mix_of_precisions_loads_and_is_close(model, target, data):
    options = {"data": nets.feeds_for(model, 32), "target": target, "force": True}
    with tempfile.TemporaryDirectory() as folder:
        quantkit.quantize_static(model, save_plan=(path := Path(folder, "plan.json")), **options)
        plan = json.loads(path.read_text())
        plan["nodes"] = {name: data.draw(st.sampled_from(MIXES[target])) for name in plan["nodes"]}
        path.write_text(json.dumps(plan))
        quantized = quantkit.quantize_static(model, plan=path, **options).model
    oracles.assert_sound(model, quantized)
    assert oracles.sqnr(model, quantized, nets.feeds_for(model, seed=1), simulated=target != "cpu") > 18


@settings(max_examples=100)
@given(graphs(without=["trained"]))
def test_rewrites_leave_the_float_model_as_it_was(model):
    feeds = nets.feeds_for(model)
    context = open_context(load(model), choose_scheme("qdq", {}), Selection(), Runtime())
    samples = [Sample(index, ("",), lambda feed=feed: feed) for index, feed in enumerate(feeds)]
    statistics = collect(context.base, float_activations(context.base), samples, context.runtime, "the model")
    rewritten = to_proto(
        builder_for(context.scheme)
        .rewrite(Draft(context.base, context.plan(statistics), statistics, RangeMethod("minmax")))[0]
        .model
    )
    for output in range(len(model.graph.output)):
        np.testing.assert_allclose(*(oracles.run(each, feeds, output) for each in (model, rewritten)), atol=2e-4)
