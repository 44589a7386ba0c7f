"""Weights in an Einsum, or on the left of a product, moved to where integer kernels want them: MatMul's right."""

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
    editor = Editor(model)
    places = 0
    for node in list(model.graph.all_nodes()):
        weights = [slot for slot, value in enumerate(node.inputs[:2]) if _is_matrix(value)]
        if len(weights) != 1 or is_constant(node.inputs[1 - weights[0]] if len(node.inputs) > 1 else node.inputs[0]):
            continue
        if _meets_a_vector(node.outputs[0]):
            continue
        if op(node) == "Einsum" and len(node.inputs) == 2:
            places += _write_as_matmul(editor, node, attribute(node, "equation"), weights[0])
        elif op(node) == "MatMul" and weights == [0] and len(dims(input_of(node))) == 2:
            equation = "mk,k->m" if rank_of(input_of(node, 1)) == 1 else "mk,...kn->...mn"
            places += _write_as_matmul(editor, node, equation, 0)
        elif op(node) == "Gemm" and weights == [0]:
            _write_gemm(editor, node)
            places += 1
    if places:
        infer_shapes(model)
    return places


def _is_matrix(value: ir.Value | None) -> bool:
    is_weight = value is not None and is_constant(value) and value.dtype == ir.DataType.FLOAT
    return value is not None and is_weight and len(dims(value)) > 1 and math.prod(dims(value)) >= _SMALLEST_MATRIX


def _meets_a_vector(value: ir.Value) -> bool:
    """The runtime fuses a Transpose into a MatMul behind it, and computes that wrongly if it multiplies by a vector."""
    return any(
        op(reader) == "MatMul" and 1 in map(rank_of, filter(None, reader.inputs)) for reader in value.consumers()
    )


def _write_gemm(editor: Editor, node: ir.Node) -> None:
    alpha, beta, bias = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0), optional_input(node, 2)
    if alpha != 1:
        editor.set_input(node, 0, array_of(input_of(node)) * np.float32(alpha), name_of(input_of(node)))
    if bias is not None:
        if beta != 1:
            bias = editor.before(node, "Mul", [bias, editor.constant(np.float32(beta), "beta")], f"{node.name}_addend")
        editor.after(node.outputs[0], "Add", [bias], "sum")
    left, right = ("km" if attribute(node, "transA") else "mk"), ("nk" if attribute(node, "transB") else "kn")
    _write_as_matmul(editor, node, f"{left},{right}->mn", 0)


def _axes(equation: str, slot: int, rank: int | None) -> tuple[str, str, str] | None:
    """A letter for each axis of the input, the weights and the output, if the equation is a plain product."""
    terms, arrow, output = equation.replace(" ", "").partition("->")
    weight, source = terms.split(",")[:: 1 - 2 * slot]
    if not arrow:
        letters = re.findall(r"[a-zA-Z]", terms)
        output = "..." * ("..." in terms) + "".join(sorted(each for each in letters if letters.count(each) == 1))
    if "..." in source:
        if rank is None:
            return None
        source, output = (each.replace("...", "0123456789"[: rank - len(source) + 3]) for each in (source, output))
    repeats = any(len(set(each)) < len(each) for each in (source, weight))
    summed_alone = (set(source) ^ set(weight)) - set(output)
    return None if "." in weight or repeats or summed_alone else (source, weight, output)


def _write_as_matmul(editor: Editor, node: ir.Node, equation: str, slot: int) -> bool:
    x, weight, name = input_of(node, 1 - slot), input_of(node, slot), name_of(node)
    if (found := _axes(equation, slot, rank_of(x))) is None:
        return False
    source, stored, output = found
    sizes = dict(zip(stored, dims(weight), strict=True))
    free, batch = (
        [each for each in source if each not in sizes],
        [each for each in source if each in sizes and each in output],
    )
    summed, new = [each for each in source if each not in output], [each for each in stored if each not in source]
    broadcasts = any(size_along(x, source.index(each)) not in (None, sizes[each]) for each in (*batch, *summed))
    if not summed or not new or (batch and not free) or broadcasts:
        return False
    leading = [*free[:-1], *batch, *free[-1:]]

    def transposed(value: ir.Value, given: Sequence[str], wanted: Sequence[str]) -> ir.Value:
        order = [list(given).index(each) for each in wanted]
        return (
            value if order == sorted(order) else editor.before(node, "Transpose", [value], f"{name}_axes", perm=order)
        )

    def reshaped(value: ir.Value, last: Sequence[int]) -> ir.Value:
        shape = editor.constant(np.array([*[0] * len(leading), *last]), f"{name}_shape")
        return editor.before(node, "Reshape", [value, shape], f"{name}_shaped")

    columns, rows = (math.prod(sizes[each] for each in group) for group in (summed, new))
    x = transposed(x, source, [*leading, *summed])
    matrix = array_of(weight).transpose([stored.index(each) for each in (*batch, *summed, *new)])
    matrix = np.ascontiguousarray(matrix).reshape(*(sizes[each] for each in batch), columns, rows)
    if matrix.shape != dims(weight) or [*batch, *summed, *new] != list(stored):
        weight = editor.constant(matrix, f"{weight.name}_matrix")
    result = editor.before(
        node, "MatMul", [reshaped(x, [columns]) if len(summed) > 1 else x, weight], f"{name}_product"
    )
    product = result.producer()
    assert product is not None
    result = reshaped(result, [sizes[each] for each in new]) if len(new) > 1 else result
    hand_on(node.outputs[0], transposed(result, [*leading, *new], output))
    product.name = name
    inherit_names(product, node)
    inherit_type(product, node)
    remove(node)
    return True
