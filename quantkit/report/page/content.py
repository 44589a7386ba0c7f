"""What a page shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.report.models import Compared, LayerError, Quantized
from quantkit.report.timings import Machine
from quantkit.report.verdict import Sides, Speed


@dataclass(frozen=True)
class Sound:
    wav: bytes
    # A JPEG.
    spectrogram: bytes


@dataclass(frozen=True)
class SideBySide:
    """A sample, and each model's answer as words, as a JPEG or as sound."""

    name: str
    text: str
    picture: bytes | None
    answers: Sides[str | bytes | Sound]


@dataclass(frozen=True)
class Page:
    result: Quantized | Compared
    machine: Machine
    warnings: Sequence[str]
    speed: Speed | None = None
    layers: Sequence[LayerError] = ()
    changes: Sequence[SideBySide] = ()
    # Some inputs by name, and the steps that made them.
    pictures: Sequence[tuple[str, bytes]] = ()
    preprocessing: str | None = None

    @property
    def model(self) -> str:
        return self.result.model if isinstance(self.result, Compared) else self.result.plan.model
