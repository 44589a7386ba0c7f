"""Shape annotations: worked out afresh, because those in a file are often stale."""

from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from quantkit.core.errors import QuantkitError, one_line, suggestion
from quantkit.core.events import warn
from quantkit.graph.nodes import all_values, input_specs, name_of
from quantkit.graph.skeleton import skeleton
from quantkit.report.figures import shape_text
from quantkit.runtime.models import symbolic_shapes


def infer_shapes(model: ir.Model) -> None:
    """Annotate every value with ONNX's shape inference. An output keeps its declared shape unless that is wrong."""
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.outputs):
            if value.shape is not None:
                value.shape = ir.Shape([None if _is_placeholder(size) else size for size in value.shape])
    declared = {value: value.shape for value in model.graph.outputs if value.producer()}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    try:
        _copy_annotations(onnx.shape_inference.infer_shapes(skeleton(model), data_prop=True), model)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        warn(f"ONNX's shape inference failed ({one_line(error, 120)}); going on without shapes.")
    for value, shape in declared.items():
        value.shape = _reconciled(shape, value.shape)


def infer_symbolic_shapes(model: ir.Model) -> bool:
    """Add ONNX Runtime's symbolic shapes, which see through computed reshapes and its own operators."""
    declared = {value: value.shape for value in model.graph.outputs if value.shape is not None}
    try:
        _copy_annotations(symbolic_shapes(skeleton(model)), model)
    except Exception as error:  # it gives up with any kind of exception
        warn(f"Symbolic shape inference gave up ({one_line(error, 120)}); ONNX's own inference is used instead.")
        return False
    for value, shape in declared.items():
        value.shape = shape
    return True


def check_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    specs = {spec.name: spec for spec in input_specs(model)}
    for name, shape in shapes.items():
        if name not in specs:
            raise QuantkitError(f"--input-shape: the model has no input {name!r}. {suggestion(name, specs)}")
        if not specs[name].fits(shape):
            raise QuantkitError(
                f"--input-shape: the input {name!r} is {shape_text(specs[name].shape)}, which {shape_text(shape)} "
                "does not fit. Only dynamic dimensions can be set."
            )


def fix_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Write the shapes into the model, and into the other inputs that share a named dimension."""
    check_input_shapes(model, shapes)
    named: dict[str, int] = {}
    for value in model.graph.inputs:
        if (shape := shapes.get(name_of(value))) is not None:
            named |= {str(old): new for old, new in zip(value.shape or (), shape, strict=False) if _is_named(old)}
            value.shape = ir.Shape(shape)
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([named.get(str(size), size) if _is_named(size) else size for size in value.shape])
    infer_shapes(model)


def pin_output_shapes(model: ir.Model) -> None:
    """Replace the outputs' dynamic dimensions with the sizes that inference finds."""
    declared = {value: value.shape for value in model.graph.outputs if value.producer()}
    for value in declared:
        value.shape = None
    infer_shapes(model)
    for value, shape in declared.items():
        if value.shape is None or shape is None or len(shape) != len(value.shape):
            value.shape = value.shape if shape is None else shape
        else:
            value.shape = ir.Shape([a if isinstance(a, int) else b for a, b in zip(value.shape, shape, strict=True)])


def _is_named(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and size.value is not None


def _is_placeholder(size: int | ir.SymbolicDim) -> bool:
    # As names, these would claim that unrelated dimensions are equal.
    return size < 0 if isinstance(size, int) else size.value in ("", "?", "-1", "None")


def _reconciled(declared: ir.Shape | None, inferred: ir.Shape | None) -> ir.Shape | None:
    if declared is None or inferred is None:
        return inferred if declared is None else declared
    if len(declared) != len(inferred):
        return inferred
    # A fixed size is wrong where inference finds another, or one of the inputs' dynamic dimensions.
    wrong = [
        isinstance(a, int) and a != b and (isinstance(b, int) or _is_named(b))
        for a, b in zip(declared, inferred, strict=True)
    ]
    return ir.Shape([b if stale else a for a, b, stale in zip(declared, inferred, wrong, strict=True)])


def _annotations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.value_info, *graph.output)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _annotations(attribute.g)


def _copy_annotations(proto: onnx.ModelProto, model: ir.Model) -> None:
    values = {value.name: value for value in all_values(model) if value.producer()}
    for info in _annotations(proto.graph):
        value, found = values.get(info.name), info.type.tensor_type
        if value is None or not found.elem_type:
            continue
        value.type = ir.TensorType(ir.DataType(found.elem_type))
        if found.HasField("shape"):
            value.shape = ir.Shape([_dimension(size) for size in found.shape.dim])


def _dimension(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    # Names that inference invents restart from zero on each run, and would then collide.
    return size.dim_param if size.dim_param and not size.dim_param.startswith("unk__") else None
