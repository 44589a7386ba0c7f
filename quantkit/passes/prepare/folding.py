"""Folds constants. Weights that are tied or already quantized keep their one stored copy."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.core.events import warn
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, bypass, prune, remove
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    input_of,
    is_constant,
    name_of,
    op,
    operator_of,
    rank_of,
    size_along,
    subgraphs_of,
    tensor_array,
)
from quantkit.graph.operators import MICROSOFT
from quantkit.graph.segments import segment
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.tidy import make_constant
from quantkit.graph.trained import TRAINED, trained_weights
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure, Settings

# Operators whose names start like these may be random, must reach the runtime, or do not put out plain tensors.
_NEVER_FOLDED = ("Dropout", "QuantizeLinear", "DequantizeLinear", "Sequence", "Optional", "SplitToSequence")
# A result may be this large, or twice its largest source. The runtime builds larger ones when it loads.
_SMALL_BYTES = 16384
# Each round may fix shapes from which the next can fold more.
_ROUNDS = 16
# This stands for a size that is not known.
_UNKNOWN_SIZE = np.iinfo(np.int64).min


def fold_constants(model: ir.Model, single_sizes: bool = False) -> int:
    """Replace the nodes that depend only on constants with their results. Return how many were removed.

    With `single_sizes`, a fixed size that is picked out of a shape is folded even if other sizes of that shape are
    dynamic.
    """
    editor = Editor(model)
    nodes = list(model.graph.all_nodes())
    for _ in range(_ROUNDS):
        _fold_weight_wrappers(editor)
        _fold_shapes(editor)
        changed = single_sizes and _fold_single_sizes(editor)
        changed |= _fold_by_running(editor)
        prune(model)
        if not changed:
            break
        infer_shapes(model)
    return sum(node.graph is None for node in nodes)


def lazy_cast(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """Return a tensor that is converted each time that it is read, so that no second copy is held."""

    def cast() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(tensor_array(tensor).astype(dtype.numpy()))

    return ir.LazyTensor(cast, dtype, ir.Shape(tensor.shape.numpy()))


def _lazy_transpose(tensor: ir.TensorProtocol, order: list[int]) -> ir.TensorProtocol:
    def transpose() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(tensor_array(tensor).transpose(order))

    return ir.LazyTensor(transpose, tensor.dtype, ir.Shape([tensor.shape.numpy()[axis] for axis in order]))


def _must_stay(node: ir.Node) -> bool:
    """Return whether the node must not be folded, even if all of its inputs are constant."""
    if op(node).startswith(_NEVER_FOLDED) or operator_of(node).is_random:
        return True
    if node.domain not in ("", MICROSOFT) or subgraphs_of(node):
        return True
    source = node.inputs[0] if node.inputs else None
    if source is None:
        return True
    if not is_constant(source):
        return False
    if op(node) == "Transpose":
        return _transposes_tied_weights(node)
    # Folding these would store quantized weights a second time, or as floats.
    is_quantized_matrix = source.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and len(dims(source)) > 1
    return op(node) in ("Cast", "Gather") and is_quantized_matrix


def _transposes_tied_weights(transpose: ir.Node) -> bool:
    """Return whether it lets matrix products share a constant matrix that another node reads as well."""
    matrix = input_of(transpose)
    if len(dims(matrix)) != 2 or len(matrix.consumers()) <= 1 or list(attribute(transpose, "perm", (1, 0))) != [1, 0]:
        return False
    return all(op(reader) in ("MatMul", "Gemm") for reader in transpose.outputs[0].consumers())


def _fold_weight_wrappers(editor: Editor) -> None:
    """Fold each Identity, Cast and Transpose of a constant lazily, so that no weight is held twice."""
    casts: dict[tuple[ir.Value, int], ir.Value] = {}
    # Transposes wait for a second sweep, since tied weights only show once their copies and casts are merged.
    for kinds in (("Identity", "Cast"), ("Transpose", "Identity", "Cast")):
        for node in list(editor.model.graph.all_nodes()):
            if op(node) not in kinds or not is_constant(node.inputs[0]):
                continue
            if node.outputs[0].is_graph_output() or _must_stay(node):
                continue
            if op(node) == "Identity":
                bypass(node)
            elif op(node) == "Transpose":
                _fold_transpose(editor, node)
            else:
                _fold_float_cast(editor, node, casts)


def _fold_transpose(editor: Editor, transpose: ir.Node) -> None:
    source = input_of(transpose)
    assert source.const_value is not None
    reversed_axes = range(len(dims(source)))[::-1]
    order = list(attribute(transpose, "perm", reversed_axes))
    constant = make_constant(editor, transpose.outputs[0], _lazy_transpose(source.const_value, order))
    constant.meta[TRAINED] = trained_weights(source)
    remove(transpose)


def _fold_float_cast(editor: Editor, cast: ir.Node, casts: dict[tuple[ir.Value, int], ir.Value]) -> None:
    """Fold a Cast between float types. `casts` holds earlier results, so that equal casts share one constant."""
    source = input_of(cast)
    tensor = source.const_value
    assert tensor is not None
    dtype = attribute(cast, "to")
    if not tensor.dtype.is_floating_point() or dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return
    if (source, dtype) not in casts:
        casts[source, dtype] = editor.constant(lazy_cast(tensor, ir.DataType(dtype)), f"{source.name}_cast")
    cast.outputs[0].replace_all_uses_with(casts[source, dtype])
    remove(cast)


def _fold_shapes(editor: Editor) -> None:
    """Replace each Shape in the main graph with a constant, if all the sizes that it puts out are fixed."""
    for node in list(editor.model.graph):
        source = node.inputs[0] if op(node) == "Shape" else None
        # An output's shape is declared, not inferred, and so may be wrong.
        if source is not None and source.shape is not None and not source.is_graph_output():
            sizes = source.shape.dims[attribute(node, "start", 0) : attribute(node, "end")]
            if all(isinstance(size, int) for size in sizes):
                make_constant(editor, node.outputs[0], ir.Tensor(np.array(sizes, np.int64)))
                remove(node)


def _fold_single_sizes(editor: Editor) -> bool:
    """Fold each Gather or Slice that picks only fixed sizes out of a shape. Return whether any was folded."""
    changed = False
    for node in list(editor.model.graph.all_nodes()):
        picked = _picked_sizes(node)
        if picked is not None and (picked != _UNKNOWN_SIZE).all():
            make_constant(editor, node.outputs[0], ir.Tensor(picked))
            remove(node)
            changed = True
    return changed


def _picked_sizes(node: ir.Node) -> Array | None:
    """Return what a Gather or Slice with constant indices picks out of a shape, or None for any other node."""
    if op(node) not in ("Gather", "Slice") or not node.inputs[0]:
        return None
    producer = input_of(node).producer()
    index_inputs = [value for value in node.inputs[1:] if value is not None]
    if producer is None or not all(map(is_constant, index_inputs)):
        return None
    sizes = _known_sizes(producer)
    if sizes is None:
        return None
    arguments = [array_of(value) for value in index_inputs]
    if op(node) == "Gather":
        indices = arguments[0]
        if (indices < -len(sizes)).any() or (indices >= len(sizes)).any():
            return None
        return np.asarray(sizes[indices])
    # A Slice takes starts, ends, axes and steps. A shape has only one axis, so the axes can be ignored.
    bounds = [argument.item() for argument in (*arguments[:2], *arguments[3:])]
    return np.asarray(sizes[slice(*bounds)])


def _known_sizes(node: ir.Node) -> Array | None:
    """Return what a Shape, or a Concat of sizes, puts out. Each dynamic size is given as `_UNKNOWN_SIZE`."""
    if op(node) == "Shape":
        source = input_of(node)
        if source.shape is None or source.is_graph_output():
            return None
        sizes = source.shape.dims[attribute(node, "start", 0) : attribute(node, "end")]
        return np.array([size if isinstance(size, int) else _UNKNOWN_SIZE for size in sizes], np.int64)
    if op(node) != "Concat":
        return None
    parts = [value for value in node.inputs if value is not None]
    if not all(part.dtype == ir.DataType.INT64 and rank_of(part) == 1 and size_along(part, 0) for part in parts):
        return None
    pieces = []
    for part in parts:
        pieces.append(array_of(part) if is_constant(part) else np.full(size_along(part, 0) or 0, _UNKNOWN_SIZE))
    return np.concatenate(pieces)


def _fold_by_running(editor: Editor) -> bool:
    """Run the constant part of the graph, and store the results that the rest reads. Return whether any was stored."""
    nodes, largest_source = _constant_nodes(editor.model)
    inside = set(nodes)
    wanted = [value for value in largest_source if not inside.issuperset(value.consumers())]
    if not wanted:
        return False
    try:
        constant_part = segment(editor.model, nodes, wanted)
        results = open_session(constant_part, Runtime(threads=1), "constants", Settings("none", arena=False)).run({})
    except RuntimeFailure as error:
        warn(f"Constant folding failed and is skipped: {error}")
        return False
    wanted = [value for value in wanted if not _grows(results[name_of(value)].nbytes, largest_source[value])]
    for value in wanted:
        make_constant(editor, value, ir.tensor(results[name_of(value)]))
        # The constant has taken this name, and the node stays if another of its outputs is still needed.
        value.name = editor.value_names.fresh("folded")
    return bool(wanted)


def _constant_nodes(model: ir.Model) -> tuple[list[ir.Node], dict[ir.Value, int]]:
    """Return the nodes that can be folded, and for each output the bytes of the largest constant it comes from."""
    nodes = []
    largest_source: dict[ir.Value, int] = {}
    for node in model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        if not all(is_constant(value) or value in largest_source for value in inputs) or _must_stay(node):
            continue
        largest = 0
        for value in inputs:
            size = largest_source[value] if value.const_value is None else value.const_value.nbytes
            largest = max(largest, size)
        if not any(value.is_graph_output() or _grows(_known_bytes(value), largest) for value in node.outputs):
            largest_source |= dict.fromkeys(node.outputs, largest)
            nodes.append(node)
    return nodes, largest_source


def _known_bytes(value: ir.Value) -> int:
    """Estimate a tensor's size at four bytes an element, or return 0 if its shape is not fixed."""
    if value.shape is None or not value.shape.is_static():
        return 0
    return 4 * math.prod(value.shape.numpy())


def _grows(size: int, largest_source: int) -> bool:
    """Return whether storing a result of this many bytes would make the file noticeably larger."""
    return size > max(_SMALL_BYTES, 2 * largest_source)
