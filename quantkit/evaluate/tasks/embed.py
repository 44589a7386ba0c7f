"""A vector for each sample, which is also the standard form. Tokens' vectors are pooled, without the padding."""

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.tag import real_tokens
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, Task
from quantkit.report.verdict import Agreement, Measure

_NEIGHBOURS = 10
# Neighbours are looked for among the first samples only, so that memory is bounded. Among few, most are neighbours.
_FEWEST_KEPT, _MOST_KEPT = 3 * _NEIGHBOURS, 1024


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    floats = {
        name: each for name, each in evidence.arrays.items() if each.dtype.kind == "f" and each.ndim > 1 and each.size
    }
    vectors = [name for name, each in floats.items() if each.ndim == 2 and each.shape[1] > 1]
    unit = next(
        (name for name in vectors if np.allclose(np.linalg.norm(evidence.rows(name), axis=1), 1, atol=0.01)), None
    )
    named = next((name for name in (*vectors, *floats) if "embed" in name or "hidden_state" in name), None)
    name = unit or named or (next(iter((*vectors, *floats)), None) if asked else None)
    if name is None or not evidence.has_one_width(name, -1):
        return None

    def decode(outputs: Outputs, feed: Feed) -> list[Array]:
        batch = outputs[name].astype(np.float32)
        if batch.ndim != 3:
            return [row.ravel() for row in batch]
        rows = zip(batch, real_tokens(feed, batch.shape), strict=True)
        return [pooled(row[real], evidence.pooling) for row, real in rows]

    why = f"the rows of {name!r} have length 1" if unit else f"it puts out {name!r}" if named else ASKED
    return Task("embed", why, decode, _Tally, outputs=(name,))


def pooled(tokens: Array, pooling: str) -> Array:
    """One vector, by the modes of sentence-transformers' Pooling. Several are joined."""
    if not len(tokens):
        tokens = np.zeros((1, tokens.shape[1]), tokens.dtype)
    places = np.arange(1, len(tokens) + 1, dtype=np.float32)
    vectors = {
        "cls": tokens[0],
        "lasttoken": tokens[-1],
        "max": tokens.max(0),
        "mean": tokens.mean(0),
        "mean_sqrt_len": tokens.sum(0) / len(tokens) ** 0.5,
        "weightedmean": places @ tokens / places.sum(),
    }
    if unknown := set(pooling.split("+")) - vectors.keys():
        raise QuantkitError(f"1_Pooling/config.json: the mode {min(unknown)!r} is unknown. Pool with --postprocess.")
    return np.concatenate([vectors[mode] for mode in pooling.split("+")])


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    return Task("embed", POSTPROCESSED, lambda outputs, feed: list(map(np.ravel, results(outputs, feed))), _Tally)


def _nearest(vectors: Array) -> Array:
    likeness = vectors @ vectors.T
    np.fill_diagonal(likeness, -np.inf)
    return np.argsort(-likeness, axis=1, kind="stable")[:, :_NEIGHBOURS]


class _Tally:
    def __init__(self) -> None:
        self._samples, self._cosine = 0, 0.0
        self._has_signal = False
        self._kept: list[tuple[Array, Array]] = []

    def add(self, expected: Array, actual: Array, label: None) -> float:
        before, after = (each / max(float(np.linalg.norm(each)), 1e-30) for each in (expected, actual))
        cosine = 1.0 if np.array_equal(expected, actual) else float(before @ after)
        self._has_signal |= bool(expected.any())
        self._samples, self._cosine = self._samples + 1, self._cosine + cosine
        if len(self._kept) < _MOST_KEPT:
            self._kept.append((before, after))
        return 1 - cosine

    def agreement(self) -> Agreement:
        if not self._has_signal:
            return Agreement(Measure.COSINE, None)
        overlap = None
        if len(self._kept) >= _FEWEST_KEPT:
            before, after = (_nearest(np.stack(side)) for side in zip(*self._kept, strict=True))
            overlap = 100 * float((before[:, :, None] == after[:, None]).any(2).mean())
        return Agreement(Measure.COSINE, min(100 * self._cosine / self._samples, 100.0), neighbours_percent=overlap)

    def accuracy(self) -> None:
        return None
