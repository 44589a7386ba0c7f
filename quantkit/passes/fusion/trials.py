"""Tries to refute a rewrite, by running the original and the rewritten model on awkward inputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import UNPACKED, RunFailure, Settings, first_accepted

# Fused kernels sum in another order, and float16 outputs round that to about 65 dB. A wrong fusion is under 30.
_SAME_DB = 50.0
# Larger outputs are masks, such as those that a model puts on logits. They would drown the others.
_LARGEST_SIGNAL = 1e15
# Outputs are compared in chunks of this many values, which fit the cache.
_CHUNK = 1 << 15


class FusionFailure(QuantkitError):
    """The original is kept. The message completes "because ..."."""


@dataclass(frozen=True)
class Trial:
    # Completes "on ...".
    description: str
    # Alternatives, of which the first that the original model takes is used.
    feeds: Iterable[Feed]
    is_padded: bool = False


def require_same(original: ir.Model, rewritten: ir.Model, trials: Iterable[Trial], runtime: Runtime) -> None:
    # Packing the weights takes longer than it would save in so few runs.
    settings = Settings("none", UNPACKED, plan_memory=False)
    original_session = open_session(original, runtime, "the model", settings)
    rewritten_session = open_session(rewritten, runtime, "the fused model", settings)
    has_run = False
    for trial in trials:
        accepted = first_accepted(original_session.run, trial.feeds)
        if accepted is None:
            continue
        has_run = True
        feed, expected = accepted
        try:
            actual = rewritten_session.run(feed)
        except RunFailure as error:
            raise FusionFailure(f"the fused model fails to run on {trial.description}") from error
        for name in expected:
            if not _is_same(expected[name], actual[name]):
                raise FusionFailure(f"the fused model's output {name!r} differs on {trial.description}")
    if not has_run:
        raise FusionFailure("it takes none of the inputs on which quantkit would check the fused model")


def _is_same(expected: Any, actual: Any) -> bool:
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(map(_is_same, expected, actual))
    if isinstance(expected, dict):
        numbers = [np.array([*each.values()]) for each in (expected, actual)]
        return list(expected) == list(actual) and _is_same(*numbers)
    if not isinstance(expected, np.ndarray) or expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    signal_energy, error_energy = _energies(expected.ravel(), actual.ravel())
    return error_energy <= signal_energy * 10 ** (-_SAME_DB / 10)


def _energies(expected: Array, actual: Array) -> tuple[float, float]:
    """Return the sum of the squares of a vector, and that of its error."""
    signal_energy = 0.0
    error_energy = 0.0
    for start in range(0, len(expected), _CHUNK):
        signal = expected[start : start + _CHUNK].astype(np.float64)
        error = actual[start : start + _CHUNK].astype(np.float64)
        # Where the original gives NaN, as it may for a row that is all padding, any answer is as good.
        is_signal = np.abs(signal) < _LARGEST_SIGNAL
        if not is_signal.all():
            signal = signal[is_signal]
            error = error[is_signal]
        error -= signal
        signal_energy += float(signal @ signal)
        error_energy += float(error @ error)
    return signal_energy, error_energy
