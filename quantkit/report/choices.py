"""These types hold the models that a search tried and the choice that it made, with their wording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from quantkit.report.figures import accuracy_figures, counted, size_text

TRADE_OFF_HEADER = ("Tried", "Size", "Speed", "Accuracy", "Result")


class Outcome(StrEnum):
    """An outcome says what became of a model that a search tried."""

    CHOSEN = "chosen"
    CLOSEST = "closest"
    PASSED_OVER = "passes"
    TOO_NARROW = "borderline"
    INACCURATE = "inaccurate"
    TOO_SLOW = "too slow"
    TOO_LARGE = "too large"


@dataclass(frozen=True)
class TradeOff:
    """This holds the size, speed and accuracy of one model that a search tried."""

    scheme: str
    changed_nodes: int
    fitted: bool
    bytes: int
    speedup: float | None
    sqnr_db: float | None
    agreement_percent: float | None
    # This is set for a model that generates text.
    kl: float | None
    meets_gates: bool
    chosen: bool
    outcome: Outcome
    # The accuracy was measured on this many real samples.
    samples: int


@dataclass(frozen=True)
class SchemeChoice:
    """This says which scheme `quantize` chose for each part, and what it went by."""

    by: Literal["timing", "rule", "plan"]
    schemes: Mapping[str, str]
    # This is the gate that guided the choice, as a flag, where the user set none.
    default_gate: str | None
    verdict: str


def model_name(model: TradeOff) -> str:
    """Name a model by its scheme, and by what was changed in it."""
    changes = _changes(model)
    return f"{model.scheme} ({changes})" if changes else model.scheme


def _changes(model: TradeOff) -> str:
    changes = [f"{counted(model.changed_nodes, 'node')} changed"] if model.changed_nodes else []
    if model.fitted:
        changes.append("fitted")
    return ", ".join(changes)


def accuracy_text(model: TradeOff) -> str:
    """Give a model's KL divergence or SQNR, and its agreement with float where its task has one."""
    return accuracy_figures(model.kl, model.sqnr_db, model.agreement_percent) or "not measured"


def fewer_samples_text(models: Sequence[TradeOff], checked: int) -> str | None:
    """Say why the chosen model has two accuracies, if the final check read more samples than the search did."""
    judged = models[0].samples
    if not 0 < judged < checked:
        return None
    return f"The models in this table were compared on {judged:,} of the {checked:,} samples."


def trade_off_rows(models: Sequence[TradeOff]) -> list[tuple[str, ...]]:
    """Return the rows under TRADE_OFF_HEADER. A changed model stands indented under the one that it was made from."""
    rows: list[tuple[str, ...]] = []
    for index, model in enumerate(models):
        name = f"  {_changes(model)}" if index and _changes(model) else model_name(model)
        speed = "-" if model.speedup is None else f"{model.speedup:.2f}x"
        rows.append((name, size_text(model.bytes), speed, accuracy_text(model), model.outcome))
    return rows
