"""Histograms, range methods and rounding, against naive references."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantkit.calibration.methods import RangeMethod, choose_range
from quantkit.calibration.statistics import observe
from quantkit.numerics.blocks import quantize_blocks
from quantkit.numerics.formats import INT4, Granularity, TensorFormat
from quantkit.numerics.gptq import factor, gptq_round, regress
from quantkit.numerics.histogram import histogram_of
from quantkit.numerics.qparams import fit_qparams
from quantkit.numerics.ranges import divergences, least_error_range
from quantkit.numerics.responses import Response
from quantkit.numerics.rounding import fit_scales, round_across_kernel, round_nearest

BLOCKS = TensorFormat(INT4, Granularity.BLOCK, block_size=32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def histogram(values):
    return histogram_of(values, float(values.min()), float(values.max()))


def range_by(method, values, **more):
    return choose_range(observe(values, None, 0), RangeMethod(method, **more))


def naive_divergence(counts, kept):
    p = counts[:kept].astype(float)
    p[-1] += counts[kept:].sum()
    q = np.zeros(kept)
    for level in range(128):
        start, stop = level * kept // 128, (level + 1) * kept // 128
        occupied = start + np.flatnonzero(p[start:stop])
        q[occupied] = max(counts[start:stop].sum(), 1e-4) / max(len(occupied), 1)
    return sum(a * np.log(a / b) for a, b in zip(p, q, strict=True) if a) / counts.sum()


def test_entropy_matches_a_naive_search_over_at_least_2048_bins():
    counts = np.trim_zeros(histogram(normal(9000) ** 3).magnitudes(), "b")
    assert len(counts) >= 2048
    sizes = [*range(128, len(counts), 37), len(counts)]
    expected = [naive_divergence(counts, kept) for kept in sizes]
    np.testing.assert_allclose(divergences(counts)[np.array(sizes) - 128], expected, atol=1e-9)


def test_entropy_clips_an_outlier_and_keeps_uniform_data_whole():
    values = normal(200_000)
    values[777] = 60
    assert range_by("minmax", values)[1] == 60
    assert 3 < range_by("entropy", values)[1] < 8
    assert range_by("entropy", np.random.default_rng(0).random(200_000, np.float32))[1] > 0.97


@pytest.mark.parametrize("percentile", [99, 99.9, 99.999])
def test_percentile_matches_numpy_though_large_tensors_are_subsampled(percentile):
    values = normal(64, 128, 128) * np.linspace(0.1, 2, 128, dtype=np.float32)
    assert range_by("percentile", values, percentile=percentile)[1] == pytest.approx(
        np.percentile(abs(values), percentile), rel=0.04
    )


def test_mse_is_as_good_as_a_search_on_the_values_themselves():
    values = np.random.default_rng(0).laplace(size=16_000).astype("f")

    def error(low, high):
        step = (high - low) / 15
        return np.square(
            np.clip(np.rint(values / step), round(low / step), round(low / step) + 15) * step - values
        ).mean()

    found = least_error_range(histogram(values), (values.min(), values.max()), 15, symmetric=False)
    assert error(*found) < 1.1 * min(error(-edge, edge) for edge in np.linspace(2, 10, 50))


@pytest.mark.parametrize(("curve", "low", "high"), [("silu", -7, 20), ("sigmoid", -8, 8), ("hardswish", -3, 20)])
def test_a_range_ends_where_its_consumer_is_flat(curve, low, high):
    values = np.linspace(-40, 20, 9000, dtype=np.float32)
    found = least_error_range(histogram(values), (-40, 20), 255, False, Response(curve))
    assert low <= found[0] < low * 0.6 and high * 0.6 < found[1] <= high


@settings(max_examples=30)
@given(st.lists(st.integers(-30, 30), min_size=2, max_size=5))
def test_histograms_merge_exactly_in_any_order(exponents):
    parts = [np.maximum(normal(500, seed=index), -1) * np.float32(2.0**each) for index, each in enumerate(exponents)]
    whole = histogram(np.concatenate(parts))
    for ordered in (parts, parts[::-1]):
        merged = histogram(ordered[0])
        for part in ordered[1:]:
            merged = merged.merged(histogram(part))
        assert merged.exponent == whole.exponent and np.array_equal(merged.counts, whole.counts)


@given(st.floats(-1e15, 1e15), st.floats(0, 1e15), st.sampled_from(["uint8", "int8", "uint16", "int16"]), st.booleans())
def test_a_grid_holds_zero_and_covers_its_range(low, width, dtype, symmetric):
    grid = fit_qparams(low, low + width, dtype, symmetric and dtype[0] == "i")
    values = np.array([0, low, low + width])
    restored = (grid.quantize(values).astype(float) - grid.zero_point) * grid.scale
    assert 0 < grid.scale < np.inf and restored[0] == 0
    assert (abs(restored - values) <= 0.52 * grid.scale).all()


@pytest.mark.parametrize("size", [1, 9, 256, 600])
def test_the_factors_multiply_back_to_the_covariance(size):
    data = normal(2, 700, size).cumsum(2) * np.exp(normal(2, 1, size, seed=1))
    covariance = data.swapaxes(1, 2) @ data / 700
    feedback = factor(covariance, 700)  # This damps the Hessian in place.
    lower, order = feedback.matrix.astype(np.float64), feedback.order
    assert (np.triu(lower) == np.eye(size)).all()
    product = lower.swapaxes(1, 2) @ (feedback.residual[:, :, None] * lower)
    np.testing.assert_allclose(product, covariance[:, order[:, None], order], rtol=1e-4, atol=1e-3)


@settings(max_examples=30)
@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([0.0, 3.0, -3.0]))
def test_every_rounding_keeps_the_pair_limit(seed, channels, offset):
    weights = normal(6, 9 * channels, seed=seed) + np.float32(offset)
    scales, data = fit_scales(weights, "pairs"), normal(200, 9 * channels).cumsum(1)
    feedback = factor((data.T @ data / 200)[None], 200)
    for codes in (
        round_nearest(weights, scales, "pairs"),
        round_across_kernel(weights, scales, "pairs", (3, 3)),
        gptq_round(weights[None], 0.8 * scales[None], "pairs", feedback)[0][0],
    ):
        assert abs(codes).max() <= 127 and abs(codes[:, :-1:2] + codes[:, 1::2]).max() <= 128


def test_compensated_rounding_beats_nearest_on_correlated_inputs():
    weights, fit, unseen = normal(16, 96), normal(4000, 96, seed=1).cumsum(1), normal(4000, 96, seed=2).cumsum(1)
    feedback, scales = factor((fit.T @ fit / 4000)[None], 4000), fit_scales(weights, "full")

    def error(rounded):
        return np.square(unseen @ (rounded - weights).T).mean()

    compensated = gptq_round(weights[None], scales[None], "full", feedback)[0][0] * scales[:, None]
    assert error(compensated) < 0.2 * error(round_nearest(weights, scales, "full") * scales[:, None])
    assert error(quantize_blocks(weights, BLOCKS, feedback).dequantized()) < 0.2 * error(
        quantize_blocks(weights, BLOCKS).dequantized()
    )


def test_a_signed_scale_gives_a_blocks_largest_weight_the_longer_side():
    weights = normal(64, 96)
    symmetric = replace(BLOCKS, symmetric=True)
    plain, signed = (quantize_blocks(weights, replace(symmetric, signed_scales=each)) for each in (False, True))
    largest = abs(weights.reshape(64, 3, 32)).argmax(-1)[..., None]
    assert (np.take_along_axis(signed.qvalues, largest, -1) <= 1).all() and (signed.zero_points == 8).all()
    assert np.square(signed.dequantized() - weights).sum() < 0.95 * np.square(plain.dequantized() - weights).sum()


def test_regression_finds_a_real_relation_and_ignores_noise():
    x, truth = normal(2, 5000, 80), normal(80, 8, seed=1)
    feedback = factor(np.einsum("hnk,hnl->kl", x, x)[None] / 10_000, 10_000)

    def fitted(y):
        return regress(feedback, np.einsum("hnk,hnr->hkr", x, y)[:, None] / 10_000)[0]

    np.testing.assert_allclose(fitted(x @ truth), truth, atol=0.15)
    assert abs(fitted(normal(2, 5000, 8, seed=2))).max() < 1e-3
