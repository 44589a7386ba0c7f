"""What a written model records of its making: no path and no time, so that the same run gives the same bytes."""

import json
from dataclasses import asdict

import onnx_ir as ir

from quantkit.core.types import Report
from quantkit.core.version import VERSION
from quantkit.data.recipe import Recipe
from quantkit.plan.scheme import Scheme
from quantkit.plan.selection import Selection

_VERSION_KEY, _OPTIONS_KEY = "quantkit.version", "quantkit.options"


def stamp(model: ir.Model, scheme: Scheme, selection: Selection, recipe: Recipe | None, settings: Report) -> None:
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


def recorded_options(model: ir.Model) -> Report:
    """Empty for a model from another tool."""
    try:
        recorded = json.loads(model.metadata_props.get(_OPTIONS_KEY, "{}"))
    except ValueError:
        return {}
    return recorded if isinstance(recorded, dict) else {}
