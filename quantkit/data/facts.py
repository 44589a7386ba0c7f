"""What reading data needs to know about a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError
from quantkit.core.types import InputSpec
from quantkit.files.text import read_json


@dataclass(frozen=True)
class ModelFacts:
    specs: Sequence[InputSpec]
    metadata: Mapping[str, str]
    folder: Path | None
    # The shape of each output, as far as the model declares it.
    outputs: Mapping[str, tuple[int | None, ...] | None] = field(default_factory=dict)
    file_name: str = ""

    @property
    def output_shape(self) -> tuple[int | None, ...]:
        """Of its first output."""
        return next(iter(self.outputs.values()), None) or ()

    @property
    def scores_pairs(self) -> bool:
        """Whether it is a cross-encoder, which reads a query and a passage as one text."""
        return next(iter(self.outputs), "") == "logits" or self.output_shape[1:] in ((1,), (2,))

    @property
    def lists_boxes(self) -> bool:
        """As RT-DETR's and D-FINE's own exports do. They scale the boxes by a size input of width and height."""
        return self.outputs.keys() >= {"labels", "boxes", "scores"}

    def prompts(self) -> tuple[str, str]:
        """What sentence-transformers puts before a query, and before a passage."""
        given = self.settings("config_sentence_transformers.json").get("prompts") or {}
        return given.get("query") or "", given.get("document") or given.get("passage") or given.get("corpus") or ""

    def beside(self, name: str) -> Path | None:
        """A file that came with the model. Hub repositories keep their exports in onnx/, one level below those."""
        places = [self.folder, self.folder.parent][: 1 + (self.folder.name == "onnx")] if self.folder else []
        return next((place / name for place in places if (place / name).is_file()), None)

    def sample_rate(self) -> int | None:
        """Of the sound that it puts out. Piper keeps that in a file named after the voice."""
        voice = self.settings(f"{self.file_name}.json").get("audio") if self.file_name else None
        for config in (voice if isinstance(voice, dict) else {}, self.metadata, self.settings("config.json")):
            rate = str(config.get("sample_rate") or config.get("sampling_rate"))
            if rate.isdecimal() and int(rate):
                return int(rate)
        return None

    def pooling(self) -> str:
        """How sentence-transformers makes one vector of a text's tokens: mean, cls, lasttoken, max and so on."""
        config = self.settings("1_Pooling/config.json")
        chosen = (key for key, value in config.items() if key.startswith("pooling_mode_") and value is True)
        modes = [key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token") for key in chosen]
        named = config.get("pooling_mode")
        return "+".join(modes or ([named] if isinstance(named, str) else named) or ["mean"])

    def processor(self) -> tuple[Path | None, dict[str, Any]]:
        """How its images or sounds are prepared, and the file that says so. transformers 5 has another name for it."""
        if own := self.beside("preprocessor_config.json"):
            return own, self.settings(own.name)
        whole = self.settings("processor_config.json")
        part = whole.get("image_processor") or whole.get("feature_extractor")
        return (self.beside("processor_config.json"), part) if isinstance(part, dict) else (None, {})

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file that came with the model; empty if there is none."""
        path = self.beside(name)
        found = read_json(path) if path else {}
        if not isinstance(found, dict):
            raise QuantkitError(f"{path}: must hold a JSON object. Export the model again.")
        return found
