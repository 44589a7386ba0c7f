"""Constant folding. Weights that are tied or already quantized keep their one stored copy."""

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

_NEVER = ("Dropout", "QuantizeLinear", "DequantizeLinear", "Sequence", "Optional", "SplitToSequence")
# A result may be this large, or twice its largest source. The runtime builds larger ones when it loads.
_SMALL_BYTES = 16384
# Each round may fix shapes from which the next can fold more.
_ROUNDS = 16
# Stands for a size that is not known.
_FREE = np.iinfo(np.int64).min


def fold_constants(model: ir.Model, single_sizes: bool = False) -> int:
    """With `single_sizes`, a size is folded where it is fixed, even if others of its tensor are free."""
    editor, nodes = Editor(model), list(model.graph.all_nodes())
    for _ in range(_ROUNDS):
        _fold_weight_wrappers(editor)
        _fold_shapes(editor)
        changed = single_sizes and _fold_single_sizes(editor)
        changed |= _evaluate(editor)
        prune(model)
        if not changed:
            break
        infer_shapes(model)
    return sum(node.graph is None for node in nodes)


def lazy_cast(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    def cast() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(tensor_array(tensor).astype(dtype.numpy()))

    return ir.LazyTensor(cast, dtype, ir.Shape(tensor.shape.numpy()))


def _lazy_transpose(tensor: ir.TensorProtocol, order: list[int]) -> ir.TensorProtocol:
    def transpose() -> ir.Tensor[np.ndarray]:
        return ir.Tensor(tensor_array(tensor).transpose(order))

    return ir.LazyTensor(transpose, tensor.dtype, ir.Shape([tensor.shape.numpy()[axis] for axis in order]))


def _stays(node: ir.Node) -> bool:
    source = node.inputs[0] if node.inputs else None
    foreign = node.domain not in ("", MICROSOFT)
    if op(node).startswith(_NEVER) or operator_of(node).is_random or foreign or subgraphs_of(node) or source is None:
        return True
    if not is_constant(source):
        return False
    if op(node) == "Transpose":
        tied = (
            len(dims(source)) == 2 and len(source.consumers()) > 1 and list(attribute(node, "perm", (1, 0))) == [1, 0]
        )
        return tied and all(op(reader) in ("MatMul", "Gemm") for reader in node.outputs[0].consumers())
    return (
        op(node) in ("Cast", "Gather")
        and source.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
        and len(dims(source)) > 1
    )


def _fold_weight_wrappers(editor: Editor) -> None:
    """Identity, Cast and Transpose, without holding a second copy of every weight."""
    casts: dict[tuple[ir.Value, int], ir.Value] = {}
    for kinds in (("Identity", "Cast"), ("Transpose", "Identity", "Cast")):
        for node in list(editor.model.graph.all_nodes()):
            if (
                op(node) not in kinds
                or not is_constant(node.inputs[0])
                or node.outputs[0].is_graph_output()
                or _stays(node)
            ):
                continue
            source, output = input_of(node), node.outputs[0]
            tensor = source.const_value
            assert tensor is not None
            if op(node) == "Identity":
                bypass(node)
            elif op(node) == "Transpose":
                order = list(attribute(node, "perm", range(len(dims(source)))[::-1]))
                make_constant(editor, output, _lazy_transpose(tensor, order)).meta.update(
                    {TRAINED: trained_weights(source)}
                )
                remove(node)
            elif tensor.dtype.is_floating_point() and (to := attribute(node, "to")) in (
                ir.DataType.FLOAT,
                ir.DataType.FLOAT16,
            ):
                if (source, to) not in casts:
                    casts[source, to] = editor.constant(lazy_cast(tensor, ir.DataType(to)), f"{source.name}_cast")
                output.replace_all_uses_with(casts[source, to])
                remove(node)


def _fold_shapes(editor: Editor) -> None:
    for node in list(editor.model.graph):
        source = node.inputs[0] if op(node) == "Shape" else None
        # An output's shape is declared, not inferred, and so may be wrong.
        if source is not None and source.shape is not None and not source.is_graph_output():
            sizes = source.shape.dims[attribute(node, "start", 0) : attribute(node, "end")]
            if all(isinstance(size, int) for size in sizes):
                make_constant(editor, node.outputs[0], ir.Tensor(np.array(sizes, np.int64)))
                remove(node)


def _fold_single_sizes(editor: Editor) -> bool:
    changed = False
    for node in list(editor.model.graph.all_nodes()):
        whole = node.inputs[0].producer() if op(node) in ("Gather", "Slice") and node.inputs[0] else None
        if whole is None or not all(is_constant(value) for value in node.inputs[1:] if value is not None):
            continue
        sizes = _known_sizes(whole)
        numbers = [array_of(value) for value in node.inputs[1:] if value is not None]
        if sizes is None or (op(node) == "Gather" and np.abs(numbers[0] + 0.5).max(initial=0) > len(sizes)):
            continue
        bounds = (each.item() for each in (*numbers[:2], *numbers[3:]))
        picked_sizes = np.asarray(sizes[numbers[0] if op(node) == "Gather" else slice(*bounds)])
        if (picked_sizes != _FREE).all():
            make_constant(editor, node.outputs[0], ir.Tensor(picked_sizes))
            remove(node)
            changed = True
    return changed


def _known_sizes(node: ir.Node) -> Array | None:
    """What a Shape puts out, or a Concat of such sizes."""
    if op(node) == "Shape" and (shape := input_of(node).shape) is not None and not input_of(node).is_graph_output():
        sizes = shape.dims[attribute(node, "start", 0) : attribute(node, "end")]
        return np.array([size if isinstance(size, int) else _FREE for size in sizes], np.int64)
    parts = [value for value in node.inputs if value is not None]
    is_sizes = all(value.dtype == ir.DataType.INT64 and rank_of(value) == 1 and size_along(value, 0) for value in parts)
    if op(node) != "Concat" or not is_sizes:
        return None
    return np.concatenate(
        [array_of(each) if is_constant(each) else np.full(size_along(each, 0) or 0, _FREE) for each in parts]
    )


def _evaluate(editor: Editor) -> bool:
    largest_source: dict[ir.Value, int] = {}
    nodes = []
    for node in editor.model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        if not all(is_constant(value) or value in largest_source for value in inputs) or _stays(node):
            continue
        largest = max(
            value.const_value.nbytes if value.const_value is not None else largest_source[value] for value in inputs
        )
        if not any(value.is_graph_output() or _grows(_known_bytes(value), largest) for value in node.outputs):
            largest_source |= dict.fromkeys(node.outputs, largest)
            nodes.append(node)
    inside = set(nodes)
    wanted = [value for value in largest_source if not inside.issuperset(value.consumers())]
    if not wanted:
        return False
    try:
        settings = Settings("none", arena=False)
        results = open_session(segment(editor.model, nodes, wanted), Runtime(threads=1), "constants", settings).run({})
    except RuntimeFailure as error:
        warn(f"Constant folding failed and is skipped: {error}")
        return False
    wanted = [value for value in wanted if not _grows(results[name_of(value)].nbytes, largest_source[value])]
    for value in wanted:
        make_constant(editor, value, ir.tensor(results[name_of(value)]))
        value.name = editor.value_names.fresh("folded")  # its node stays if another of its outputs does
    return bool(wanted)


def _known_bytes(value: ir.Value) -> int:
    if value.shape is None or not value.shape.is_static():
        return 0
    return 4 * math.prod(value.shape.numpy())


def _grows(size: int, largest_source: int) -> bool:
    return size > max(_SMALL_BYTES, 2 * largest_source)
