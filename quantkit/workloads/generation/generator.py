"""Run a chain of parts as in real use: the encoder once, the prompt in one step, and then a token at a time."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import track
from quantkit.core.types import Array, Feed, Runner
from quantkit.evaluate.speed import TimedRun
from quantkit.report.figures import counted
from quantkit.runtime.session import RunFailure
from quantkit.workloads.bundle import Bundle, facts_of
from quantkit.workloads.chains import Chain
from quantkit.workloads.generation.decoder import Context, Decoder

# A sample holds these keys beside the encoder's inputs. The first is its text, as [1, tokens].
TOKENS = "quantkit.tokens"
# This many of its first tokens are given, and the rest are predicted.
PROMPT = "quantkit.prompt"
# This key is present if the rest were sampled, and so are not the float model's greedy answer.
SAMPLED = "quantkit.sampled"
# This is the float encoder's output, so that calibration need not compute it again.
STATES = "quantkit.states"
# An answer may have at most this many tokens.
LIMIT = "quantkit.limit"
# This key is present if the decoder takes only one token at a time behind a cache.
STEPWISE = "quantkit.stepwise"
# The last tokens of a text go through the cache one by one, so that decoding steps are checked too.
_SINGLE_STEPS = 3
# This many tokens are half a minute of speech, or a paragraph.
USUAL_ANSWER = 96
# Each step copies the cache of the texts that are written at once, so its size is bounded.
MOST_CACHE_BYTES = 256 << 20
# Logits are the same if they differ by at most this share of their power. That is more than float16 rounds, and less
# than a missing mask changes.
_SAME_SHARE = 1e-5
# Configs give the longest text under one of these keys.
_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")
_UNLIMITED_LENGTH = 1 << 30


def encoder_feed(sample: Feed) -> Feed:
    """Return the encoder's inputs, which are all of a sample but the keys that describe its text."""
    return {name: array for name, array in sample.items() if name not in (TOKENS, PROMPT, SAMPLED, STATES, LIMIT)}


class Generator:
    """A generator runs a chain step by step.

    As a Runner, it is fed a sample's own tokens (teacher forcing), and returns the logits that predict each.
    """

    def __init__(self, bundle: Bundle, chain: Chain, open_part: Callable[[str], Runner]) -> None:
        facts = facts_of(bundle.parts[chain.first_step])
        config = facts.settings("config.json") or _from_genai(facts.settings("genai_config.json"))
        decoder_config = config["decoder"] if isinstance(config.get("decoder"), dict) else config
        # A later source overrides an earlier one.
        self.settings: dict[str, Any] = {}
        for source in (decoder_config, config, facts.settings("generation_config.json")):
            self.settings |= {key: value for key, value in source.items() if value is not None}
        self.chain = chain
        self.decoders = {
            name: Decoder(bundle.parts[name], decoder_config) for name in (chain.first_step, chain.later_steps)
        }
        self._open = cache(open_part)
        self.decoder = self.decoders[chain.first_step]
        self._end_tokens = set(np.ravel(self.settings.get("eos_token_id", [])).tolist())
        # The context of the last text is kept, so that its next piece need not read all the earlier ones again.
        self._last_context: Context | None = None
        if chain.encoder and "decoder_start_token_id" not in self.settings:
            raise QuantkitError(
                f"{bundle.label}: its config.json lacks decoder_start_token_id. "
                f"Use the config that was exported with this model."
            )

    def begin(self, feed: Feed, batch: int = 1, states: Array | None = None) -> Context:
        """Return a context with no tokens, after running any encoder on the feed.

        Pass the encoder's output as `states` where it is known already.
        """
        context = Context(np.zeros((batch, 0), np.int64))
        if self.chain.encoder:
            if states is None:
                states = next(iter(self._open(self.chain.encoder).run(encoder_feed(feed)).values()))
            mask = feed.get("attention_mask", np.ones(states.shape[:2], np.int64))
            context.encoded = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        return context

    def step(self, context: Context, new: Array) -> Array:
        """Advance the context by the new tokens, and return the logits after each as [batch, tokens, vocabulary]."""
        name = self.chain.later_steps if context.cache else self.chain.first_step
        decoder = self.decoders[name]
        if decoder.takes_one_token and new.shape[1] > 1:
            return np.concatenate([self.step(context, column[:, None]) for column in new.T], 1)
        outputs = self._open(name).run(decoder.feed(context, new))
        decoder.advance(context, new, outputs, self.decoders[self.chain.later_steps])
        logits: Array = outputs["logits"][:, -new.shape[1] :]
        return logits

    def run(self, feed: Feed) -> dict[str, Any]:
        """Return the logits along a sample's tokens. An encoder-decoder also returns its own answer."""
        if self.chain.encoder:
            return self._run_encoder_decoder(feed)
        return {"logits": self._decoder_logits(feed)}

    def _decoder_logits(self, feed: Feed) -> Array:
        """Return the logits with which a lone decoder predicts each token after the prompt."""
        tokens = feed[TOKENS]
        start = int(feed[PROMPT]) - 1
        end = tokens.shape[1] - 1
        context = self._context_after(tokens[:, :start])
        singles_from = start + 1
        if STEPWISE not in feed:
            singles_from = max(end - _SINGLE_STEPS, singles_from)
        logits = self._logits_along(context, tokens[:, start:end], singles_from - start)
        self._last_context = context
        return logits

    def _context_after(self, tokens: Array) -> Context:
        """Return a context that has read these tokens. That of the last text is reused if it ends just there."""
        last = self._last_context
        self._last_context = None
        if last and np.array_equal(last.tokens, tokens):
            return last
        context = self.begin({})
        if tokens.size:
            self.step(context, tokens)
        return context

    def _logits_along(self, context: Context, tokens: Array, at_once: int) -> Array:
        """Feed some of a text's tokens at once and the rest one by one, and return the logits after each."""
        pieces = [tokens[:, :at_once]]
        for index in range(at_once, tokens.shape[1]):
            pieces.append(tokens[:, index : index + 1])
        return np.concatenate([self.step(context, piece)[0] for piece in pieces])

    def _run_encoder_decoder(self, feed: Feed) -> dict[str, Any]:
        """Return an encoder-decoder's logits along the float model's answer, and its own greedy answer."""
        tokens = feed[TOKENS]
        prompt_length = int(feed[PROMPT])
        context = self.begin(feed)
        logits = self._logits_along(context, tokens[:, :-1], prompt_length)[prompt_length - 1 :]
        answer = tokens[0, prompt_length:]
        # A model that prefers the float model's token at every step would write the same answer by itself.
        if SAMPLED not in feed and not np.array_equal(self._suppressed(logits).argmax(1), answer):
            fresh_context = Context(tokens[:, :0], encoded=context.encoded)
            answer = self.generate(fresh_context, tokens[:, :prompt_length], int(feed[LIMIT]))[0]
        return {"logits": logits, "answer": answer}

    def takes_pieces(self, context: Context, tokens: Array) -> bool:
        """Return whether later steps can take several tokens at once, and remember the result.

        Some exports have no causal mask behind a cache, so that the first token's logits change with those after it.
        """
        later = self.decoders[self.chain.later_steps]
        if later.takes_pieces is None and tokens.shape[1] > 1:
            alone = self.step(context.fork(), tokens[:, :1])
            try:
                together = self.step(context.fork(), tokens)[:, :1]
                error_power = np.square(together - alone).sum()
                later.takes_pieces = bool(error_power <= _SAME_SHARE * np.square(alone).sum())
            except RunFailure:
                later.takes_pieces = False
        return bool(later.takes_pieces)

    def has_ended(self, answer: Array) -> bool:
        """Return whether an answer's last token is an end-of-text token."""
        return answer[0, -1] in self._end_tokens

    def up_to_end(self, text: Array) -> Array:
        """Return a row of tokens without any that follow its first end-of-text token."""
        ends = np.flatnonzero(np.isin(text, list(self._end_tokens)))
        return text[: ends[0] + 1] if ends.size else text

    def timed_run(self, feed: Feed) -> TimedRun:
        """Return a run along the sample's tokens, for timing.

        If each model wrote an answer of its own, one might get more work than the other.
        """
        count = feed[TOKENS].shape[1] - 1
        at_once = int(feed[PROMPT]) if self.chain.encoder else max(count - _SINGLE_STEPS, 1)
        encoder = "the encoder, " if self.chain.encoder else ""
        description = f"{encoder}a prompt of {counted(at_once, 'token')} and {count - at_once} more one at a time"
        return TimedRun(partial(self.run, feed | {SAMPLED: np.array(True)}), description)

    def prompt(self, context: Context) -> Array:
        """Return the tokens that an encoder-decoder's answer starts with, as [1, tokens]."""
        tokens = [self.settings["decoder_start_token_id"]]
        for _, token in sorted(self._forced_tokens().items()):
            if token is None:
                token = self._likeliest_language(context, tokens)
            tokens.append(token)
        no_timestamps = self.settings.get("no_timestamps_token_id")
        if no_timestamps is not None and no_timestamps not in tokens:
            tokens.append(no_timestamps)
        return np.array([tokens])

    def _forced_tokens(self) -> dict[int, int | None]:
        """Return the tokens that the config prescribes, by position. None leaves the choice to the model."""
        settings = self.settings
        if settings.get("forced_decoder_ids"):
            return dict(settings["forced_decoder_ids"])
        if "forced_bos_token_id" in settings:
            return {1: settings["forced_bos_token_id"]}
        if settings.get("lang_to_id"):
            # Whisper detects the language, and is then told to transcribe.
            return {1: None, 2: settings["task_to_id"]["transcribe"]}
        return {}

    def _likeliest_language(self, context: Context, tokens: list[int]) -> int:
        """Return the likeliest language token after `tokens`, or the likeliest of all if the config lists none."""
        logits = self.step(Context(context.tokens, encoded=context.encoded), np.array([tokens]))[0, -1]
        candidates = self.settings.get("lang_to_id", {}).values() or range(len(logits))
        return max(candidates, key=logits.__getitem__)

    def generate(
        self,
        context: Context,
        prompt: Array,
        length: int,
        rng: np.random.Generator | None = None,
        label: str | None = None,
        dictated: Sequence[Sequence[int]] = (),
    ) -> Array:
        """Generate at most `length` tokens after a prompt, and show progress under `label` if there is one.

        Without `rng`, decoding is greedy and stops once every text has ended. With it, the tokens are sampled, and no
        text ends early. The first texts go on with their `dictated` tokens before they choose any, so that prompts of
        different lengths share a batch with no padding.
        """
        pieces = [prompt]
        has_ended = np.zeros(len(prompt), bool)
        steps = range(min(length, self.longest - prompt.shape[1]))
        for step in track(steps, label, len(steps)) if label else steps:
            logits = self._suppressed(self.step(context, pieces[-1])[:, -1])
            tokens = self._sample_tokens(logits, rng) if rng else logits.argmax(1)
            for row, given in enumerate(dictated):
                if step < len(given):
                    tokens[row] = given[step]
            pieces.append(tokens[:, None])
            has_ended |= np.isin(tokens, list(self._end_tokens))
            if not rng and has_ended.all():
                break
        return np.hstack(pieces[1:])

    def _sample_tokens(self, logits: Array, rng: np.random.Generator) -> Array:
        """Draw a token from the softmax of each row, but never an end-of-text token. The logits are overwritten."""
        end_tokens = [token for token in self._end_tokens if token < logits.shape[1]]
        logits[:, end_tokens] = -np.inf
        logits -= logits.max(1, keepdims=True)
        weights = np.exp(logits, out=logits)
        cumulative = np.cumsum(weights, 1, out=weights)
        thresholds = rng.random((len(cumulative), 1), np.float32) * cumulative[:, -1:]
        chosen: Array = (cumulative >= thresholds).argmax(1)
        return chosen

    def _suppressed(self, logits: Array) -> Array:
        """Return a float32 copy of the logits, with -inf for the suppressed tokens and for Whisper's timestamps."""
        allowed = logits.astype(np.float32)
        allowed[:, self.settings.get("suppress_tokens", [])] = -np.inf
        if "no_timestamps_token_id" in self.settings:
            allowed[:, self.settings["no_timestamps_token_id"] :] = -np.inf
        return allowed

    @property
    def longest(self) -> int:
        """Return the most tokens that a text may have. There is in effect no limit if the config gives none."""
        for key in _LENGTH_KEYS:
            if key in self.settings:
                return int(self.settings[key])
        return _UNLIMITED_LENGTH

    @property
    def has_known_length(self) -> bool:
        return any(key in self.settings for key in _LENGTH_KEYS)


def _from_genai(config: dict[str, Any]) -> dict[str, Any]:
    """Translate genai_config.json, which GenAI's builder writes in place of config.json, to the latter's keys."""
    model = config.get("model", {})
    return {
        "head_dim": model.get("decoder", {}).get("head_size"),
        "max_position_embeddings": model.get("context_length"),
        **{key: model.get(key) for key in ("bos_token_id", "eos_token_id", "vocab_size")},
    }
