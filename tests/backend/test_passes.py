"""What passes add stays out of the user's way."""

import functools

import nets
import numpy as np
import onnx_ir as ir
import oracles
import pytest

import quantkit
from quantkit.graph.editor import Editor, prune
from quantkit.graph.load import load
from quantkit.graph.nodes import op, operator_of
from quantkit.graph.operators import UNKNOWN
from quantkit.graph.save import to_proto
from quantkit.passes.prepare.index_litter import merge_unsqueezes


@pytest.mark.parametrize(("axis", "exclude", "kept"), [(1, [], 0), (-3, [], 0), (-1, [], 1), (1, ["soft"], 1)])
def test_an_inner_softmax_is_written_out_unless_it_is_excluded(axis, exclude, kept):
    net = nets.Net()
    model = net.model(net.Softmax(net.conv(net.input("x", [1, 8, 6, 6]), 8, 8), axis=axis, name="soft"))
    feeds = nets.feeds_for(model)
    result = quantkit.quantize_static(model, data=feeds, exclude=exclude).model
    assert oracles.operators(result)["Softmax"] == kept and oracles.sqnr(model, result, feeds) > 30


@pytest.mark.parametrize("quant_format", ["qdq", "qoperator"])
def test_a_convolution_that_a_pass_adds_is_not_counted_as_a_layer(quant_format):
    net = nets.Net()
    x = net.batch_norm(net.Relu(net.conv(net.input("x", [1, 8, 6, 6]), 8, 8)), 8)
    result = quantkit.quantize_static(net.model(net.conv(x, 8, 8)), random=4, quant_format=quant_format)
    assert oracles.kernels(result.model)["QLinearConv"] == 3 and len(result.report["nodes"]) == 2
    assert (
        result.report["integer_kernels"]
        == quantkit.inspect(result.model).report["integer_kernels"]
        == {"integer": 2, "weighted": 2}
    )


def test_an_operator_of_another_domain_is_not_taken_for_the_standard_one():
    assert operator_of(ir.node("Pad", [], domain="com.microsoft")) is UNKNOWN
    assert op(ir.node("QuantizeLinear", [], domain="com.microsoft")) == "QuantizeLinear"


@pytest.mark.parametrize("chain", [([0], [1], [3]), ([2], [0]), ([0, 2], [1, 2]), ([1], [-1])])
def test_merged_unsqueezes_put_each_axis_where_it_was(chain):
    net = nets.Net()
    value = net.input("x", [2, 3])
    for axes in chain:
        value = net.Unsqueeze(value, axes)
    model = load(net.model(value)).model
    merge_unsqueezes(Editor(model))
    prune(model)
    assert len(model.graph) == (2 if chain[-1] == [-1] else 1)
    [result] = oracles.session(to_proto(model)).run(None, {"x": np.zeros((2, 3), "f")})
    assert result.shape == functools.reduce(np.expand_dims, chain, np.zeros((2, 3))).shape
