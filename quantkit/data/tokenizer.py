"""This module wraps a Hugging Face tokenizer, with the limits that the tokenizer_config.json beside it sets."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.types import Array
from quantkit.files.text import read_json

# Most encoders have this many positions.
_LONGEST = 512
# transformers writes 1e30 for "no limit".
_NO_LIMIT = 1 << 24
# This is the largest limit that every release of the library takes.
_MOST_TOKENS = (1 << 31) - 1


class Tokenizer:
    """A tokenizer truncates each text to `longest` tokens, and pads it on the side that the model expects."""

    def __init__(self, path: Path, longest: int | None = None) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise QuantkitError("Texts need the `text` extra. Run `pip install tokenizers jinja2`.") from error
        self._path = path
        self._adds_special_tokens = True
        settings = read_json(path)
        config_path = path.with_name("tokenizer_config.json")
        config = read_json(config_path) if config_path.is_file() else {}
        try:
            self.longest = _token_limit(settings, config, longest)
            self.pads_left = config.get("padding_side") == "left"
            self._pad_id = _padding_id(settings, config)
            side = "Left" if config.get("truncation_side") == "left" else "Right"
            truncation = {"max_length": self.longest, "strategy": "LongestFirst", "stride": 0, "direction": side}
            inner = tokenizers.Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": truncation}))
            # From version 1.0 of the library on, a tokenizer is compiled before use.
            self._is_compiled = hasattr(inner, "compile")
            self._inner = inner.compile() if self._is_compiled else inner
        except Exception as error:  # The library raises plain Exception.
            raise QuantkitError(
                f"{path}: is not a tokenizer.json ({one_line(error, 100)}). Pass the model's own."
            ) from error

    @cached_property
    def unlimited(self) -> "Tokenizer":
        """Return a copy of this tokenizer that truncates no text."""
        unlimited = Tokenizer(self._path, _MOST_TOKENS)
        return unlimited if self._adds_special_tokens else unlimited.unmarked

    @property
    def unmarked(self) -> "Tokenizer":
        """Return a copy that adds no special token, for texts in which a chat template has written them all."""
        unmarked = copy.copy(self)
        unmarked._adds_special_tokens = False
        # What the original has cached holds only with its special tokens.
        for name in ("unlimited", "_closing_token_count"):
            vars(unmarked).pop(name, None)
        return unmarked

    def encode(self, texts: Sequence[str], length: int | None = None) -> dict[str, Array]:
        """Encode one text or a pair as "ids", "mask", "types" and "positions", padded to `length` if that is given."""
        # A compiled tokenizer takes a pair as one argument.
        arguments = [texts] if self._is_compiled and len(texts) > 1 else texts
        encoding = self._inner.encode(*arguments, add_special_tokens=self._adds_special_tokens)
        count = len(encoding.ids)
        fields = {
            "ids": encoding.ids,
            "mask": encoding.attention_mask,
            "types": encoding.type_ids,
            "positions": range(count),
        }
        missing = (length or count) - count
        padding = (missing, 0) if self.pads_left else (0, missing)
        arrays = {}
        for name, values in fields.items():
            fill = self._pad_id if name == "ids" else 0
            arrays[name] = np.pad(np.array(values, np.int64), padding, constant_values=fill)
        return arrays

    def count(self, *texts: str) -> int:
        """Return how many tokens a text or a pair takes, without the special tokens that close it."""
        return len(self.encode(texts)["ids"]) - self._closing_token_count

    @cached_property
    def _closing_token_count(self) -> int:
        """Return how many special tokens, such as [SEP], follow every text."""
        # An empty text has only special tokens. The closing ones start where it first differs from another text.
        special_ids = self.encode([""])["ids"].tolist()
        text_ids = self.encode(["a"])["ids"].tolist()
        for index, special_id in enumerate(special_ids):
            if special_id != text_ids[index]:
                return len(special_ids) - index
        return 0

    def can_spell(self, text: str) -> bool:
        """Return whether a text comes back from its tokens, but for its spacing and its letter case."""
        try:
            spelled = self.decode(self.encode([text])["ids"].tolist())
        except Exception:  # The library raises plain Exception for a word that it has no token for.
            return False
        return "".join(spelled.casefold().split()) == "".join(text.casefold().split())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids)))


def _token_limit(settings: Mapping[str, Any], config: Mapping[str, Any], given: int | None) -> int:
    """Return the limit that is given, or else that of tokenizer_config.json, or else that of tokenizer.json."""
    config_limit = config.get("model_max_length") or _NO_LIMIT
    own_limit = (settings.get("truncation") or {}).get("max_length")
    if given:
        return int(given)
    if config_limit < _NO_LIMIT:
        return int(config_limit)
    return int(own_limit or _LONGEST)


def _padding_id(settings: Mapping[str, Any], config: Mapping[str, Any]) -> int:
    """Return the id to pad with. Decoders often have no padding token, and use their end token."""
    default: int = (settings.get("padding") or {}).get("pad_id", 0)
    token = config.get("pad_token") or config.get("eos_token")
    if isinstance(token, dict):
        token = token["content"]
    token_id = _token_id(settings, token)
    return default if token_id is None else token_id


def _token_id(settings: Mapping[str, Any], token: str | None) -> int | None:
    """Look a token up among the added tokens and then in the vocabulary of a tokenizer.json."""
    vocabulary = settings["model"].get("vocab", {})
    if isinstance(vocabulary, list):
        # A Unigram model lists pieces and their scores.
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added = {entry["content"]: entry["id"] for entry in settings.get("added_tokens", ())}
    found: int | None = added.get(token, vocabulary.get(token))
    return found


def leading_marks(path: Path) -> list[int]:
    """Return the ids of the special tokens that a tokenizer puts before every text, read without the library."""
    post_processor = read_json(path).get("post_processor") or {}
    for step in post_processor.get("processors", [post_processor]):
        template = step.get("single")
        special_token = template[0].get("SpecialToken") if template else None
        if special_token:
            return list(step["special_tokens"][special_token["id"]]["ids"])
    return []
