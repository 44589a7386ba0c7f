"""Small models that run in a loop or in a chain, and programs that use them."""

import nets
import numpy as np
import onnxruntime as ort


def streaming():
    """Its state grows far beyond what the first frame leaves."""
    net = nets.Net()
    frame, state = net.input("frame", [1, 16]), net.input("state", [1, 32])
    inner = net.Add(net.linear(frame, 16, 32), net.Mul(net.linear(state, 32, 32), 0.02))
    later = net.Add(net.Mul(state, 0.95), net.Relu(inner), out="later")
    return net.model(net.linear(later, 32, 8, out="y"), later)


def stream(session, clips=6, frames=30, seed=0):
    rng, answers = np.random.default_rng(seed), []
    for _ in range(clips):
        state = np.zeros((1, 32), "f")
        for _ in range(frames):
            answer, state = session.run(None, {"frame": rng.standard_normal((1, 16), "f"), "state": state})
            answers.append(answer)
    return np.concatenate(answers)


def part(seed):
    net = nets.Net(seed)
    return net.model(net.linear(net.Relu(net.linear(net.input("x", ["batch", 16]), 16, 32)), 32, 16, out="y"))


def chain(first, second, runs=20):
    rng, sessions = np.random.default_rng(0), [ort.InferenceSession(str(path)) for path in (first, second)]
    middles = (sessions[0].run(None, {"x": rng.standard_normal((4, 16), "f")})[0] for _ in range(runs))
    return np.concatenate([sessions[1].run(None, {"x": middle})[0] for middle in middles])


def voice():
    """Each sound gets a rounded number of frames, and each frame becomes 64 samples of two tones and some noise."""
    net = nets.Net()
    sounds = net.Tanh(net.linear(net.input("x", ["sounds", 16]), 16, 16, name="encoder"))
    frames = net.Ceil(net.Add(net.MatMul(sounds, net.weights(16, 1, fan_in=1), name="durations"), 20.0))
    ends = net.CumSum(net.Reshape(frames, [-1]), 0)
    times = net.Unsqueeze(net.Range(0.0, net.ReduceMax(ends, keepdims=0), 1.0), [1])
    owners = net.ReduceSum(net.Cast(net.GreaterOrEqual(times, ends), to=nets.INT64), [1], keepdims=0)
    spread = net.Gather(sounds, owners)
    spread = net.Add(spread, net.Mul(net.RandomNormalLike(spread), 0.3))
    tones = np.sin(2 * np.pi * np.outer(np.arange(16) % 2 + 1, np.arange(64)) / 64 + np.arange(16)[:, None])
    return net.model(net.Reshape(net.MatMul(spread, tones / 16, name="vocoder"), [1, -1], out="audio"))
