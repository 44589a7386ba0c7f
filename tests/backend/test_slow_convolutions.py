"""Convolutions whose shapes are slow on the CPU's integer kernels are lowered, or compute in float."""

import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit


def chain(shape, *layers):
    """Convolutions of (outputs, groups) with Relus between them, named conv0, conv1 and so on."""
    net = nets.Net()
    x = net.input("x", shape)
    channels = shape[1]
    for index, (outputs, groups) in enumerate(layers):
        x = net.conv(
            net.Relu(x) if index else x, channels, outputs, group=groups, rank=len(shape) - 2, name=f"conv{index}"
        )
        channels = outputs
    return net.model(x)


def in_float(result):
    return [node["name"] for node in result.report["nodes"] if node["mode"] != "integer"]


THIN = ((4, 1), (8, 1), (16, 1), (8, 1), (16, 1))
NARROW_GROUPS = ((32, 1), (32, 8), (16, 1))
PARTIAL_BLOCKS = ((24, 1), (24, 24), (24, 24), (24, 24), (4, 1))


@pytest.mark.parametrize(
    ("shape", "layers", "floats"),
    [
        ([1, 1, 48, 48], THIN, [0, 1]),
        ([1, 1, "height", "width"], THIN, [0, 1]),
        ([1, 1, 12, 12], THIN, []),
        ([1, 3, 48, 48], ((16, 1), (4, 1), (4, 1)), []),
        ([1, 3, 20, 20], NARROW_GROUPS, [1]),
        ([1, 3, 48, 48], ((32, 1), (32, 2), (16, 1)), []),
        ([1, 3, 20, 20], PARTIAL_BLOCKS, [0, 1, 2, 3, 4]),
        ([1, 3, 20, 20], ((32, 1), (32, 32), (32, 32), (32, 32), (4, 1)), []),
        ([1, 3, 20, 20], ((24, 1), (24, 24), (32, 1)), []),
        # Nothing can absorb a new order of these channels: they are the output, or another depthwise layer reads them.
        ([1, 3, 20, 20], ((16, 1), (32, 16)), [1]),
        ([1, 3, 20, 20], ((16, 1), (32, 16), (32, 32), (16, 1)), [1]),
    ],
)
def test_the_runtime_runs_just_the_slow_shapes_in_float(shape, layers, floats):
    model = chain(shape, *layers)
    feeds = nets.feeds_for(model, 4, free=12)
    result = quantkit.quantize_static(model, data=feeds, skip=["repair"])
    assert in_float(result) == [f"conv{index}" for index in floats]
    assert oracles.kernels(result.model)["QLinearConv"] == len(layers) - len(floats)
    assert oracles.narrow_share(result.model) == 1 and oracles.sqnr(model, result.model, feeds) > 25


@pytest.mark.parametrize("options", [{"op_types": ["Conv"]}, {"include": ["*"]}, {"target": "openvino"}])
@pytest.mark.parametrize("layers", [THIN, NARROW_GROUPS, PARTIAL_BLOCKS])
def test_flags_and_other_targets_put_slow_shapes_on_integers(layers, options):
    model = chain([1, 1, 48, 48], *layers)
    assert in_float(quantkit.quantize_static(model, dry_run=True))
    assert not in_float(quantkit.quantize_static(model, dry_run=True, **options))


@pytest.mark.parametrize("layers", [THIN, ((32, 1), (64, 32), (16, 1))])
def test_a_plan_replays_byte_for_byte(layers, tmp_path):
    model = chain([1, 1, 48, 48], *layers)
    feeds = nets.feeds_for(model, 2)
    saved = quantkit.quantize_static(model, data=feeds, save_plan=tmp_path / "plan.json")
    replayed = quantkit.quantize_static(model, data=feeds, plan=tmp_path / "plan.json")
    assert saved.model.SerializeToString() == replayed.model.SerializeToString()


def separable(rank=2):
    """A multiplier of 3, whose input has a second reader, and whose output two dense layers read."""
    net = nets.Net()
    x = net.Relu(net.conv(net.input("x", [1, 4, *[8] * rank]), 4, 16, rank=rank))
    wide = net.Relu(net.conv(x, 16, 48, group=16, rank=rank, name="multiplier"))
    pooled = net.MaxPool(wide, kernel_shape=[3] * rank, pads=[1] * 2 * rank)
    branches = net.Add(net.conv(wide, 48, 16, size=1, rank=rank), net.conv(pooled, 48, 16, rank=rank))
    return net.model(net.conv(net.Add(branches, x), 16, 16, size=1, rank=rank))


def groups_of(model):
    nodes = [node for node in model.graph.node if node.op_type in ("Conv", "QLinearConv")]
    return {onnx.helper.get_node_attr_value(node, "group") for node in nodes}


@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (2, {}),
        (1, {}),
        (2, {"quant_format": "qoperator"}),
        (2, {"target": "arm"}),
        (2, {"effort": "high"}),
        (2, {"search": True, "min_sqnr": 40}),
    ],
)
def test_a_channel_multiplier_becomes_a_plain_depthwise_layer(rank, options):
    model = separable(rank)
    feeds = nets.feeds_for(model)
    result = quantkit.quantize_static(model, data=feeds, **options)
    oracles.assert_sound(model, result.model)
    assert oracles.sqnr(model, result.model, feeds, simulated="target" in options) > 28
    if "search" not in options:
        assert groups_of(result.model) == {1, 48} and not in_float(result)


def test_lowering_a_multiplier_costs_no_accuracy_and_misleads_no_comparison():
    model = separable()
    feeds = nets.feeds_for(model)
    lowered = quantkit.quantize_static(model, data=feeds, skip=["equalize"], target="arm").model
    plain = quantkit.quantize_static(model, data=feeds, skip=["equalize"], target="directml").model
    assert groups_of(plain) == {1, 16}
    assert oracles.sqnr(model, lowered, feeds, simulated=True) > oracles.sqnr(model, plain, feeds, simulated=True) - 0.5
    layers = quantkit.compare(model, lowered, data=feeds, layers=True).report["layers"]
    assert np.min([layer["accumulated_db"] for layer in layers]) > 25
