"""These types hold what the HTML page shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.report.models import Compared, LayerError, Quantized
from quantkit.report.timings import Machine
from quantkit.report.verdict import Sides, Speed


@dataclass(frozen=True)
class Sound:
    wav: bytes
    # This is a JPEG.
    spectrogram: bytes


@dataclass(frozen=True)
class Guesses:
    """These are a classifier's probabilities for a few classes, which are the same ones for both models."""

    names: Sequence[str]
    probabilities: Sequence[float]
    # This is the true class's place in those lists, if it is among them. Its name may not be unique.
    true_place: int | None = None

    @property
    def ranking(self) -> list[int]:
        """Return the places in the two lists, from the likeliest class on."""
        return sorted(range(len(self.names)), key=lambda place: -self.probabilities[place])


@dataclass(frozen=True)
class SideBySide:
    """This holds a sample, and each model's answer to it as words, as classes, as a JPEG or as sound."""

    name: str
    text: str
    picture: bytes | None
    answers: Sides[str | Guesses | bytes | Sound]
    # This names the class that the labels give the sample.
    truth: str | None = None
    # This says how to read the answers. It is the same for all the samples, so the page gives it once.
    legend: str = ""


@dataclass(frozen=True)
class Continuation:
    """This holds a prompt, and what each decoder writes after it."""

    prompt: str
    answers: Sides[str]


@dataclass(frozen=True)
class Page:
    result: Quantized | Compared
    machine: Machine
    warnings: Sequence[str]
    speed: Speed | None = None
    layers: Sequence[LayerError] = ()
    changes: Sequence[SideBySide] = ()
    # These are some input images with their names, and the preprocessing that made them.
    pictures: Sequence[tuple[str, bytes]] = ()
    preprocessing: str | None = None
    continuations: Sequence[Continuation] = ()

    @property
    def model(self) -> str:
        return self.result.model if isinstance(self.result, Compared) else self.result.plan.model
