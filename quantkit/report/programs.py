"""These types hold what `compare` found by running a program."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.report.verdict import Gate, Sides


@dataclass(frozen=True)
class ChangedLine:
    """This pairs the two forms of a line, each cut to the part around their first difference."""

    # The line's number in the float run's output, from 1.
    line: int
    # A side is None if its run has no such line.
    float: str | None
    other: str | None


@dataclass(frozen=True)
class Cosines:
    """These compare the vectors, such as embeddings, that two runs printed."""

    vectors: int
    mean: float
    least: float


@dataclass(frozen=True)
class Likeness:
    """A likeness says how another run's standard output differs from a float run's."""

    identical: bool
    # This counts the words of the longer output.
    words: int
    # This is None if there are no words to compare.
    agreement_percent: float | None
    changed_lines: int
    # These are the first few of the changed lines. Those whose words all agree come last.
    diff: Sequence[ChangedLine]
    cosines: Cosines | None = None


@dataclass(frozen=True)
class ModelTime:
    name: str
    # A model that is not swapped stays in float in every run.
    swapped: bool
    calls: Sides[int]
    # These are summed over the calls, and over the sessions that were opened.
    seconds: Sides[float]
    load_seconds: Sides[float]
    # This compares the time of one call, since the number of calls may differ.
    speedup: float | None


@dataclass(frozen=True)
class ComparedProgram:
    model: str
    quantized_model: str
    program: Sequence[str]
    # The first of these is the quantized run's output against float, and the second another float run's.
    output: Likeness
    float_output: Likeness
    # If the float runs disagree, no difference can be put down to a model.
    repeatable: bool
    # These are wall times. `seconds` holds the fastest of each side's runs.
    run_seconds: Sides[Sequence[float]]
    seconds: Sides[float]
    speedup: float
    models: Sequence[ModelTime]
    gates: Sequence[Gate]
    failures: Sequence[str]
    kind: str = "program"
