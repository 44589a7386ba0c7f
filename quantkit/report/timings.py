"""These types hold what `bench` found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from quantkit.report.models import IntegerShare
from quantkit.report.serialise import INLINE
from quantkit.report.verdict import Clock, Gate


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    # This is None where the system does not list the CPU's features.
    int8_features: Sequence[str] | None
    onnxruntime: str


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p90_ms: float
    p99_ms: float
    samples_per_second: float
    speedup: float
    speedup_interval: tuple[float, float]


@dataclass(frozen=True)
class Footprint:
    """A footprint holds all that is measured of a model at one setting, apart from its latency."""

    model: str
    threads: int | None
    batch_size: int
    bytes: int
    load_ms: float
    peak_memory_bytes: int | None
    integer_kernels: IntegerShare | None
    fallback_nodes: int | None
    profile_ms: Mapping[str, float] | None
    # For a model that generates text, this is "prompt" or "decoding". Its samples are then tokens.
    phase: str | None = None


@dataclass(frozen=True)
class PartTiming:
    """This holds one model's share of a folder's timed run. A model that did not run in it has no figures."""

    name: str
    bytes: int
    median_ms: float | None = None
    speedup: float | None = None
    slower: bool = False


@dataclass(frozen=True)
class Timed:
    footprint: Footprint = field(metadata=INLINE)
    timing: Timing = field(metadata=INLINE)
    parts: Sequence[PartTiming] = ()


@dataclass(frozen=True)
class Benchmarked:
    provider: str
    machine: Machine
    inputs: Literal["real", "generated"]
    runs: int
    warmup: int
    results: Sequence[Timed]
    gates: Sequence[Gate]
    failures: Sequence[str]
    clock: Clock
