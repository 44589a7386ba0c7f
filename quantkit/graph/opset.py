"""Changes a model's opset with ONNX's converter, and mends what the converter gets wrong."""

import onnx
import onnx_ir as ir

from quantkit.core.errors import QuantkitError, one_line
from quantkit.graph.nodes import attribute, op, opset_of
from quantkit.graph.retired_operators import replace_retired_operators
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.skeleton import skeleton, with_weights
from quantkit.graph.tidy import tidy

# The converter passes over the nodes of a domain that it does not know.
_SET_ASIDE = "quantkit.set_aside"


def raise_opset(model: ir.Model, version: int) -> None:
    """Convert the model in place to at least this opset. On failure, raise an error and leave it unchanged."""
    if opset_of(model) < version:
        _convert(model, version)


def in_opset_at_most(model: ir.Model, version: int) -> ir.Model:
    """Return a copy that is converted down to this opset, or the model itself if it is no newer or cannot be."""
    if opset_of(model) <= version:
        return model
    lowered = model.clone()
    try:
        _convert(lowered, version)
    except QuantkitError:
        # An operator or a type is newer than the opset. The target's rules then name the nodes that this costs.
        return model
    return lowered


def _convert(model: ir.Model, version: int) -> None:
    """Convert the model in place to this opset. On failure, raise an error and leave it unchanged."""
    old_opset = opset_of(model)
    try:
        converted = onnx.version_converter.convert_version(_for_the_converter(model), version)
        graph = with_weights(converted, model)
    except Exception as error:  # the converter's errors have no common type
        raise QuantkitError(
            f"The opset cannot be raised from {old_opset} to {version}: {one_line(error, 160)}"
        ) from error
    for node in graph.all_nodes():
        if node.domain == _SET_ASIDE:
            node.domain = ""
    graph.opset_imports.pop(_SET_ASIDE, None)
    graph.doc_string = model.graph.doc_string
    graph.metadata_props.update(model.graph.metadata_props)
    for new, given in zip((*graph.inputs, *graph.outputs), (*model.graph.inputs, *model.graph.outputs), strict=True):
        new.shape = given.shape
        new.doc_string = given.doc_string
    model.graph = graph
    least_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, least_ir_version)
    tidy(model)
    replace_retired_operators(model)
    if old_opset < 11:
        _keep_old_resize(model)
    infer_shapes(model)


def _for_the_converter(model: ir.Model) -> onnx.ModelProto:
    """Return a skeleton in which the operators that only the runtime has in this opset are set aside."""
    opset = opset_of(model)
    copy = model.clone()
    for node in copy.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, opset):
            node.domain = _SET_ASIDE
            copy.opset_imports[_SET_ASIDE] = 1
            if node.op_type == "MeanVarianceNormalization":
                _spell_out_axes(node)
    return skeleton(copy)


def _spell_out_axes(norm: ir.Node) -> None:
    """Give the runtime's early MeanVarianceNormalization the standard `axes` in the place of its flags."""
    if attribute(norm, "normalize_variance", 1):
        axes = [0, 1, 2, 3] if attribute(norm, "across_channels") else [0, 2, 3]
        norm.attributes.clear()
        norm.attributes.add(ir.AttrInt64s("axes", axes))


def _keep_old_resize(model: ir.Model) -> None:
    """Make each Resize sample from the corner, as it did before opset 11. The converter omits this."""
    for node in model.graph.all_nodes():
        if op(node) == "Resize":
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            if attribute(node, "mode", "nearest") == "nearest":
                node.attributes.add(ir.AttrString("nearest_mode", "floor"))
            else:
                node.attributes.add(ir.AttrString("mode", "linear"))
