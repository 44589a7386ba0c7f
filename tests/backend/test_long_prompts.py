"""A long prompt that is attended in pieces gives what it gives whole."""

import numpy as np
import onnx
import oracles
import pytest
from conftest import needs_soft_cap
from llama import Llama, logits_of

import quantkit
from quantkit.backend.emit import long_prompts

# One text, a batch that is padded on the left, and a long prompt behind a cache.
WAYS = [([0], [259, 1]), ([0, 70], [256, 1]), ([0, 3], [9, 301, 1])]
# Block-wise weights give each token its own scales, so what a pad holds cannot move the others.
OPTIONS = {"weight_only": True, "random": 2}


def logits(spelling, monkeypatch, **constants):
    with monkeypatch.context() as patch:
        for name, value in constants.items():
            patch.setattr(long_prompts, name, value)
        model = quantkit.quantize_dynamic(spelling.model(), **OPTIONS).model
    onnx.checker.check_model(model, full_check=True)
    assert oracles.operators(model)["If"] > spelling.blocks
    session = oracles.session(model)
    return np.concatenate([logits_of(session, *way) for way in WAYS])


@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param(Llama(cap=2.0, window=40), marks=needs_soft_cap),
        Llama(rope=None, mask="filled"),
        Llama(dtype="float16", mask="guarded"),
    ],
)
def test_pieces_give_what_the_whole_prompt_gives(spelling, monkeypatch):
    whole = logits(spelling, monkeypatch, _FEWEST_TOKENS=10_000)
    assert oracles.decibels(whole, logits(spelling, monkeypatch)) > 55


def test_a_prompt_whose_tokens_see_later_ones_is_taken_whole(monkeypatch):
    spelling = Llama(prefix=100)
    whole = logits(spelling, monkeypatch, _FEWEST_TOKENS=10_000)
    assert np.array_equal(whole, logits(spelling, monkeypatch))
    # Without its look at the mask, the same graph takes the pieces, and is wrong.
    assert oracles.decibels(whole, logits(spelling, monkeypatch, _HIDDEN=np.inf)) < 30


def test_four_bit_weights_take_a_prompt_whole():
    model = quantkit.quantize_dynamic(Llama(blocks=1).model(), weight_type="int4", **OPTIONS).model
    assert (oracles.operators(model)["Attention"], oracles.operators(model)["If"]) == (1, 0)


def test_padding_that_sees_no_token_is_the_same_in_a_long_prompt():
    model = Llama(blocks=1).model()
    mask = np.int64(np.arange(300) >= np.array([[0], [200]]))
    ids = np.random.default_rng(0).integers(64, size=mask.shape)
    cache = np.zeros((2, 2, 0, 16), "f")
    feed = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1)}
    feed |= {f"past_key_values.0.{part}": cache for part in ("key", "value")}
    assert oracles.sqnr(model, quantkit.quantize_dynamic(model, **OPTIONS).model, [feed]) > 30
