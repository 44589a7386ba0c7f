"""Planning and emitting directly, with a precision for each layer."""

import nets
import oracles

from quantkit.backend.context import open_context
from quantkit.backend.draft import Draft
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.precision import IN_FLOAT, Precision
from quantkit.backend.plan.scheme import choose_scheme
from quantkit.backend.plan.selection import Selection
from quantkit.calibration.collect import collect
from quantkit.calibration.methods import RangeMethod
from quantkit.core.modes import Mode
from quantkit.core.types import Sample
from quantkit.graph.load import load
from quantkit.graph.save import to_proto
from quantkit.numerics.formats import INT4, INT8, UINT16, Granularity, TensorFormat
from quantkit.pipeline.algorithms import builder_for
from quantkit.runtime.providers import Runtime

WIDE = Precision(Mode.INTEGER, TensorFormat(UINT16), TensorFormat(INT8, Granularity.CHANNEL, True))
NIBBLES = Precision(Mode.BLOCKS, None, TensorFormat(INT4, Granularity.BLOCK, block_size=16))


def job_for(model, **precisions):
    context = open_context(load(model), choose_scheme("qdq", {}), Selection(), Runtime())
    return context.reassigned({name: Choice(each) for name, each in precisions.items()})


def built_from(context, feeds):
    plan, samples = context.plan(), [Sample(index, ("",), lambda feed=feed: feed) for index, feed in enumerate(feeds)]
    statistics = collect(context.base, plan.measured(), samples, context.runtime, "the model")
    before = dict(statistics)
    built = builder_for(context.scheme).build(context, Draft(context.base, plan, statistics, RangeMethod("minmax")))
    assert statistics.keys() == before.keys() and all(statistics[name] is before[name] for name in before)
    return built


def convolutions():
    net = nets.Net()
    x = net.Relu(net.conv(net.input("x", [1, 8, 8, 8]), 8, 8, name="a"), out="first")
    x = net.MaxPool(net.conv(x, 8, 8, name="b", out="second"), kernel_shape=[2, 2], name="pool", out="pooled")
    return net.model(net.conv(x, 8, 8, name="c", out="y"), opset=21)


def test_each_tensor_has_a_grid_for_each_format_that_meets_it():
    grids = [(owner.name, form.type.name) for owner, form in job_for(convolutions(), b=WIDE).plan().qparams()]
    assert grids == [
        ("x", "uint8"),
        ("first", "uint8"),
        ("first", "uint16"),
        ("second", "uint16"),
        ("second", "uint8"),
        ("y", "uint8"),
    ]


def test_an_edge_converts_between_two_formats():
    model = convolutions()
    feeds = nets.feeds_for(model)
    mixed = to_proto(built_from(job_for(model, b=WIDE), feeds).model)
    oracles.assert_sound(model, mixed)
    known = oracles.constants(mixed)
    types = [known[node.input[2]].dtype.name for node in mixed.graph.node if node.op_type == "QuantizeLinear"]
    assert types == ["uint8", "uint8", "uint16", "uint16", "uint16", "uint8", "uint8"]
    assert oracles.sqnr(model, mixed, feeds) > 30


def test_five_precisions_sit_in_one_model():
    net = nets.Net()
    x = net.input("x", [1, 4, 32])
    for name in "abcde":
        x = net.Tanh(net.MatMul(x, net.weights(32, 32), name=name))
    model = net.model(x)
    feeds = nets.feeds_for(model)
    built = built_from(job_for(model, b=WIDE.dynamic(), c=NIBBLES, d=WIDE.stored(), e=IN_FLOAT), feeds)
    assert [built.placements[name].precision.mode for name in "abcde"] == [
        "integer",
        "dynamic",
        "blocks",
        "stored",
        "float",
    ]
    kernels = oracles.kernels(to_proto(built.model))
    assert [kernels[each] for each in ("MatMulIntegerToFloat", "MatMulNBits", "MatMul")] == [2, 1, 2]
    assert oracles.sqnr(model, to_proto(built.model), feeds) > 18
