"""This module holds what the readers of data need to know about a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError
from quantkit.core.types import InputSpec
from quantkit.files.text import read_json


@dataclass(frozen=True)
class ModelFacts:
    """The facts are a model's inputs, outputs and metadata, and the config files that came with it."""

    specs: Sequence[InputSpec]
    metadata: Mapping[str, str]
    folder: Path | None
    # This holds the shape of each output, as far as the model declares it.
    outputs: Mapping[str, tuple[int | None, ...] | None] = field(default_factory=dict)
    file_name: str = ""

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        """Return the first output's shape, which is empty if it is unknown."""
        return next(iter(self.outputs.values()), None) or ()

    @property
    def scores_pairs(self) -> bool:
        """Return whether the model is a cross-encoder, which reads a query and a passage as one text and scores it."""
        first_output = next(iter(self.outputs), "")
        return first_output == "logits" or self.output_shape[1:] in ((1,), (2,))

    @property
    def lists_boxes(self) -> bool:
        """Return whether the model puts out finished detections, as RT-DETR's and D-FINE's own exports do.

        Those scale their boxes by an input that holds a width and a height.
        """
        return self.outputs.keys() >= {"labels", "boxes", "scores"}

    @property
    def predicts_tokens(self) -> bool:
        """Return whether the model puts out logits for each token, as a decoder does."""
        return len(self.outputs.get("logits") or ()) == 3

    def longest_text(self) -> int | None:
        """Return the number of tokens to which sentence-transformers cuts a text, if the model came with one."""
        limit = self.settings("sentence_bert_config.json").get("max_seq_length")
        return limit if isinstance(limit, int) and limit > 0 else None

    def prompts(self) -> tuple[str, str]:
        """Return the prefixes that sentence-transformers puts before a query and before a passage."""
        given = self.settings("config_sentence_transformers.json").get("prompts") or {}
        query_prompt = given.get("query") or ""
        passage_prompt = given.get("document") or given.get("passage") or given.get("corpus") or ""
        return query_prompt, passage_prompt

    def beside(self, name: str) -> Path | None:
        """Return the path of a file that came with the model, or None if there is no such file."""
        if self.folder is None:
            return None
        folders = [self.folder]
        if self.folder.name == "onnx":
            # Hub repositories keep their exports in onnx/, one level below their config files.
            folders.append(self.folder.parent)
        for folder in folders:
            if (folder / name).is_file():
                return folder / name
        return None

    def sample_rate(self) -> int | None:
        """Return the sample rate of the sound that the model puts out, or None if nothing states it."""
        # Piper keeps the rate in a file that is named after the voice.
        voice = self.settings(f"{self.file_name}.json").get("audio") if self.file_name else None
        for config in (voice if isinstance(voice, dict) else {}, self.metadata, self.settings("config.json")):
            rate = str(config.get("sample_rate") or config.get("sampling_rate"))
            if rate.isdecimal() and int(rate):
                return int(rate)
        return None

    def pooling(self) -> str:
        """Return how sentence-transformers pools a text's tokens, such as "mean", "cls" or "mean+max"."""
        config = self.settings("1_Pooling/config.json")
        # A config has either a flag for each mode, or one key that names the modes.
        modes = []
        for key, value in config.items():
            if key.startswith("pooling_mode_") and value is True:
                modes.append(key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token"))
        named = config.get("pooling_mode")
        named_modes = [named] if isinstance(named, str) else named
        return "+".join(modes or named_modes or ["mean"])

    def processor(self) -> tuple[Path | None, dict[str, Any]]:
        """Return the file that says how the model's images or sounds are prepared, and the settings in it."""
        path = self.beside("preprocessor_config.json")
        if path:
            return path, self.settings(path.name)
        # transformers 5 nests these settings in a file of another name.
        combined = self.settings("processor_config.json")
        nested = combined.get("image_processor") or combined.get("feature_extractor")
        if isinstance(nested, dict):
            return self.beside("processor_config.json"), nested
        return None, {}

    def settings(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file that came with the model, or an empty dict if there is none."""
        path = self.beside(name)
        found = read_json(path) if path else {}
        if not isinstance(found, dict):
            raise QuantkitError(f"{path}: must hold a JSON object. Export the model again.")
        return found
