"""These types say how a quantized model compares with its float original, and whether that is good enough."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, Literal, TypeVar

from quantkit.report.serialise import INLINE, UNLISTED

T = TypeVar("T")
# A figure that is exactly at its limit must not fail by float arithmetic.
ROUNDING = 1e-9


@dataclass(frozen=True)
class Sides(Generic[T]):
    """This pairs the float model's value with the quantized model's."""

    float: T
    quantized: T


@dataclass(frozen=True)
class WorstSlice:
    """This is the index along one axis at which an output has its lowest SQNR."""

    axis: int
    index: int
    sqnr_db: float
    # Whether it is lost in most samples, and not only by chance in a few.
    collapsed: bool
    # Whether what is lost is a quantity of its own, or most of its axis, and not one feature among many.
    is_essential: bool = field(default=False, metadata=UNLISTED)


@dataclass(frozen=True)
class Answers:
    """This counts an output's values that are right or wrong, such as labels, or the rows that it ranks."""

    count: int
    same: int

    @property
    def percent(self) -> float:
        return 100 * self.same / self.count


@dataclass(frozen=True)
class OutputFigures:
    """An output has an SQNR, or a share that matches, or no figure where it gave no evidence."""

    name: str
    sqnr_db: float | None = None
    cosine: float | None = None
    worst_slice: WorstSlice | None = None
    match_percent: float | None = None
    new_non_finite: int = 0
    float_non_finite: int = 0
    # The samples on which the two models put out other shapes, and so could not be compared.
    length_changes: int = 0
    # This is the share of float's ranked rows that the quantized model ranks too. The other figures are of those.
    kept_rows_percent: float | None = None
    answers: Answers | None = field(default=None, metadata=UNLISTED)


class Measure(StrEnum):
    """A measure is the way in which a task's answers are compared with float's."""

    TOP_1 = "top-1"
    TOKENS = "tokens"
    DETECTION = "detection"
    MASKS = "masks"
    COSINE = "cosine"
    CHARACTERS = "characters"
    AUDIO = "audio"
    SPANS = "spans"
    RANKINGS = "rankings"


@dataclass(frozen=True)
class Agreement:
    """An agreement says how often the quantized model answers as float does. Its kind decides which fields are set."""

    kind: Measure
    # This is None where float found nothing to agree on.
    percent: float | None
    kl: float | None = None
    # How many tokens or characters the figure rests on.
    count: int | None = None
    layout: str | None = None
    float_detections: int | None = None
    quantized_detections: int | None = None
    neighbours_percent: float | None = None
    perplexity: Sides[float] | None = None
    word_error_percent: float | None = None
    mel_distance_db: float | None = None
    length_change_percent: float | None = None
    # This names the output that was compared, where the model has several heads.
    output: str | None = None
    # Whether float gave every sample the same class.
    is_constant: bool = field(default=False, metadata=UNLISTED)


class Basis(StrEnum):
    """The basis says what a check ran on."""

    REAL = "real"
    RANDOM = "random"
    SMOKE = "smoke"
    LOAD = "load"
    # The check ran on text that the float model wrote itself.
    SAMPLED = "sampled"


@dataclass(frozen=True)
class Coverage:
    """The coverage says how much of the data a check read, where that is not all of it."""

    read: int
    given: int
    # Those two count in this unit: "sample", or for a recording "call" or "call sequence".
    unit: str
    # The texts that were read only as far as `longest_text` tokens.
    cut_texts: int = 0
    longest_text: int | None = None


@dataclass(frozen=True)
class Check:
    """A check holds what was measured by running both models on the same samples."""

    kind: Basis
    simulated: bool = False
    samples: int = 0
    fitted_on: bool = False
    task: str = "none"
    task_evidence: str | None = None
    sqnr_db: float | None = None
    # Where the model has several heads, this is the worst one's.
    agreement: Agreement | None = None
    outputs: Sequence[OutputFigures] = ()
    # The agreement of each head, where there are several.
    heads: Sequence[Agreement] = ()
    # The outputs that give no answers to agree on, though others do. Only SQNR judges them.
    without_agreement: Sequence[str] = ()
    coverage: Coverage | None = None
    # Whether the CPU rounded each float16 tensor, as a GPU would.
    rounds_float16: bool = False
    # Where several recorded models give answers, each has a check of its own.
    parts: Mapping[str, "Check"] = field(default_factory=dict, metadata=UNLISTED)

    @property
    def agreements(self) -> Sequence[Agreement]:
        return self.heads or ([self.agreement] if self.agreement else [])


@dataclass(frozen=True)
class Score:
    """A score is one model's accuracy against labels, with its 95% interval."""

    percent: float
    interval: tuple[float, float]
    # A score is trivial if it cannot be missed, as top-5 cannot among five classes.
    is_trivial: bool = field(default=False, metadata=UNLISTED)


class GateName(StrEnum):
    MIN_SQNR = "min-sqnr"
    MIN_AGREEMENT = "min-agreement"
    MAX_DROP = "max-drop"
    MAX_KL = "max-kl"
    MIN_SPEEDUP = "min-speedup"
    MAX_SIZE = "max-size"


@dataclass(frozen=True)
class Gate:
    """A gate is a limit that the user set on accuracy, speed or size, with the value that was measured for it."""

    gate: GateName
    least: float | None
    most: float | None
    value: float | None
    passed: bool
    # The output or the score that set the value, where there are several.
    subject: str | None = None
    # This says why there is no value.
    cause: str | None = None
    # The standard error of the value, from how it varies between the samples.
    spread: float | None = None

    @classmethod
    def held(cls, name: GateName, limit: float, value: float | None, subject: str | None = None) -> "Gate":
        """Hold a value against a limit. A value that is missing or not finite misses the gate."""
        if value is not None and not math.isfinite(value):
            value = None
        if name in (GateName.MAX_DROP, GateName.MAX_KL, GateName.MAX_SIZE):
            passed = value is not None and value <= limit + ROUNDING
            return cls(name, least=None, most=limit, value=value, passed=passed, subject=subject)
        passed = value is not None and value >= limit - ROUNDING
        return cls(name, least=limit, most=None, value=value, passed=passed, subject=subject)

    @property
    def limit(self) -> float:
        return self.most or self.least or 0.0


class Clock(StrEnum):
    """The clock says how a time was measured."""

    # The CPU time of the thread that calls the model.
    CPU = "cpu"
    WALL = "wall"


@dataclass(frozen=True)
class Speed:
    speedup: float
    interval: tuple[float, float]
    median_ms: Sides[float]
    clock: Clock
    # This says in words what one timed call did.
    timed: str


@dataclass(frozen=True)
class PartAccuracy:
    """This says how closely one model of a folder follows its float original, or why that is not known."""

    # Only the first two have figures: of the model's answers, or of the outputs that it passes to another model.
    basis: Literal["answers", "passed on", "with the others", "not checked", "never ran", "not measured"]
    task: str | None = None
    samples: int = 0
    sqnr_db: float | None = None
    agreement: Agreement | None = None


@dataclass(frozen=True)
class PartRow:
    """This holds what was measured of one model of a folder."""

    name: str
    bytes: Sides[int]
    accuracy: PartAccuracy = field(metadata=INLINE)
    speedup: float | None = None
    # This is the time that the model takes of one timed run of the whole.
    ms: Sides[float] | None = None
    slower: bool = False


@dataclass(frozen=True)
class Verdict:
    """A verdict gathers every measurement of a model, and the reasons for which it fails, if it does."""

    check: Check
    # The scores are keyed by metric, and the first is the task's own.
    accuracy: Sides[Mapping[str, Score]] | None = None
    metrics: Sides[Mapping[str, float]] | None = None
    gates: Sequence[Gate] = ()
    ruined: Sequence[str] = ()
    # These say why the command exits with 3, and what to do about that.
    failures: Sequence[str] = ()
    remedy: str | None = None
    # The speed is measured against float, where the target can run on this machine.
    speed: Speed | None = None
    # Each model of a folder has a row here, if there are several.
    parts: Sequence[PartRow] = ()
