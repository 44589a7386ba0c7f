"""What every task provides."""

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.report.verdict import Agreement, Score, Sides

# A frame of 16 ms at 16 kHz.
_SHORTEST_WAVEFORM = 256
# Neighbouring samples of speech correlate by 0.8 and more. Neighbouring classes of ImageNet, sorted by kind, by 0.55.
_LEAST_CORRELATION = 0.7
# The share of a sound's power that may lie in its mean.
_LARGEST_OFFSET = 0.05
_NAMES_OF_SOUND = ("waveform", "audio", "wav")


def is_state(name: str) -> bool:
    """Whether an output is a cache for the next run, which is no answer."""
    return name.startswith("present")


@dataclass(frozen=True)
class Evidence:
    """What is known of a model when its task is chosen."""

    # The float model's inputs and outputs on a few samples.
    runs: Sequence[tuple[Feed, Outputs]]
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The config.json that came with it.
    config: Mapping[str, Any] = field(default_factory=dict)
    # In the order of the classes, or by their numbers.
    vocabulary: Sequence[str] | Mapping[int, str] = ()
    pooling: str = "mean"
    sample_rate: int | None = None
    # Whether each sample is a query with a passage.
    has_queries: bool = False
    read_tokens: Callable[[Sequence[int]], str] | None = None
    # The outputs that are in the order of a TopK or an NMS, so that a place in them stands for no class.
    ranked: Collection[str] = ()

    def starting_with(self, name: str) -> "Evidence":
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
        """The first sample's outputs that are tensors, without any cache."""
        return {
            name: each for name, each in self.runs[0][1].items() if isinstance(each, np.ndarray) and not is_state(name)
        }

    def first(self, *ranks: int) -> str | None:
        """The name of the first output, if it is a float tensor of one of these ranks."""
        name, output = next(iter(self.runs[0][1].items()))
        fits = isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.ndim in ranks and output.size
        return name if fits and not is_state(name) and name not in self.ranked else None

    def has_one_width(self, name: str, axis: int) -> bool:
        """A model has as many classes for one sample as for another."""
        return len({outputs[name].shape[axis] for _, outputs in self.runs}) == 1

    def is_waveform(self, name: str) -> bool:
        """Whether it is a long row or two that swing about zero, and in which neighbours are alike.

        Hiss has no such likeness, so an output's own name for itself counts too.
        """
        alike = []
        for _, outputs in self.runs:
            output = outputs[name]
            length = max(output.shape, default=0)
            if output.dtype.kind != "f" or length < _SHORTEST_WAVEFORM or output[:1].size > 2 * length:
                return False
            if name.lower() in _NAMES_OF_SOUND:
                return True
            row = np.moveaxis(output, output.shape.index(length), -1).reshape(-1, length)[0].astype(np.float64)
            if power := row @ row:
                is_centred = row.sum() ** 2 / length < _LARGEST_OFFSET * power
                alike.append(is_centred and row[1:] @ row[:-1] > _LEAST_CORRELATION * power)
        return bool(alike) and 2 * sum(alike) >= len(alike)

    def rows(self, name: str, axis: int = -1) -> Array:
        """An output of all the runs, as rows along an axis."""
        parts = [np.moveaxis(outputs[name], axis, -1) for _, outputs in self.runs]
        width = parts[0].shape[-1]
        return np.concatenate([part.reshape(-1, width) for part in parts if part.shape[-1] == width], dtype=np.float32)

    def head(self, *endings: str) -> str | None:
        """The evidence, if the config names an architecture with one of these endings."""
        names = (name for name in map(str, self.config.get("architectures") or ()) if name.endswith(endings))
        return next((f"config.json names {name}" for name in names), None)

    @property
    def class_names(self) -> list[str]:
        """From Ultralytics metadata or the config, where there are any."""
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
    """Sums over the samples, in a few numbers each."""

    def add(self, expected: Any, actual: Any, label: Any | None) -> float:
        """Count one sample's answers, and say how far they differ. Zero is not at all."""

    def agreement(self) -> Agreement: ...

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        """None if there were no labels."""


# From a batch's outputs and inputs to an answer for each of its rows.
Decoder = Callable[[Outputs, Feed], list[Any]]


@dataclass(frozen=True)
class Task:
    """A kind of task, fitted to one model."""

    name: str
    evidence: str
    decode: Decoder
    tally: Callable[[], Tally]
    label_kind: LabelKind | None = None
    # An answer in words, where it is not a picture.
    describe: Callable[[Any], str] | None = None
    # Puts the rows of outputs that a top-k or NMS has sorted into the same order.
    align: Callable[[Outputs, Outputs, Feed], tuple[Outputs, Outputs]] | None = None
    has_distributions: bool = False
    # Whether samples are judged against each other, so that a share of them has no figure of its own.
    ranks_samples: bool = False
    # Where SQNR says nothing of the job: the error in two runs' outputs, as a share of the signal's power.
    error: Callable[[Outputs, Outputs], float] | None = None
    # The outputs that it reads. It is empty where the task stands for the whole model.
    outputs: tuple[str, ...] = ()
    # A task for each other output that gives answers. Labels belong to the first head alone.
    other_heads: tuple["Task", ...] = ()


class TaskKind(Protocol):
    """A module of this package."""

    def recognise(self, evidence: Evidence, asked: bool) -> Task | None:
        """When the task is asked for, outputs of the right shape are evidence enough."""

    def from_standard_form(self, evidence: Evidence, results: Decoder) -> Task:
        """The task, for a decoder that gives what --postprocess returned."""


ASKED = "it was asked for"
POSTPROCESSED = "--postprocess decodes it"
