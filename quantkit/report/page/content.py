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
class SideBySide:
    """This holds a sample, and each model's answer to it as words, as a JPEG or as sound."""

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
    # These are some input images with their names, and the preprocessing that made them.
    pictures: Sequence[tuple[str, bytes]] = ()
    preprocessing: str | None = None

    @property
    def model(self) -> str:
        return self.result.model if isinstance(self.result, Compared) else self.result.plan.model
