"""Which precision a node falls back to, for each kind of rounding that can cause an error."""

import nets
import pytest
from solving import solved

from quantkit.algorithms.mixed_precision.fallbacks import Fallbacks
from quantkit.backend.plan.precision import Reason


def convolutions():
    net = nets.Net()
    x = net.input("x", [1, 8, 8, 8])
    for name in "abc":
        x = net.conv(x, 8, 8, name=name, out=f"{name}_out")
    return net.model(x, opset=21)


def products():
    net = nets.Net()
    x = net.input("x", [1, 8, 32])
    for name in "abc":
        x = net.Tanh(net.MatMul(x, net.weights(32, 32), name=name))
    return net.model(x, opset=21)


def candidates(model, kind, options, errors_of, plain_float=False, **limits):
    feeds = nets.feeds_for(model)
    context, solution = solved(model, feeds, kind, **options)
    nodes = {node.name: node for node in solution.plan.placements}
    fallbacks = Fallbacks(context, solution.plan, feeds[0], Reason.REPAIR, plain_float)
    return fallbacks.candidates(errors_of(nodes), **limits)


def in_words(candidate):
    words = {}
    for name, choice in candidate.choices.items():
        form = choice.precision.activations
        words[name] = choice.precision.mode
        if form is not None:
            words[name] += f" {form.type.name} {form.granularity.name}"
    return words


def of_input(nodes):
    return {nodes["b"].inputs[0]: 1.0}


def of_weights(nodes):
    return {nodes["b"]: 1.0}


BY_TOKEN = "dynamic uint8 TOKEN"
SIXTEEN_BITS = "integer uint16 TENSOR"


@pytest.mark.parametrize(
    ("build", "kind", "options", "errors_of", "expected"),
    [
        (convolutions, "qdq", {}, of_input, {"a": "stored", "b": "stored"}),
        (convolutions, "qdq", {}, of_weights, {"b": "float"}),
        (convolutions, "qdq", {"target": "qnn"}, of_input, {"a": SIXTEEN_BITS, "b": SIXTEEN_BITS}),
        (products, "qdq", {}, of_input, {"b": BY_TOKEN}),
        (products, "qdq", {}, of_weights, {"b": BY_TOKEN}),
        (products, "qdq", {"skip": ["token-scales"]}, of_input, {"b": "stored"}),
        (products, "dynamic", {}, of_input, {"b": "stored"}),
        (products, "dynamic", {}, of_weights, {"b": "float"}),
        (products, "weight-only", {"weight_type": "int4"}, of_weights, {"b": BY_TOKEN}),
    ],
)
def test_each_rounding_has_its_fallback(build, kind, options, errors_of, expected):
    [candidate] = candidates(build(), kind, options, errors_of)
    assert in_words(candidate) == expected and candidate.removed == 1


def test_an_npu_has_no_fallback_for_weights():
    assert candidates(convolutions(), "qdq", {"target": "qnn"}, of_weights) == []


def test_fallbacks_that_exclude_must_repeat_are_plain_float():
    [candidate] = candidates(products(), "qdq", {}, of_input, plain_float=True)
    assert in_words(candidate) == {"b": "float"}


def test_the_larger_error_goes_first_and_one_layer_always_stays():
    found = candidates(convolutions(), "qdq", {}, lambda nodes: {nodes["a"]: 1.0, nodes["b"]: 2.0, nodes["c"]: 5.0})
    assert [list(candidate.choices) for candidate in found] == [["c"], ["c", "b"]]
    assert [candidate.removed for candidate in found] == [5 / 8, 7 / 8]


def test_a_fallback_that_costs_too_much_time_is_not_offered():
    assert candidates(convolutions(), "qdq", {}, of_weights, most_slowdown=0.01) == []
