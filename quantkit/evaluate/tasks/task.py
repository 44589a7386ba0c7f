"""What every task provides."""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.report.verdict import Agreement, Score, Sides


@dataclass(frozen=True)
class Evidence:
    """What is known of a model when its task is chosen."""

    # The float model's inputs and outputs on a few samples.
    runs: Sequence[tuple[Feed, Outputs]]
    metadata: Mapping[str, str] = field(default_factory=dict)
    # The config.json that came with it.
    config: Mapping[str, Any] = field(default_factory=dict)
    vocabulary: Sequence[str] = ()

    @property
    def feed(self) -> Feed:
        return self.runs[0][0]

    @property
    def arrays(self) -> dict[str, Array]:
        """The first sample's outputs that are tensors."""
        return {name: each for name, each in self.runs[0][1].items() if isinstance(each, np.ndarray)}

    def first(self, *ranks: int) -> str | None:
        """The name of the first output, if it is a float tensor of one of these ranks."""
        name, output = next(iter(self.runs[0][1].items()))
        fits = isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.ndim in ranks and output.size
        return name if fits else None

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
            return [
                str(name)
                for name in ([names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names)
            ]
        except (ValueError, SyntaxError, TypeError):
            return []


class LabelKind(Enum):
    CLASS = auto()
    BOXES = auto()
    POSES = auto()
    ORIENTED_BOXES = auto()
    MASK = auto()
    TEXT = auto()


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


class TaskKind(Protocol):
    """A module of this package."""

    def recognise(self, evidence: Evidence, asked: bool) -> Task | None:
        """When the task is asked for, outputs of the right shape are evidence enough."""

    def from_standard_form(self, evidence: Evidence, results: Decoder) -> Task:
        """The task, for a decoder that gives what --postprocess returned."""


ASKED, POSTPROCESSED = "it was asked for", "--postprocess decodes it"
