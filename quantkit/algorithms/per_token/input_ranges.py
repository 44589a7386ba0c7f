"""The input of a dynamic layer gets one fixed range, or a skew that shapes each row's own range."""

from quantkit.backend.draft import Draft
from quantkit.core.modes import Mode
from quantkit.graph.nodes import name_of
from quantkit.numerics.formats import Granularity
from quantkit.numerics.qparams import QParams, fit_qparams


def fit_input_ranges(draft: Draft) -> tuple[dict[str, QParams], dict[str, float]]:
    """Return, by the tensors' names, the fixed ranges and the `Rows.best_skew` of each input that was seen."""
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
    return fixed, skews
