"""What a written model records of its making: no path and no time, so that the same run gives the same bytes."""

import json
from dataclasses import asdict, replace
from typing import Any

import onnx_ir as ir

from quantkit.calibration.methods import RangeMethod
from quantkit.core.version import VERSION
from quantkit.data.recipe import Recipe
from quantkit.quantize.plan.scheme import Scheme
from quantkit.quantize.plan.selection import Selection
from quantkit.quantize.plan.targets import TARGETS, Target
from quantkit.report.models import Fitting

_VERSION_KEY, _OPTIONS_KEY = "quantkit.version", "quantkit.options"


def stamp(
    model: ir.Model, scheme: Scheme, selection: Selection, recipe: Recipe | None, fitting: Fitting, method: RangeMethod
) -> None:
    settings: dict[str, object] = {"samples": fitting.samples}
    if scheme.is_static:
        settings |= {"method": fitting.method, "effort": fitting.effort}
    if method.name == "percentile":
        settings["percentile"] = method.percentile
    if fitting.budget:
        selection = replace(selection, exclude=(*selection.exclude, *fitting.budget.exclude))
    recorded = {
        "target": scheme.target.name,
        "format": scheme.kind,
        "weight_type": scheme.weight_type,
        "per_channel": scheme.per_channel,
        "reduce_range": scheme.reduce_range,
        "skip": sorted(scheme.skip),
        "preprocessing": recipe and asdict(recipe),
        **(
            {"block_size": scheme.block_size}
            if scheme.kind == "weight-only"
            else {"activation_type": scheme.activation_type}
        ),
        **asdict(selection),
    }
    model.metadata_props[_VERSION_KEY] = VERSION
    model.metadata_props[_OPTIONS_KEY] = json.dumps(recorded | settings, sort_keys=True)


def recorded_options(model: ir.Model) -> dict[str, Any]:
    """Empty for a model from another tool."""
    try:
        recorded = json.loads(model.metadata_props.get(_OPTIONS_KEY, "{}"))
    except ValueError:
        return {}
    return recorded if isinstance(recorded, dict) else {}


def recorded_target(model: ir.Model) -> Target:
    return TARGETS.get(recorded_options(model).get("target", "cpu"), TARGETS["cpu"])
