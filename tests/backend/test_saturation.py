"""Weights that keep the pair limit fit the 16-bit sums of an x86 CPU without VNNI, on any machine that runs this."""

import nets
import numpy as np
import oracles
import pytest

import quantkit


def largest_pair_sum(model):
    """Return the largest sum that vpmaddubsw can meet: two neighbouring weights of one sign, each times 255."""
    [weights] = [each for each in oracles.constants(model).values() if each.dtype == np.int8 and each.ndim == 2]
    pairs = weights.astype(int).reshape(-1, 2, weights.shape[1])
    return 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min())


@pytest.mark.parametrize("command", [quantkit.quantize_static, quantkit.quantize_dynamic])
@pytest.mark.parametrize(
    ("options", "fits"),
    [({}, True), ({"reduce_range": True}, True), ({"skip": ["pair-limit"]}, True), ({"target": "vnni"}, False)],
)
def test_only_weights_for_vnni_could_overflow_a_pair_sum(command, options, fits):
    net = nets.Net()
    model = net.model(net.MatMul(net.input("x", ["batch", 4, 64]), net.rng.uniform(0.8, 1, (64, 32))))
    result = command(model, data=nets.feeds_for(model, 32), force=True, **options)
    assert (largest_pair_sum(result.model) <= np.iinfo(np.int16).max) == fits
