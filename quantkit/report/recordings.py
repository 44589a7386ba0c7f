"""What a recording holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantkit.report.models import Port


@dataclass(frozen=True)
class RecordedModel:
    name: str
    digest: str
    calls: int
    # The stretches that hold those calls.
    samples: int
    # Each input's type and shape. A size that varied is None.
    inputs: Sequence[Port]
    # The inputs that were an earlier output of its own, and of another model, each with that output.
    state: Mapping[str, str]
    fed_by: Mapping[str, str]


@dataclass(frozen=True)
class InspectedRecording:
    recording: str
    format_version: int
    complete: bool
    limit: int
    bytes: int
    most_bytes_a_model: int
    models: Sequence[RecordedModel]
    faults: Sequence[str]
    kind: str = "recording"
