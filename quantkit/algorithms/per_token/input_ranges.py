"""The input of a dynamic layer gets one fixed range, or a skew that shapes each row's own range."""

from dataclasses import dataclass

from quantkit.backend.draft import Draft
from quantkit.core.modes import Mode
from quantkit.graph.nodes import name_of
from quantkit.numerics.formats import Granularity
from quantkit.numerics.qparams import QParams, fit_qparams


@dataclass(frozen=True)
class FittedInputs:
    """These are the ranges of the dynamic layers' inputs, by the tensors' names."""

    # An input that has one scale gets these quantization parameters, if a fixed range suits its rows.
    fixed: dict[str, QParams]
    # A row's range goes this far below zero for each unit that it goes above.
    row_skews: dict[str, float]


def fit_input_ranges(draft: Draft) -> FittedInputs:
    """Fit a range to each dynamic layer's input of which rows were seen."""
    plan = draft.plan
    layers = [layer for layer in plan.fitted_on_rows() if plan.mode(layer.node) is Mode.DYNAMIC]
    with_one_scale = set()
    for layer in layers:
        if plan.activations(layer.node).granularity is Granularity.TENSOR:
            with_one_scale.add(layer.source)
    fixed = {}
    skews = {}
    for source in dict.fromkeys(layer.source for layer in layers):
        name = name_of(source)
        load = draft.rows.get(name) or draft.synthetic_rows.get(name)
        if load is None:
            continue
        rows = load()
        skews[name] = rows.best_skew()
        if source in with_one_scale and (bounds := rows.fixed_range()):
            fixed[name] = fit_qparams(*bounds, "uint8")
    return FittedInputs(fixed, skews)
