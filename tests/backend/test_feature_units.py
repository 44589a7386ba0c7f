"""Features and columns in different units, and constants that must not be rounded."""

import itertools

import nets
import numpy as np
import oracles
import pytest
import tabular

import quantkit

WAYS = {
    "no data": lambda model, feeds: quantkit.quantize_dynamic(model),
    "dynamic": lambda model, feeds: quantkit.quantize_dynamic(model, data=feeds),
    "static": lambda model, feeds: quantkit.quantize_static(model, data=feeds),
}
every_way = pytest.mark.parametrize("way", WAYS)
KINDS = list(itertools.product(tabular.FIRST_LAYERS, tabular.NORMALISATIONS))


def judged(case, way):
    """Return the SQNR on unseen samples, and the quantized model."""
    quantized = WAYS[way](case.model, case.feeds(16, 0)).model
    oracles.assert_sound(case.model, quantized)
    return oracles.sqnr(case.model, quantized, case.feeds(8, 1)), quantized


@every_way
@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_random_units_cost_no_accuracy_and_leave_no_layer_in_float(seed, way):
    source = tabular.SOURCES[seed % len(tabular.SOURCES)]
    decibels, quantized = judged(tabular.case(seed, *KINDS[seed], source), way)
    assert decibels > 25
    assert oracles.narrow_share(quantized) == 1


def folded(means, deviations, hidden=64, draw=lambda rng, shape: rng.standard_normal(shape)):
    """Build a perceptron whose first layer has absorbed the standardisation of its features."""
    net, width = nets.Net(3), len(means)
    weights = net.weights(hidden, width) / deviations
    x = net.Gemm(net.input("x", ["rows", width]), weights, 0.1 * net.weights(hidden) - weights @ means, transB=1)
    model = net.model(net.linear(net.Relu(net.linear(net.Relu(x), hidden, 64)), 64, 4))

    def feeds(count, seed):
        return [
            {"x": np.float32(means + deviations * each)}
            for each in draw(np.random.default_rng(seed), (count, 16, width))
        ]

    return tabular.Case(model, feeds)


UNUSUAL = {
    "thirteen decades": lambda: folded(np.geomspace(1e-5, 1e8, 16), np.geomspace(1e-5, 1e8, 16)),
    "one large feature": lambda: folded(np.zeros(16), np.r_[3e4, np.ones(15)]),
    "all far from zero": lambda: folded(np.linspace(-100, 100, 16), np.ones(16)),
    "a year among many": lambda: folded(np.r_[2015, 48, np.zeros(46)], np.r_[5, 0.2, np.ones(46)], hidden=32),
}


@every_way
@pytest.mark.parametrize("name", UNUSUAL)
def test_extreme_units_and_offsets_are_evened_out(name, way):
    decibels, quantized = judged(UNUSUAL[name](), way)
    assert decibels > 28
    assert oracles.narrow_share(quantized) == 1


def test_a_layer_whose_offsets_cannot_be_found_without_data_stays_float():
    case = folded(np.linspace(-100, 100, 48), np.ones(48), hidden=32)
    result = quantkit.quantize_dynamic(case.model)
    assert [node["mode"] for node in result.report["nodes"]] == ["float", "dynamic", "dynamic"]
    assert oracles.sqnr(case.model, result.model, case.feeds(8, 1)) > 30


@every_way
def test_long_tails_are_not_cut_off(way):
    case = folded(np.zeros(16), np.geomspace(0.01, 1e3, 16), draw=lambda rng, shape: rng.lognormal(size=shape) / 2)
    assert judged(case, way)[0] > 20


@every_way
def test_words_that_no_sample_held_are_still_read_rightly(way):
    def bags(rng, shape):
        return np.eye(shape[-1])[rng.integers(0, shape[-1], shape[:-1])] * 30

    assert judged(folded(np.zeros(600), np.ones(600), draw=bags), way)[0] > 25


def test_features_of_one_unit_gain_no_node():
    case = folded(np.zeros(16), np.ones(16))
    plain = quantkit.quantize_dynamic(case.model, skip=["smooth"]).model
    assert oracles.operators(judged(case, "no data")[1]) == oracles.operators(plain)


def test_one_huge_filter_and_masked_hidden_units_are_no_raw_features():
    net = nets.Net()
    first = net.weights(16, 8, 3)
    first[0, 0] *= 1e3
    second = net.weights(16, 16, 3) * np.geomspace(0.1, 10, 16)[:, None]
    x = net.Conv(net.input("x", [1, 8, 12]), first, pads=[1, 1])
    model = net.model(net.Conv(net.Mul(net.Tanh(x), net.input("mask", [1, 1, 12])), second))
    plain = quantkit.quantize_dynamic(model, skip=["smooth"]).model
    assert oracles.operators(quantkit.quantize_dynamic(model).model) == oracles.operators(plain)


def looked_up(read):
    """Build a perceptron behind `read(net, items)`, which makes 16 features of each item."""
    net = nets.Net(4)
    x = read(net, net.input("items", ["rows"], nets.INT64))
    model = net.model(nets.info(net.linear(net.Relu(net.linear(x, 16, 64)), 64, 8), ["rows", 8]))
    return tabular.Case(
        model,
        lambda count, seed: [{"items": each} for each in np.random.default_rng(seed).integers(0, 500, (count, 16))],
    )


def normalised_columns(net, items):
    deviations = np.geomspace(0.01, 1e3, 16)
    x = net.Div(net.Gather(deviations * net.rng.standard_normal((500, 16)), items), deviations)
    return net.LayerNormalization(x, np.ones(16), np.zeros(16))


@every_way
def test_unlike_columns_are_evened_out_in_front_of_a_norm_too(way):
    decibels, quantized = judged(looked_up(normalised_columns), way)
    assert decibels > 30
    assert oracles.narrow_share(quantized) == 1


def divisors(net, items):
    sizes = net.Gather(10 ** net.rng.uniform(-3, 1, (500, 16)), items)
    return net.Tanh(net.Div(0.01, sizes))


def codes(net, items):
    indices = net.Cast(net.Gather(net.rng.integers(0, 1000, (500, 16)).astype("f"), items), to=nets.INT64)
    return net.Gather(net.weights(1000, fan_in=1), indices)


def phases(net, items):
    return net.Sin(net.Gather(300 * net.weights(500, 16, fan_in=1), items))


@every_way
@pytest.mark.parametrize("read", [divisors, codes, phases])
def test_a_table_whose_exact_values_matter_keeps_them(read, way):
    assert judged(looked_up(read), way)[0] > 24


@pytest.mark.parametrize("reader", ["Div", "Pow", "Greater", "Max", "Mod", "PRelu"])
def test_a_large_constant_that_is_not_summed_is_not_rounded(reader):
    net = nets.Net()
    constant = net.weights(64, 64, fan_in=1)
    x = net.linear(net.input("x", [64, 64]), 64, 64)
    x = net.op(reader, net.Sigmoid(x), constant, **({"fmod": 1} if reader == "Mod" else {}))
    quantized = quantkit.quantize_dynamic(net.model(net.Cast(x, to=nets.FLOAT)), force=True).model
    assert any(np.array_equal(constant, each) for each in oracles.matrices(quantized))
