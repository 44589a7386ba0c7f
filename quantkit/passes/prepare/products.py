"""Moves the weights of an Einsum, or on the left of a product, to where integer kernels want them: MatMul's right."""

import math
import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on, remove
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    inherit_names,
    inherit_type,
    input_of,
    is_constant,
    name_of,
    op,
    optional_input,
    rank_of,
    size_along,
)
from quantkit.graph.shapes import infer_shapes

# A smaller matrix is a formula, such as a change of coordinates, and not worth the transposes.
_SMALLEST_MATRIX = 64


def weights_to_the_right(model: ir.Model) -> int:
    """Rewrite each such product as a MatMul by a constant, with transposes around it. Return how many there were."""
    editor = Editor(model)
    places = 0
    for node in list(model.graph.all_nodes()):
        slot = _weight_slot(node)
        if slot is None or _meets_a_vector(node.outputs[0]):
            continue
        if op(node) == "Einsum" and len(node.inputs) == 2:
            places += _write_as_matmul(editor, node, attribute(node, "equation"), slot)
        elif op(node) == "MatMul" and slot == 0 and len(dims(input_of(node))) == 2:
            equation = "mk,k->m" if rank_of(input_of(node, 1)) == 1 else "mk,...kn->...mn"
            places += _write_as_matmul(editor, node, equation, 0)
        elif op(node) == "Gemm" and slot == 0:
            _write_gemm(editor, node)
            places += 1
    if places:
        infer_shapes(model)
    return places


def _weight_slot(node: ir.Node) -> int | None:
    """Return which of the first two inputs is a weight matrix, if the other one is computed."""
    if len(node.inputs) < 2:
        return None
    for slot in (0, 1):
        if _is_matrix(node.inputs[slot]) and not is_constant(node.inputs[1 - slot]):
            return slot
    return None


def _is_matrix(value: ir.Value | None) -> bool:
    if value is None or not is_constant(value) or value.dtype != ir.DataType.FLOAT:
        return False
    return len(dims(value)) > 1 and math.prod(dims(value)) >= _SMALLEST_MATRIX


def _meets_a_vector(value: ir.Value) -> bool:
    """Return whether the value goes into a MatMul that has a vector as an operand.

    The runtime fuses a Transpose into the MatMul behind it, and then computes such a product wrongly.
    """
    for reader in value.consumers():
        if op(reader) == "MatMul" and any(operand and rank_of(operand) == 1 for operand in reader.inputs):
            return True
    return False


def _write_gemm(editor: Editor, node: ir.Node) -> None:
    """Rewrite a Gemm whose left operand is the weight: fold `alpha` in, split the bias off, and write a MatMul."""
    alpha = attribute(node, "alpha", 1.0)
    beta = attribute(node, "beta", 1.0)
    bias = optional_input(node, 2)
    if alpha != 1:
        editor.set_input(node, 0, array_of(input_of(node)) * np.float32(alpha), name_of(input_of(node)))
    if bias is not None:
        if beta != 1:
            bias = editor.before(node, "Mul", [bias, editor.constant(np.float32(beta), "beta")], f"{node.name}_addend")
        editor.after(node.outputs[0], "Add", [bias], "sum")
    left = "km" if attribute(node, "transA") else "mk"
    right = "nk" if attribute(node, "transB") else "kn"
    _write_as_matmul(editor, node, f"{left},{right}->mn", 0)


def _axis_labels(equation: str, slot: int, rank: int | None) -> tuple[str, str, str] | None:
    """Return a label for each axis of the input, the weight and the output, if the equation is a plain product.

    The weight is operand `slot`, and the input has this rank. The axes of an ellipsis are labelled with digits.
    """
    terms, arrow, output = equation.replace(" ", "").partition("->")
    operands = terms.split(",")
    weight = operands[slot]
    source = operands[1 - slot]
    if not arrow:
        # An implicit output has the ellipsis, and then the letters that appear only once, in alphabetical order.
        letters = re.findall(r"[a-zA-Z]", terms)
        output = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
        if "..." in terms:
            output = "..." + output
    if "..." in source:
        if rank is None:
            return None
        labelled_axes = len(source) - len("...")
        digits = "0123456789"[: rank - labelled_axes]
        source = source.replace("...", digits)
        output = output.replace("...", digits)
    takes_a_diagonal = len(set(source)) < len(source) or len(set(weight)) < len(weight)
    summed_in_one_operand = (set(source) ^ set(weight)) - set(output)
    if "." in weight or takes_a_diagonal or summed_in_one_operand:
        return None
    return source, weight, output


def _write_as_matmul(editor: Editor, node: ir.Node, equation: str, slot: int) -> bool:
    """Replace a node that computes this Einsum equation with a MatMul by its weight, which is input `slot`.

    Return False, and change nothing, if a MatMul cannot compute it.
    """
    source = input_of(node, 1 - slot)
    weight = input_of(node, slot)
    name = name_of(node)
    labels = _axis_labels(equation, slot, rank_of(source))
    if labels is None:
        return False
    source_axes, weight_axes, output_axes = labels
    sizes = dict(zip(weight_axes, dims(weight), strict=True))

    # A free axis is only the input's, and a new one only the weight's. Both have the batch axes and the summed ones.
    free = [axis for axis in source_axes if axis not in weight_axes]
    new = [axis for axis in weight_axes if axis not in source_axes]
    batch = [axis for axis in source_axes if axis in weight_axes and axis in output_axes]
    summed = [axis for axis in source_axes if axis not in output_axes]
    shared = (*batch, *summed)
    broadcasts = any(size_along(source, source_axes.index(axis)) not in (None, sizes[axis]) for axis in shared)
    if not summed or not new or (batch and not free) or broadcasts:
        return False
    # MatMul pairs the weight's batch axes with the ones just before the input's rows, which the last free axis gives.
    leading = [*free[:-1], *batch, *free[-1:]]

    def transposed(value: ir.Value, given: Sequence[str], wanted: Sequence[str]) -> ir.Value:
        order = [list(given).index(axis) for axis in wanted]
        if order == sorted(order):
            return value
        return editor.before(node, "Transpose", [value], f"{name}_axes", perm=order)

    def reshaped(value: ir.Value, last_sizes: Sequence[int]) -> ir.Value:
        # A zero keeps the size of that axis.
        shape = editor.constant(np.array([*[0] * len(leading), *last_sizes]), f"{name}_shape")
        return editor.before(node, "Reshape", [value, shape], f"{name}_shaped")

    input_channels = math.prod(sizes[axis] for axis in summed)
    output_channels = math.prod(sizes[axis] for axis in new)
    source = transposed(source, source_axes, [*leading, *summed])

    matrix_axes = [*batch, *summed, *new]
    batch_sizes = [sizes[axis] for axis in batch]
    matrix = array_of(weight).transpose([weight_axes.index(axis) for axis in matrix_axes])
    matrix = np.ascontiguousarray(matrix).reshape(*batch_sizes, input_channels, output_channels)
    if matrix.shape != dims(weight) or matrix_axes != list(weight_axes):
        weight = editor.constant(matrix, f"{weight.name}_matrix")

    if len(summed) > 1:
        source = reshaped(source, [input_channels])
    result = editor.before(node, "MatMul", [source, weight], f"{name}_product")
    product = result.producer()
    assert product is not None
    if len(new) > 1:
        result = reshaped(result, [sizes[axis] for axis in new])
    hand_on(node.outputs[0], transposed(result, [*leading, *new], output_axes))
    product.name = name
    inherit_names(product, node)
    inherit_type(product, node)
    remove(node)
    return True
