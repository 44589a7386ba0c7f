"""Work that an encoder-decoder shares between samples, chains and phases gives what separate runs would."""

from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from decoders import save_speech_model

from quantkit.backend.plan.scheme import choose_scheme
from quantkit.commands.config import resolve
from quantkit.data.dataset import feeds
from quantkit.runtime.session import RunFailure
from quantkit.workloads.generation.generator import PROMPT, TOKENS, USUAL_ANSWER
from quantkit.workloads.generation.texts import as_texts


@pytest.fixture
def state(cli):
    save_speech_model(Path("asr"))
    options = {"data": "clips"}
    return resolve("asr", None, choose_scheme("dynamic", options), options).initial


class Counted:
    """This part counts its runs by their batch size, and may refuse batches."""

    def __init__(self, session, takes_batches=True):
        self.session = session
        self.takes_batches = takes_batches
        self.runs = Counter()

    def run(self, feed):
        batch = max(len(array) for array in feed.values())
        self.runs[batch] += 1
        if batch > 1 and not self.takes_batches:
            raise RunFailure("no batches")
        return self.session.run(feed)


@pytest.mark.parametrize("takes_batches", [True, False])
def test_answers_in_a_batch_are_those_given_one_by_one(state, takes_batches):
    open_part = cache(lambda name: Counted(state.open_float(name), takes_batches))
    generator = state.workload.runner(open_part)
    generator._end_tokens = set(range(0, 64, 3))
    texts = as_texts(state.config.given.data, generator, None, in_full=False)
    assert open_part("decoder_model_merged.onnx").runs[8] and len(texts.samples) == 10
    for _, feed in feeds(texts.samples):
        prompt = feed[TOKENS][:, : feed[PROMPT]]
        alone = generator.generate(generator.begin(feed), prompt, USUAL_ANSWER)
        np.testing.assert_array_equal(feed[TOKENS], np.hstack([prompt, alone]))


def test_an_answer_in_a_batch_stops_at_its_own_end(state):
    generator = state.workload.runner(state.open_float)
    assert generator.up_to_end(np.array([5, 2, 7, 2])).tolist() == [5, 2]
    assert generator.up_to_end(np.array([5, 7])).tolist() == [5, 7]


def test_a_second_chain_reuses_the_encoders_runs_but_the_timed_one_never_does(state):
    workload = state.workload
    texts = workload.completed(state.config.given.data.subsample(2), state.open_float)
    seen, unseen = (feed for _, feed in feeds(texts.samples))
    open_part = cache(lambda name: Counted(state.open_float(name)))
    merged, split = workload.runners(open_part)
    encoder_runs = open_part("encoder_model.onnx").runs
    expected = merged.run(seen)["logits"]
    np.testing.assert_allclose(split.run(seen)["logits"], expected, atol=1e-4)
    assert encoder_runs.total() == 1
    split.run(unseen)
    merged.timed_run(seen).call()
    assert encoder_runs.total() == 3
