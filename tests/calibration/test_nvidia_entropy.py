"""TensorRT's tables get NVIDIA's entropy method, which a naive version of it judges here."""

import json

import nets
import numpy as np
import pytest

import quantkit
from quantkit.numerics.ranges import nvidia_divergences


def naive_divergence(counts, kept):
    p = counts[:kept].copy()
    p[-1] += counts[kept:].sum()
    levels = np.arange(kept) * 128 // kept
    is_occupied = counts[:kept] > 0
    level_means = np.bincount(levels, counts[:kept]) / np.maximum(np.bincount(levels, is_occupied), 1)
    q = level_means[levels] * is_occupied
    if q[-1] == 0:
        return np.inf
    p, q = p[p > 0] / p.sum(), q[p > 0] / q.sum()
    return (p * np.log(p / q)).sum()


def naive_amax(values):
    counts, edges = np.histogram(np.abs(values), 2048, (0, np.abs(values).max()))
    counts = counts.astype(float)
    counts[0] = counts[1]
    return edges[min(range(2048, 127, -1), key=lambda kept: naive_divergence(counts, kept))]


def test_each_divergence_is_that_of_the_naive_method():
    counts = np.histogram(np.abs(np.random.default_rng(0).standard_t(3, 5000)), 500)[0].astype(float)
    expected = [naive_divergence(counts, kept) for kept in range(128, 501)]
    assert np.isinf(expected).any()
    np.testing.assert_allclose(nvidia_divergences(counts), expected, atol=1e-9)


def test_tensorrts_formats_get_nvidias_range_and_say_so(cli):
    values = np.exp(np.random.default_rng(0).standard_normal((50, 1, 8000), np.float32))
    quantkit.calibrate(nets.passing_on([1, 8000]), "m.calib", data=[{"x": each} for each in values], method="entropy")
    assert "NVIDIA's algorithm" in cli("export-table m.calib --format trt -o m.cache").out
    assert cli("export-table m.calib --format json -o m.json --json").json["entropy_variant"] == "quantkit"
    converted = quantkit.export_table("m.cache", format="json")
    assert converted.report["entropy_variant"] is None
    # The counts are moved from the calibration's bins, and so are not exact.
    assert json.loads(converted.content)["x"][1] == pytest.approx(naive_amax(values), rel=0.03)
