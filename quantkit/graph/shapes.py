"""Works out shape annotations afresh, because those in a file are often stale."""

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
    """Annotate the model with ONNX Runtime's symbolic shape inference, and return whether it succeeded.

    Unlike ONNX's inference, it sees through computed reshapes and the runtime's own operators.
    """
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
    """Refuse an --input-shape that names no input, or that contradicts a fixed dimension."""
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
        shape = shapes.get(name_of(value))
        if shape is None:
            continue
        for declared_size, size in zip(value.shape or (), shape, strict=False):
            if _is_named(declared_size):
                named[str(declared_size)] = size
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
        if shape is None:
            continue
        if value.shape is None or len(shape) != len(value.shape):
            value.shape = shape
            continue
        sizes = []
        for inferred_size, declared_size in zip(value.shape, shape, strict=True):
            sizes.append(inferred_size if isinstance(inferred_size, int) else declared_size)
        value.shape = ir.Shape(sizes)


def _is_named(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and size.value is not None


def _is_placeholder(size: int | ir.SymbolicDim) -> bool:
    """Return whether a dimension only means "unknown". As a name, it would claim that unrelated sizes are equal."""
    if isinstance(size, int):
        return size < 0
    return size.value in ("", "?", "-1", "None")


def _reconciled(declared: ir.Shape | None, inferred: ir.Shape | None) -> ir.Shape | None:
    """Return an output's declared shape, corrected wherever inference contradicts it."""
    if declared is None:
        return inferred
    if inferred is None:
        return declared
    if len(declared) != len(inferred):
        return inferred
    sizes = []
    for declared_size, inferred_size in zip(declared, inferred, strict=True):
        # A fixed size is wrong where inference finds another, or one of the inputs' dynamic dimensions.
        is_known = isinstance(inferred_size, int) or _is_named(inferred_size)
        is_stale = isinstance(declared_size, int) and is_known and declared_size != inferred_size
        sizes.append(inferred_size if is_stale else declared_size)
    return ir.Shape(sizes)


def _inferred_annotations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """Yield what shape inference wrote into a graph and its subgraphs, so that it can be copied to the model."""
    yield from (*graph.value_info, *graph.output)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _inferred_annotations(attribute.g)


def _copy_annotations(proto: onnx.ModelProto, model: ir.Model) -> None:
    """Copy the inferred types and shapes of node outputs from a protobuf to the model, by name."""
    values = {value.name: value for value in all_values(model) if value.producer()}
    for info in _inferred_annotations(proto.graph):
        value = values.get(info.name)
        tensor_type = info.type.tensor_type
        if value is None or not tensor_type.elem_type:
            continue
        value.type = ir.TensorType(ir.DataType(tensor_type.elem_type))
        if tensor_type.HasField("shape"):
            value.shape = ir.Shape([_dimension(size) for size in tensor_type.shape.dim])


def _dimension(size: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Return a dimension's size or name, or None if it has neither."""
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    # Names that inference invents restart from zero on each run, and would then collide.
    return size.dim_param if size.dim_param and not size.dim_param.startswith("unk__") else None
