"""Runs the passes before calibration.

A tensor that they leave in the graph keeps its name and its values, so its statistics still fit.
"""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.graph.editor import prune
from quantkit.graph.nodes import opset_of
from quantkit.graph.opset import raise_opset
from quantkit.graph.shapes import fix_input_shapes, pin_output_shapes
from quantkit.passes.prepare.canonical import canonicalise
from quantkit.passes.prepare.fake_quantize import adopt_trained_scales
from quantkit.passes.prepare.fold_affines import fold_affines
from quantkit.passes.prepare.folding import fold_constants
from quantkit.passes.prepare.products import weights_to_the_right
from quantkit.passes.prepare.simplify import absorb_pads, drop_idle_nodes, recognise_patterns
from quantkit.passes.prepare.tie import tie_copied_tables
from quantkit.passes.prepare.to_float32 import compute_in_float32

# A pass edits the model in place, and returns how many places it changed.
Pass = Callable[[ir.Model], int]

# Per-channel scales came with this opset.
LEAST_OPSET = 13
# These lose no activation, so a calibration file covers every tensor of the model as it was given.
_INTO_PLAIN_FORMS: tuple[Pass, ...] = (compute_in_float32, adopt_trained_scales, canonicalise, weights_to_the_right)
_MERGING: tuple[Pass, ...] = (drop_idle_nodes, recognise_patterns, absorb_pads, fold_affines, tie_copied_tables)


def normalised(
    given: ir.Model, opset: int = LEAST_OPSET, shapes: Mapping[str, Sequence[int]] | None = None
) -> ir.Model:
    """Return a copy with these input shapes, with the opset raised if possible, and with constants folded."""
    model = given.clone()
    if shapes:
        fix_input_shapes(model, shapes)
    try:
        raise_opset(model, opset)
    except QuantkitError as error:
        warn(f"{error}. Going on at opset {opset_of(model)}.")
    _run(model, [fold_constants])
    if shapes:
        pin_output_shapes(model)
    return model


def prepared(given: ir.Model, opset: int = LEAST_OPSET, shapes: Mapping[str, Sequence[int]] | None = None) -> ir.Model:
    """Return a normalised copy that computes in float32, with its layers in the forms that can be quantized."""
    model = normalised(given, opset, shapes)
    _run(model, _INTO_PLAIN_FORMS)
    return model


def simplify(model: ir.Model) -> None:
    """Merge and drop nodes in place, such as BatchNorms and Pads, so that fewer tensors need quantizing."""
    _run(model, _MERGING)


def _run(model: ir.Model, passes: Sequence[Pass]) -> None:
    """Run the passes in order, and remove what each one leaves unused."""
    for run_pass in passes:
        if run_pass(model):
            prune(model)
