"""The rows that are kept while samples are drawn are those that a run of their own would give."""

from pathlib import Path

import numpy as np
import pytest
from decoders import save_language_model, save_speech_model

from quantkit.backend.plan.scheme import choose_scheme
from quantkit.calibration.rows import collect_rows
from quantkit.calibration.watchers import FeedWatcher, SamplingWatcher
from quantkit.commands.config import resolve
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.pipeline.calibration import DrawSamples

MODELS = {
    "language": (save_language_model, {"random": 5}, "model.onnx"),
    "speech": (save_speech_model, {"data": "clips"}, "encoder_model.onnx"),
}


def drawn(kind):
    save, options, part = MODELS[kind]
    save(Path("model"))
    state = DrawSamples().apply(resolve("model", None, choose_scheme("dynamic", options), options).initial)
    context = state.parts[part].context
    tensors = list(dict.fromkeys(layer.source for layer in context.plan().fitted_on_rows()))
    return state, part, context, tensors


@pytest.mark.parametrize("kind", MODELS)
def test_watched_rows_are_those_of_a_run_on_the_feeds(cli, kind):
    state, part, context, tensors = drawn(kind)
    stress = state.workload.stress_feeds(part)
    expected = collect_rows(context.base, tensors, state.samples.feeds[part], stress, context.runtime, "")
    watched = state.samples.rows[part]
    assert watched and watched.keys() == expected.keys()
    for name, load in expected.items():
        wanted, found = load(), watched[name]()
        tolerance = 1e-3 * np.abs(wanted.values).max()
        np.testing.assert_allclose(found.values, wanted.values, atol=tolerance)
        assert (found.extremes is None) == (wanted.extremes is None) == (kind == "speech")
        if kind == "language":
            np.testing.assert_allclose(found.extremes, wanted.extremes, atol=tolerance)


@pytest.mark.parametrize("kind", MODELS)
def test_a_watcher_gives_no_rows_for_feeds_that_it_has_not_seen(cli, kind):
    state, part, context, tensors = drawn(kind)
    seen, unseen = (feed for _, feed in feeds(state.samples.feeds[part].samples[:2]))
    if kind == "speech":
        watcher = FeedWatcher(context.base, tensors, 1, context.runtime, "")
    else:
        watcher = SamplingWatcher(context.base, tensors, context.runtime, "")
    watcher.run(seen)
    assert watcher.rows_for(Dataset([Sample(0, ("seen",), seen.copy)]), [])
    assert not watcher.rows_for(Dataset([Sample(0, ("unseen",), unseen.copy)]), [])
