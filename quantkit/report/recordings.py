"""These types describe what a recording holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantkit.report.models import Port


@dataclass(frozen=True)
class RecordedModel:
    name: str
    digest: str
    calls: int
    # This counts the call sequences that hold those calls.
    samples: int
    # A size that varied between the calls is None.
    inputs: Sequence[Port]
    # These map an input to the earlier output that fed it: the model's own in `state`, another's in `fed_by`.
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
