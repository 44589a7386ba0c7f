"""The form of a model that is calibrated: ready for quantizing, with every activation still under its own name."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.graph.canonical import canonicalise
from quantkit.graph.folding import fold_constants
from quantkit.graph.nodes import opset_of
from quantkit.graph.opset import raise_opset
from quantkit.graph.shapes import fix_input_shapes, infer_shapes, pin_output_shapes
from quantkit.graph.widen import widen_float16

# Per-channel scales came with this opset.
LEAST_OPSET = 13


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
    fold_constants(model)
    if shapes:
        pin_output_shapes(model)
    return model


def prepared(given: ir.Model, opset: int = LEAST_OPSET, shapes: Mapping[str, Sequence[int]] | None = None) -> ir.Model:
    model = normalised(given, opset, shapes)
    widen_float16(model)
    if canonicalise(model):
        infer_shapes(model)
    return model
