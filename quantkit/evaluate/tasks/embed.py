"""This task gives each sample a vector, which is also the standard form. Tokens' vectors are pooled."""

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.tag import real_tokens
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, Task
from quantkit.report.verdict import Agreement, Measure

# Retrieval is usually scored on the first ten results.
_NEIGHBOURS = 10
# Among fewer samples than this, most are each other's neighbours anyway.
_FEWEST_KEPT = 3 * _NEIGHBOURS
# Neighbours are looked for among the first samples only, so that memory is bounded.
_MOST_KEPT = 1024


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if an output has rows of length 1 or is named as an embedding, or if it is asked for."""
    found = _find_embedding(evidence, asked)
    if found is None:
        return None
    name, why = found
    if not evidence.has_one_width(name, -1):
        return None

    def decode(outputs: Outputs, feed: Feed) -> list[Array]:
        batch = outputs[name].astype(np.float32)
        if batch.ndim != 3:
            return [row.ravel() for row in batch]
        rows = zip(batch, real_tokens(feed, batch.shape), strict=True)
        return [pooled(row[real], evidence.pooling) for row, real in rows]

    return Task("embed", why, decode, _Tally, outputs=(name,))


def _find_embedding(evidence: Evidence, asked: bool) -> tuple[str, str] | None:
    """Return the name of the output that most likely holds the embedding, and the reason for choosing it."""
    arrays = evidence.arrays
    floats = [name for name, array in arrays.items() if array.dtype.kind == "f" and array.ndim > 1 and array.size]
    vectors = [name for name in floats if arrays[name].ndim == 2 and arrays[name].shape[1] > 1]
    for name in vectors:
        if np.allclose(np.linalg.norm(evidence.rows(name), axis=1), 1, atol=0.01):
            return name, f"the rows of {name!r} have length 1"
    # One vector for each sample is preferred to one for each token.
    candidates = vectors + floats
    for name in candidates:
        if "embed" in name or "hidden_state" in name:
            return name, f"it puts out {name!r}"
    if asked and candidates:
        return candidates[0], ASKED
    return None


def pooled(tokens: Array, pooling: str) -> Array:
    """Pool the tokens' vectors by the modes of sentence-transformers. Modes joined by "+" are concatenated."""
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


def _unit(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-30)


def _nearest(vectors: Array) -> Array:
    """Return the indices of each unit vector's nearest neighbours among the others."""
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity, axis=1, kind="stable")[:, :_NEIGHBOURS]


class _Tally:
    """The tally averages the cosine similarity to float, and finds how many nearest neighbours stay the same."""

    def __init__(self) -> None:
        self._samples = 0
        self._cosine = 0.0
        self._has_signal = False
        self._kept: list[tuple[Array, Array]] = []

    def add(self, expected: Array, actual: Array, label: None) -> float:
        before = _unit(expected)
        after = _unit(actual)
        cosine = 1.0 if np.array_equal(expected, actual) else float(before @ after)
        self._has_signal |= bool(expected.any())
        self._samples += 1
        self._cosine += cosine
        if len(self._kept) < _MOST_KEPT:
            self._kept.append((before, after))
        return 1 - cosine

    def agreement(self) -> Agreement:
        if not self._has_signal:
            return Agreement(Measure.COSINE, None)
        overlap = None
        if len(self._kept) >= _FEWEST_KEPT:
            float_neighbours = _nearest(np.stack([before for before, _ in self._kept]))
            quantized_neighbours = _nearest(np.stack([after for _, after in self._kept]))
            is_still_neighbour = (float_neighbours[:, :, None] == quantized_neighbours[:, None]).any(2)
            overlap = 100 * float(is_still_neighbour.mean())
        return Agreement(Measure.COSINE, min(100 * self._cosine / self._samples, 100.0), neighbours_percent=overlap)

    def accuracy(self) -> None:
        return None
