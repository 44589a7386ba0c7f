"""A Hugging Face tokenizer, with the limits that the tokenizer_config.json beside it sets."""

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
# The largest limit that every release of the library takes.
_MOST_TOKENS = (1 << 31) - 1


class Tokenizer:
    def __init__(self, path: Path, longest: int | None = None) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise QuantkitError("Texts need the `text` extra. Run `pip install tokenizers`.") from error
        self._path = path
        settings, beside = read_json(path), path.with_name("tokenizer_config.json")
        config = read_json(beside) if beside.is_file() else {}
        try:
            declared = config.get("model_max_length") or _NO_LIMIT
            own = (settings.get("truncation") or {}).get("max_length")
            self.longest = int(longest or (declared if declared < _NO_LIMIT else own or _LONGEST))
            self.pads_left = config.get("padding_side") == "left"
            self._pad_id = (settings.get("padding") or {}).get("pad_id", 0)
            pad = config.get("pad_token") or config.get("eos_token")
            if (found := _token_id(settings, pad["content"] if isinstance(pad, dict) else pad)) is not None:
                self._pad_id = found
            side = "Left" if config.get("truncation_side") == "left" else "Right"
            cut = {"max_length": self.longest, "strategy": "LongestFirst", "stride": 0, "direction": side}
            inner = tokenizers.Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": cut}))
            self._is_compiled = hasattr(inner, "compile")  # from 1.0 on
            self._inner = inner.compile() if self._is_compiled else inner
        except Exception as error:  # the library raises plain Exception
            raise QuantkitError(
                f"{path}: is not a tokenizer.json ({one_line(error, 100)}). Pass the model's own."
            ) from error

    @cached_property
    def unlimited(self) -> "Tokenizer":
        """The same tokenizer, but one that cuts no text."""
        return Tokenizer(self._path, _MOST_TOKENS)

    def encode(self, texts: Sequence[str], length: int | None = None) -> dict[str, Array]:
        """One text or a pair, as ids, mask, token types and positions."""
        encoding = self._inner.encode(texts) if self._is_compiled and len(texts) > 1 else self._inner.encode(*texts)
        count = len(encoding.ids)
        parts = {
            "ids": encoding.ids,
            "mask": encoding.attention_mask,
            "types": encoding.type_ids,
            "positions": range(count),
        }
        padding = (0, (length or count) - count)[:: -1 if self.pads_left else 1]
        return {
            name: np.pad(np.array(part, np.int64), padding, constant_values=self._pad_id if name == "ids" else 0)
            for name, part in parts.items()
        }

    def count(self, *texts: str) -> int:
        """How many tokens a text or a pair takes, up to the marks that close it."""
        return len(self.encode(texts)["ids"]) - self._closing_marks

    @cached_property
    def _closing_marks(self) -> int:
        marks, ids = (self.encode([text])["ids"].tolist() for text in ("", "a"))
        return len(marks) - next((place for place, mark in enumerate(marks) if mark != ids[place]), len(marks))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids)))


def _token_id(settings: Mapping[str, Any], token: str | None) -> int | None:
    vocabulary = settings["model"].get("vocab", {})
    if isinstance(vocabulary, list):  # a Unigram model lists pieces and their scores
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    added = {each["content"]: each["id"] for each in settings.get("added_tokens", ())}
    found: int | None = added.get(token, vocabulary.get(token))
    return found


def leading_marks(path: Path) -> list[int]:
    """The tokens that a tokenizer puts before every text, read without the library."""
    found = read_json(path).get("post_processor") or {}
    for step in found.get("processors", [found]):
        if step.get("single") and (mark := step["single"][0].get("SpecialToken")):
            return list(step["special_tokens"][mark["id"]]["ids"])
    return []
