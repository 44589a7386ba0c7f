"""Record in a model's metadata how it was made. There is no path and no time, so the same run gives the same bytes."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.precision import IN_FLOAT
from quantkit.backend.plan.scheme import Form, Scheme
from quantkit.backend.plan.selection import Selection, pattern_for
from quantkit.backend.plan.targets import TARGETS, Target
from quantkit.calibration.methods import RangeMethod
from quantkit.core.modes import Mode
from quantkit.core.version import VERSION
from quantkit.data.preprocessing import Preprocessing
from quantkit.report.models import Fitting

_VERSION_KEY = "quantkit.version"
_OPTIONS_KEY = "quantkit.options"


def written_form(scheme: Scheme, placements: Iterable[Placement]) -> Form:
    """Return the form that was really written. A static run whose layers are all scaled at run time has no Q/DQ."""
    modes = {placement.precision.mode for placement in placements}
    if scheme.is_static and Mode.DYNAMIC in modes and Mode.INTEGER not in modes:
        return "dynamic"
    return scheme.kind


def stamp(
    model: ir.Model,
    context: ModelContext,
    form: Form,
    selection: Selection,
    preprocessing: Preprocessing | None,
    fitting: Fitting,
    method: RangeMethod,
    skipped: Iterable[str],
) -> None:
    """Store quantkit's version and the run's options in the model's metadata."""
    scheme = context.scheme
    # However a layer came to stay in float, the record is the same, and so are the model's bytes.
    excluded = set(selection.exclude)
    for name, choice in context.assignment.choices.items():
        if choice.is_pinned and choice.precision == IN_FLOAT:
            excluded.add(pattern_for(name))
    recorded = asdict(selection) | {
        "target": scheme.target.name,
        "format": form,
        "weight_type": scheme.weight_type,
        "per_channel": scheme.per_channel,
        "reduce_range": scheme.reduce_range,
        "skip": sorted(skipped),
        "preprocessing": asdict(preprocessing) if preprocessing else None,
        "exclude": sorted(excluded),
        "samples": fitting.samples,
        "effort": fitting.effort,
    }
    if scheme.kind == "weight-only":
        recorded["block_size"] = scheme.block_size
    if scheme.kind not in ("weight-only", "stored") or scheme.target.has_only_blocks:
        recorded["activation_type"] = scheme.activation_type
    if scheme.is_static:
        recorded["method"] = fitting.method
    if method.name == "percentile":
        recorded["percentile"] = method.percentile
    model.metadata_props[_VERSION_KEY] = VERSION
    model.metadata_props[_OPTIONS_KEY] = json.dumps(recorded, sort_keys=True)


def recorded_options(model: ir.Model) -> dict[str, Any]:
    """Return the options that `stamp` stored in a model, or an empty dict for a model from another tool."""
    try:
        recorded = json.loads(model.metadata_props.get(_OPTIONS_KEY, "{}"))
    except ValueError:
        return {}
    return recorded if isinstance(recorded, dict) else {}


def recorded_target(model: ir.Model) -> Target:
    """Return the target that a model was quantized for, or the CPU if it records none that is known."""
    return TARGETS.get(recorded_options(model).get("target", "cpu"), TARGETS["cpu"])
