"""Samples from a file of lines, through a Hugging Face tokenizer."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.text import read_json, read_lines, read_text
from quantkit.core.types import Feed, InputSpec
from quantkit.data.samples import Item

# Most encoders have this many positions. The tokenizer's own truncation comes first.
_LONGEST = 512
# Exports name their inputs after the tokenizer's fields; nothing else tells them apart.
_FIELDS = (
    ("mask", "attention_mask"), ("type", "type_ids"), ("segment", "type_ids"), ("position", "positions"),
    ("ids", "ids"),
)  # fmt: skip


def text_items(path: Path, tokenizer_path: Path, specs: Sequence[InputSpec]) -> list[Item]:
    if not path.is_file():
        raise QuantkitError(f"{path}: with --tokenizer, --data must be a text file with a sample a line.")
    fields = {spec: _field(spec, len(specs)) for spec in specs}
    length = next((spec.shape[-1] for spec in specs if spec.shape and spec.shape[-1]), None)
    settings = read_json(tokenizer_path)
    tokenizer = _tokenizer(tokenizer_path, settings, length)
    pad_id = (settings.get("padding") or {}).get("pad_id", 0)
    lines = read_lines(path)
    if length is None and any(spec.batch > 1 for spec in specs):
        length = max((len(tokenizer.encode(line).ids) for _, line in lines), default=None)

    def encode(line: str) -> Feed:
        encoding = tokenizer.encode(line)
        count = len(encoding.ids)
        feed = {}
        for spec, field in fields.items():
            values = np.arange(count) if field == "positions" else np.array(getattr(encoding, field))
            padded = np.pad(values, (0, (length or count) - count), constant_values=pad_id if field == "ids" else 0)
            feed[spec.name] = padded if spec.shape and len(spec.shape) == 1 else padded[None]
        return feed

    return [Item(f"line {number}", partial(encode, line)) for number, line in lines]


def _field(spec: InputSpec, inputs: int) -> str:
    field = next((field for word, field in _FIELDS if word in spec.name.lower()), "ids" if inputs == 1 else None)
    if field is None:
        raise QuantkitError(
            f"A tokenizer gives ids, masks and token types, but not the input {spec.name!r}. Use --reader."
        )
    return field


def _tokenizer(path: Path, settings: Any, length: int | None) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise QuantkitError("--tokenizer needs the `text` extra. Run `pip install tokenizers`.") from error
    try:
        longest = length or (settings.get("truncation") or {}).get("max_length") or _LONGEST
        tokenizer = tokenizers.Tokenizer.from_str(read_text(path))
        if not hasattr(tokenizer, "compile"):  # before 1.0
            tokenizer.no_padding()
            tokenizer.enable_truncation(longest)
            return tokenizer
        tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(longest)
        return tokenizer.compile()
    except Exception as error:  # the library raises plain Exception
        raise QuantkitError(
            f"{path}: is not a tokenizer.json ({one_line(error, 100)}). Pass the model's own."
        ) from error
