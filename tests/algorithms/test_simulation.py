"""The simulation rounds as the runtime's integer kernels do."""

import nets
import numpy as np
import oracles
import pytest
from solving import solved

from quantkit.algorithms.simulation import SWITCHES, Simulation
from quantkit.graph.save import to_proto


def perceptron():
    net = nets.Net()
    hidden = net.Relu(net.linear(net.input("x", ["batch", 8, 32]), 32, 64))
    return net.model(net.linear(net.Gelu(net.linear(hidden, 64, 64)), 64, 16), opset=21)


def convolutions():
    net = nets.Net()
    hidden = net.Relu(net.conv(net.input("x", [1, 8, 12, 12]), 8, 16))
    # The simulation rounds a tensor where a node reads it, so the last layer needs a reader.
    return net.model(net.Erf(net.conv(hidden, 16, 16, group=16)))


@pytest.mark.parametrize(
    ("build", "kind", "options"),
    [
        (convolutions, "qdq", {}),
        (convolutions, "qoperator", {}),
        (convolutions, "qdq", {"activation_type": "int8"}),
        (perceptron, "qdq", {}),
        (perceptron, "dynamic", {}),
        (perceptron, "dynamic", {"skip": ["token-scales"]}),
    ],
)
def test_the_simulation_is_much_closer_to_the_kernels_than_float_is(build, kind, options):
    model = build()
    feeds = nets.feeds_for(model)
    _, solution = solved(model, feeds, kind, **options)
    simulated = oracles.run(to_proto(Simulation(solution.plan, solution.parameters).model), feeds, simulated=True)
    on_kernels = oracles.run(to_proto(solution.emitted().model), feeds)
    assert oracles.decibels(on_kernels, simulated) > oracles.decibels(on_kernels, oracles.run(model, feeds)) + 10


@pytest.mark.parametrize(("build", "kind"), [(convolutions, "qdq"), (perceptron, "dynamic")])
def test_the_switches_go_from_float_to_the_whole_simulation(build, kind):
    model = build()
    feeds = nets.feeds_for(model)
    _, solution = solved(model, feeds, kind)
    switched = Simulation(solution.plan, solution.parameters, switched=True)

    def outputs(is_on):
        states = {SWITCHES: np.full(len(switched.switches), is_on)}
        return oracles.run(to_proto(switched.model), [feed | states for feed in feeds], simulated=True)

    whole = oracles.run(to_proto(Simulation(solution.plan, solution.parameters).model), feeds, simulated=True)
    assert oracles.decibels(oracles.run(model, feeds), outputs(False)) > 100
    assert oracles.decibels(whole, outputs(True)) > 60
