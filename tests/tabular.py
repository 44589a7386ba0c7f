"""Small models whose features have random units, as an age has beside an income."""

from dataclasses import dataclass

import nets
import numpy as np

ML = {"domain": "ai.onnx.ml"}
FIRST_LAYERS = ("gemm", "matmul", "matmul without bias", "conv1d", "padded conv1d", "lstm")
NORMALISATIONS = ("folded", "arithmetic", "scaler", "batch norm")
SOURCES = ("input", "two inputs", "table")


@dataclass
class Case:
    model: object
    # Takes a count and a seed, and returns that many feeds.
    feeds: object


def case(seed, first, normalisation, source):
    """Build a model that would be ordinary on standardised features, and give it features in other units."""
    net = nets.Net(seed)
    width = int(net.rng.choice([8, 12, 24, 40]))
    hidden = int(net.rng.choice([32, 64, 96]))
    deviations = 10 ** net.rng.uniform(-2, 3, width)
    means = deviations * net.rng.uniform(-3, 3, width)
    is_convolution = "conv1d" in first
    is_sequence = is_convolution or first == "lstm"
    x, feeds = _features(net, source, means, deviations, is_sequence)
    if is_convolution:
        x = net.Transpose(x, perm=[0, 2, 1])
    weights = net.weights(hidden, width, 3) if is_convolution else net.weights(hidden, width)
    bias = 0.1 * net.weights(hidden)
    per_feature = (-1, 1) if is_convolution else (-1,)
    if normalisation == "folded":
        weights = weights / deviations.reshape(per_feature)
        bias = bias - (weights * means.reshape(per_feature)).reshape(hidden, -1).sum(1)
    elif normalisation == "scaler" and not is_sequence:
        x = net.Scaler(x, offset=means.tolist(), scale=(1 / deviations).tolist(), **ML)
    elif normalisation == "batch norm" and first != "lstm":
        x = net.BatchNormalization(x, np.ones(width), np.zeros(width), means, deviations**2, epsilon=0.0)
    else:
        x = net.Div(net.Sub(x, means.reshape(per_feature)), deviations.reshape(per_feature))
    x, size = _first_layer(net, first, x, weights, bias)
    x = net.Relu(net.linear(x, size, 48))
    output = nets.info(net.linear(x, 48, 8), ["rows", 8])
    return Case(net.model(output), feeds)


def _features(net, source, means, deviations, is_sequence):
    """Return the features, with their axis last, and a function that makes feeds."""
    width = len(means)
    declared = ["rows", 6] if is_sequence else ["rows"]
    shape = (4, 6) if is_sequence else (16,)

    def draw(rng, *leading):
        return (means + deviations * rng.standard_normal((*leading, width))).astype("f")

    def feeds(count, seed):
        rng = np.random.default_rng(seed)
        if source == "table":
            return [{"items": rng.integers(0, 500, shape)} for _ in range(count)]
        rows = [draw(rng, *shape) for _ in range(count)]
        if source == "input":
            return [{"x": each} for each in rows]
        return [{"x": each[..., :3].copy(), "more": each[..., 3:].copy()} for each in rows]

    if source == "table":
        return net.Gather(draw(net.rng, 500), net.input("items", declared, nets.INT64)), feeds
    if source == "input":
        return net.input("x", [*declared, width]), feeds
    return net.Concat(net.input("x", [*declared, 3]), net.input("more", [*declared, width - 3]), axis=-1), feeds


def _first_layer(net, kind, x, weights, bias):
    """Return a vector for each sample, and its size."""
    hidden = len(bias)
    if kind == "gemm":
        return net.Relu(net.Gemm(x, weights, bias, transB=1)), hidden
    if kind == "matmul":
        return net.Relu(net.Add(net.MatMul(x, weights.T), bias)), hidden
    if kind == "matmul without bias":
        return net.Relu(net.MatMul(x, weights.T)), hidden
    if kind == "lstm":
        size = hidden // 4
        recurrence = net.weights(hidden, size)[None]
        biases = np.concatenate([bias, 0 * bias])[None]
        steps = net.Transpose(x, perm=[1, 0, 2])
        _, last = net.LSTM(steps, weights[None], recurrence, biases, hidden_size=size, outputs=2)
        return net.Squeeze(last, [0]), size
    x = net.Relu(net.Conv(x, weights, bias, pads=[int(kind == "padded conv1d")] * 2))
    return net.ReduceMean(x, axes=[2], keepdims=0), hidden
