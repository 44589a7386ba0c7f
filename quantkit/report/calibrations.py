"""These types hold what the commands on calibration files and tables found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from quantkit.report.serialise import INLINE

EntropyVariant = Literal["nvidia", "quantkit"]


@dataclass(frozen=True)
class CalibrationFacts:
    format_version: int
    fingerprint: str
    method: str
    percentile: float
    samples: int
    real_data: bool
    shard: tuple[int, int]
    preprocessing: Mapping[str, Any] | None
    tensors: int
    non_finite_tensors: Sequence[str]


@dataclass(frozen=True)
class Calibrated:
    model: str
    output: str | None
    bytes: int
    facts: CalibrationFacts = field(metadata=INLINE)
    skipped_images: int


@dataclass(frozen=True)
class InspectedCalibration:
    facts: CalibrationFacts = field(metadata=INLINE)
    extremes: Mapping[str, tuple[float, float]]
    kind: str = "calibration"


@dataclass(frozen=True)
class ExportedTable:
    output: str | None
    format: str
    method: str | None
    tensors: int
    bytes: int
    # This says whose entropy method chose the ranges, if this run chose them so.
    entropy_variant: EntropyVariant | None = None
