"""This module defines what every task provides, and the evidence from which one is recognised."""

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.report.verdict import Agreement, Score, Sides

# This is a frame of 16 ms at 16 kHz, the least that a streaming model puts out.
_SHORTEST_WAVEFORM = 256
# Neighbouring samples of speech correlate by 0.8 and more. Neighbouring classes of ImageNet, sorted by kind, by 0.55.
_LEAST_CORRELATION = 0.7
# Sound swings about zero, so at most this share of its power lies in its mean.
_LARGEST_OFFSET = 0.05
_NAMES_OF_SOUND = ("waveform", "audio", "wav")


def is_state(name: str) -> bool:
    """Return whether an output is a cache for the next run, which is no answer."""
    return name.startswith("present")


@dataclass(frozen=True)
class Evidence:
    """The evidence is what is known of a model when its task is chosen."""

    # These are the float model's inputs and outputs on a few samples.
    runs: Sequence[tuple[Feed, Outputs]]
    metadata: Mapping[str, str] = field(default_factory=dict)
    # This is the config.json that came with the model.
    config: Mapping[str, Any] = field(default_factory=dict)
    # The symbols are in the order of the classes, or keyed by their numbers.
    vocabulary: Sequence[str] | Mapping[int, str] = ()
    pooling: str = "mean"
    sample_rate: int | None = None
    # This is set if each sample is a query with a passage.
    has_queries: bool = False
    read_tokens: Callable[[Sequence[int]], str] | None = None
    # These outputs are in the order of a TopK or an NMS, so a place in them stands for no class.
    ranked: Collection[str] = ()

    def starting_with(self, name: str) -> "Evidence":
        """Return the same evidence with one output moved to the front, where the tasks look."""
        runs = [(feed, {name: outputs[name], **outputs}) for feed, outputs in self.runs if name in outputs]
        return replace(self, runs=runs)

    def narrowed_to(self, name: str) -> "Evidence":
        """Return the evidence of one output alone. What came with the model describes only its first head."""
        runs = [(feed, {name: outputs[name]}) for feed, outputs in self.runs if name in outputs]
        return replace(self, runs=runs, metadata={}, config={}, vocabulary=())

    @property
    def feed(self) -> Feed:
        return self.runs[0][0]

    @property
    def arrays(self) -> dict[str, Array]:
        """Return the first sample's outputs that are tensors, without any cache."""
        _, outputs = self.runs[0]
        return {
            name: output for name, output in outputs.items() if isinstance(output, np.ndarray) and not is_state(name)
        }

    def first(self, *ranks: int) -> str | None:
        """Return the first output's name, if it is a float tensor of one of these ranks that could hold scores."""
        _, outputs = self.runs[0]
        name, output = next(iter(outputs.items()))
        if not isinstance(output, np.ndarray) or is_state(name) or name in self.ranked:
            return None
        return name if output.dtype.kind == "f" and output.ndim in ranks and output.size else None

    def has_one_width(self, name: str, axis: int) -> bool:
        """Return whether an output's axis has the same length in every run, as an axis of classes must."""
        return len({outputs[name].shape[axis] for _, outputs in self.runs}) == 1

    def is_waveform(self, name: str) -> bool:
        """Return whether an output is one or two long rows that swing about zero, with neighbouring values alike.

        Hiss has no such likeness, so an output that is named as audio counts too.
        """
        looks_like_audio = []
        for _, outputs in self.runs:
            output = outputs[name]
            length = max(output.shape, default=0)
            if output.dtype.kind != "f" or length < _SHORTEST_WAVEFORM or output[:1].size > 2 * length:
                return False
            if name.lower() in _NAMES_OF_SOUND:
                return True
            time_axis = output.shape.index(length)
            row = np.moveaxis(output, time_axis, -1).reshape(-1, length)[0].astype(np.float64)
            power = row @ row
            if power:
                is_centred = row.sum() ** 2 / length < _LARGEST_OFFSET * power
                is_correlated = row[1:] @ row[:-1] > _LEAST_CORRELATION * power
                looks_like_audio.append(is_centred and is_correlated)
        # Half of the runs that are not silent are enough.
        return bool(looks_like_audio) and 2 * sum(looks_like_audio) >= len(looks_like_audio)

    def rows(self, name: str, axis: int = -1) -> Array:
        """Return an output of all the runs as one matrix, whose rows run along `axis`."""
        parts = [np.moveaxis(outputs[name], axis, -1) for _, outputs in self.runs]
        width = parts[0].shape[-1]
        return np.concatenate([part.reshape(-1, width) for part in parts if part.shape[-1] == width], dtype=np.float32)

    def head(self, *endings: str) -> str | None:
        """Return a sentence of evidence if config.json names an architecture with one of these endings."""
        names = (name for name in map(str, self.config.get("architectures") or ()) if name.endswith(endings))
        return next((f"config.json names {name}" for name in names), None)

    @property
    def class_names(self) -> list[str]:
        """Return the names of the classes from Ultralytics' metadata or config.json, where there are any."""
        try:
            names = ast.literal_eval(self.metadata.get("names", "[]")) or self.config.get("id2label") or []
            if isinstance(names, dict):
                by_number = {int(key): name for key, name in names.items()}
                names = [by_number.get(number, "") for number in range(max(by_number) + 1)]
            return list(map(str, names))
        except (ValueError, SyntaxError, TypeError):
            return []


class LabelKind(Enum):
    CLASS = auto()
    BOXES = auto()
    POSES = auto()
    ORIENTED_BOXES = auto()
    MASK = auto()
    TEXT = auto()
    TAGS = auto()
    ANSWERS = auto()
    RELEVANCE = auto()


class Tally(Protocol):
    """A tally sums up two models' answers over the samples, keeping only a few numbers of each."""

    def add(self, expected: Any, actual: Any, label: Any | None) -> float:
        """Count one sample's answers, and say how far they differ. Zero is not at all."""

    def agreement(self) -> Agreement: ...

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        """Return both models' scores on the labels, or None if there were no labels."""


# A decoder turns a batch's outputs and inputs into an answer for each of its rows.
Decoder = Callable[[Outputs, Feed], list[Any]]


@dataclass(frozen=True)
class Task:
    """A task says how one model's outputs are decoded into answers, and how those are scored."""

    name: str
    evidence: str
    decode: Decoder
    tally: Callable[[], Tally]
    label_kind: LabelKind | None = None
    # This puts an answer into words, unless the page has a form of its own for it, such as a picture.
    describe: Callable[[Any], str] | None = None
    # This puts the rows of outputs that a top-k or NMS has sorted into the same order.
    align: Callable[[Outputs, Outputs, Feed], tuple[Outputs, Outputs]] | None = None
    has_distributions: bool = False
    # If samples are judged against each other, a share of them has no figure of its own.
    ranks_samples: bool = False
    # Where SQNR says nothing of the job, this gives the error between two runs as a share of the signal's power.
    error: Callable[[Outputs, Outputs], float] | None = None
    # The task reads these outputs. There are none where the task stands for the whole model.
    outputs: tuple[str, ...] = ()
    # Each other output that gives answers has a task here. Labels belong to the first head alone.
    other_heads: tuple["Task", ...] = ()


class TaskKind(Protocol):
    """A kind of task is a module of this package with these two functions."""

    def recognise(self, evidence: Evidence, asked: bool) -> Task | None:
        """Return the task if the evidence shows it. If it is `asked` for, outputs of the right shape are enough."""

    def from_standard_form(self, evidence: Evidence, results: Decoder) -> Task:
        """Return the task for a decoder that gives what --postprocess returned."""


ASKED = "it was asked for"
POSTPROCESSED = "--postprocess decodes it"
