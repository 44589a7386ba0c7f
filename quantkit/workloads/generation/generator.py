"""A chain of parts, run as it is in real use: the encoder once, a prompt at once, and then a token at a time."""

from collections.abc import Callable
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

# A sample's keys: its text, how many of its tokens are given and not predicted, and a mark that the rest were sampled.
TOKENS, PROMPT, SAMPLED = "quantkit.tokens", "quantkit.prompt", "quantkit.sampled"
# And what the float encoder made of it, so that calibration need not run that again.
STATES = "quantkit.states"
# The most tokens that an answer may have, and a mark that the cache takes only one token at a time.
LIMIT, STEPWISE = "quantkit.limit", "quantkit.stepwise"
# At the end of a text that is read, this many tokens go through the cache one by one.
_SINGLE_STEPS = 3
# In tokens: half a minute of speech, or a paragraph.
USUAL_ANSWER = 96
# Of the logits' power: more than float16 rounds, and less than a missing mask changes.
_SAME_SHARE = 1e-5
_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions")


def encoder_feed(sample: Feed) -> Feed:
    return {name: each for name, each in sample.items() if name not in (TOKENS, PROMPT, SAMPLED, STATES, LIMIT)}


class Generator:
    """As a Runner, it follows a sample's tokens, and gives the logits that predict each."""

    def __init__(self, bundle: Bundle, chain: Chain, open_part: Callable[[str], Runner]) -> None:
        facts = facts_of(bundle.parts[chain.first_step])
        config = facts.settings("config.json") or _from_genai(facts.settings("genai_config.json"))
        own = config.get("decoder") if isinstance(config.get("decoder"), dict) else config
        self.settings: dict[str, Any] = {
            key: each
            for layer in (own, config, facts.settings("generation_config.json"))
            for key, each in (layer or {}).items()
            if each is not None
        }
        self.chain = chain
        self.decoders = {name: Decoder(bundle.parts[name], own or {}) for name in (chain.first_step, chain.later_steps)}
        self._open = cache(open_part)
        self.decoder = self.decoders[chain.first_step]
        self._ends = set(np.ravel(self.settings.get("eos_token_id", [])).tolist())
        # Where the last text ended, so that its next piece need not read all the earlier ones again.
        self._ended: Context | None = None
        if chain.encoder and "decoder_start_token_id" not in self.settings:
            raise QuantkitError(
                f"{bundle.label}: its config.json lacks decoder_start_token_id. "
                f"Use the config that was exported with this model."
            )

    def begin(self, feed: Feed, batch: int = 1, states: Array | None = None) -> Context:
        """`states` are what the encoder makes of the feed, where that is known already."""
        context = Context(np.zeros((batch, 0), np.int64))
        if self.chain.encoder:
            if states is None:
                states = next(iter(self._open(self.chain.encoder).run(encoder_feed(feed)).values()))
            mask = feed.get("attention_mask", np.ones(states.shape[:2], np.int64))
            context.encoded = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        return context

    def step(self, context: Context, new: Array) -> Array:
        """The logits after each of the new tokens, as [batch, tokens, vocabulary]."""
        name = self.chain.later_steps if context.cache else self.chain.first_step
        decoder = self.decoders[name]
        if decoder.takes_one_token and new.shape[1] > 1:
            return np.concatenate([self.step(context, column[:, None]) for column in new.T], 1)
        outputs = self._open(name).run(decoder.feed(context, new))
        decoder.advance(context, new, outputs, self.decoders[self.chain.later_steps])
        logits: Array = outputs["logits"][:, -new.shape[1] :]
        return logits

    def run(self, feed: Feed) -> dict[str, Any]:
        return self._answered(feed) if self.chain.encoder else {"logits": self._read(feed)}

    def _read(self, feed: Feed) -> Array:
        """Return a decoder's logits for the tokens after the given ones."""
        tokens = feed[TOKENS]
        start = int(feed[PROMPT]) - 1
        end = tokens.shape[1] - 1
        context = self._context_after(tokens[:, :start])
        singles_from = start + 1 if STEPWISE in feed else max(end - _SINGLE_STEPS, start + 1)
        logits = self._followed(context, tokens[:, start:end], singles_from - start)
        self._ended = context
        return logits

    def _context_after(self, tokens: Array) -> Context:
        ended, self._ended = self._ended, None
        if ended and np.array_equal(ended.tokens, tokens):
            return ended
        context = self.begin({})
        if tokens.size:
            self.step(context, tokens)
        return context

    def _followed(self, context: Context, tokens: Array, at_once: int) -> Array:
        """Feed some of a text's tokens at once and the rest one by one, and return the logits after each."""
        pieces = [tokens[:, :at_once], *(tokens[:, index : index + 1] for index in range(at_once, tokens.shape[1]))]
        return np.concatenate([self.step(context, piece)[0] for piece in pieces])

    def _answered(self, feed: Feed) -> dict[str, Any]:
        """Return an encoder-decoder's logits along float's answer, and the answer that it gives by itself."""
        tokens = feed[TOKENS]
        prompt = int(feed[PROMPT])
        context = self.begin(feed)
        logits = self._followed(context, tokens[:, :-1], prompt)[prompt - 1 :]
        answer = tokens[0, prompt:]
        if SAMPLED not in feed and not np.array_equal(self._allowed(logits).argmax(1), answer):
            afresh = Context(tokens[:, :0], encoded=context.encoded)
            answer = self.continued(afresh, tokens[:, :prompt], int(feed[LIMIT]))[0]
        return {"logits": logits, "answer": answer}

    def takes_pieces(self, context: Context, tokens: Array) -> bool:
        """Try whether later steps compute the same for several tokens at once. Not every export masks them."""
        later = self.decoders[self.chain.later_steps]
        if later.takes_pieces is None and tokens.shape[1] > 1:
            alone = self.step(context.fork(), tokens[:, :1])
            try:
                together = self.step(context.fork(), tokens)[:, :1]
                later.takes_pieces = bool(np.square(together - alone).sum() <= _SAME_SHARE * np.square(alone).sum())
            except RunFailure:
                later.takes_pieces = False
        return bool(later.takes_pieces)

    def has_ended(self, answer: Array) -> bool:
        return answer[0, -1] in self._ends

    def timed_run(self, feed: Feed) -> TimedRun:
        """Follow the sample's tokens. Writing an answer of its own would give one model more work than the other."""
        count = feed[TOKENS].shape[1] - 1
        at_once = int(feed[PROMPT]) if self.chain.encoder else max(count - _SINGLE_STEPS, 1)
        encoder = "the encoder, " if self.chain.encoder else ""
        description = f"{encoder}a prompt of {counted(at_once, 'token')} and {count - at_once} more one at a time"
        return TimedRun(partial(self.run, feed | {SAMPLED: np.array(True)}), description)

    def prompt(self, context: Context) -> Array:
        """What an encoder-decoder starts with. It picks a token that is left open, as Whisper's language is."""
        settings, tokens = self.settings, [self.settings["decoder_start_token_id"]]
        forced = dict(settings.get("forced_decoder_ids") or ()) or (
            {1: settings["forced_bos_token_id"]} if "forced_bos_token_id" in settings else {}
        )
        if settings.get("lang_to_id") and not forced:
            forced = {1: None, 2: settings["task_to_id"]["transcribe"]}
        for _, token in sorted(forced.items()):
            if token is None:
                logits = self.step(Context(context.tokens, encoded=context.encoded), np.array([tokens]))[0, -1]
                token = max(settings.get("lang_to_id", {}).values() or range(len(logits)), key=logits.__getitem__)
            tokens.append(token)
        plain = settings.get("no_timestamps_token_id")
        return np.array([tokens + [plain] * (plain is not None and plain not in tokens)])

    def continued(
        self,
        context: Context,
        prompt: Array,
        length: int,
        rng: np.random.Generator | None = None,
        label: str | None = None,
    ) -> Array:
        """The likeliest tokens up to the text's end; or with an rng, sampled ones that never end it."""
        answer = [prompt]
        steps = range(min(length, self.longest - prompt.shape[1]))
        for _ in track(steps, label, len(steps)) if label else steps:
            logits = self._allowed(self.step(context, answer[-1])[:, -1])
            answer.append((self._sampled(logits, rng) if rng else logits.argmax(1))[:, None])
            if not rng and answer[-1].item() in self._ends:
                break
        return np.hstack(answer[1:])

    def _sampled(self, logits: Array, rng: np.random.Generator) -> Array:
        logits[:, [each for each in self._ends if each < logits.shape[1]]] = -np.inf
        logits -= logits.max(1, keepdims=True)
        shares = np.cumsum(np.exp(logits, out=logits), 1, out=logits)
        chosen: Array = (shares >= rng.random((len(shares), 1), np.float32) * shares[:, -1:]).argmax(1)
        return chosen

    def _allowed(self, logits: Array) -> Array:
        allowed = logits.astype(np.float32)
        allowed[:, self.settings.get("suppress_tokens", [])] = -np.inf
        if "no_timestamps_token_id" in self.settings:
            allowed[:, self.settings["no_timestamps_token_id"] :] = -np.inf
        return allowed

    @property
    def longest(self) -> int:
        return int(next((self.settings[key] for key in _LENGTH_KEYS if key in self.settings), 1 << 30))

    @property
    def has_known_length(self) -> bool:
        return any(key in self.settings for key in _LENGTH_KEYS)


def _from_genai(config: dict[str, Any]) -> dict[str, Any]:
    """GenAI's builder writes its own config in place of config.json."""
    model = config.get("model", {})
    return {
        "head_dim": model.get("decoder", {}).get("head_size"),
        "max_position_embeddings": model.get("context_length"),
        **{key: model.get(key) for key in ("bos_token_id", "eos_token_id", "vocab_size")},
    }
