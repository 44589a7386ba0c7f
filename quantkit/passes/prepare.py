"""The passes before calibration. A tensor that they leave keeps its name and its values, so statistics still fit."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.graph.nodes import opset_of
from quantkit.graph.opset import raise_opset
from quantkit.graph.shapes import fix_input_shapes, pin_output_shapes
from quantkit.passes.canonical import canonicalise
from quantkit.passes.draft import Draft, Pass, run_passes
from quantkit.passes.fold_affines import fold_affines
from quantkit.passes.folding import fold_constants
from quantkit.passes.products import weights_to_the_right
from quantkit.passes.simplify import absorb_pads, drop_idle_nodes, recognise_patterns
from quantkit.passes.tie import tie_copied_tables
from quantkit.passes.trained import adopt_trained_scales
from quantkit.passes.widen import widen_float16

# Per-channel scales came with this opset.
LEAST_OPSET = 13
# These lose no activation, so a calibration file covers every tensor of the model as it was given.
_INTO_PLAIN_FORMS: tuple[Pass, ...] = (widen_float16, adopt_trained_scales, canonicalise, weights_to_the_right)
_MERGING: tuple[Pass, ...] = (drop_idle_nodes, recognise_patterns, absorb_pads, fold_affines, tie_copied_tables)


def normalised(
    given: ir.Model, opset: int = LEAST_OPSET, shapes: Mapping[str, Sequence[int]] | None = None
) -> ir.Model:
    """A copy with the opset raised, if that is possible, and constants folded."""
    model = given.clone()
    if shapes:
        fix_input_shapes(model, shapes)
    try:
        raise_opset(model, opset)
    except QuantkitError as error:
        warn(f"{error}. Going on at opset {opset_of(model)}.")
    run_passes(Draft(model), [fold_constants])
    if shapes:
        pin_output_shapes(model)
    return model


def prepared(given: ir.Model, opset: int = LEAST_OPSET, shapes: Mapping[str, Sequence[int]] | None = None) -> ir.Model:
    model = normalised(given, opset, shapes)
    run_passes(Draft(model), _INTO_PLAIN_FORMS)
    return model


def simplify(model: ir.Model) -> None:
    run_passes(Draft(model), _MERGING)
