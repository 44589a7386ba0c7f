"""Makes an output layer that holds its own copy of the embedding table read the table itself."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import array_of, dims, op
from quantkit.graph.operators import Family


def tie_copied_tables(model: ir.Model) -> int:
    """Tie each linear layer whose weights equal an embedding table to it, and return how many were tied."""
    editor = Editor(model)
    layers = find_layers(model).values()
    places = 0
    tables = dict.fromkeys(layer.weight.value for layer in layers if op(layer.node) == "Gather")
    products = [layer for layer in layers if layer.family is Family.MATRIX and layer.is_linear]
    for table in tables:
        for layer in products:
            copy = layer.weight
            if copy.value in tables or copy.transposed or (copy.rows, copy.columns) != dims(table):
                continue
            if np.array_equal(array_of(copy.value).transpose(copy.order), array_of(table)):
                tied = table
                if copy.order != (0, 1):
                    tied = editor.before(layer.node, "Transpose", [table], f"{table.name}_transposed", perm=[1, 0])
                tied.type = copy.value.type
                tied.shape = copy.value.shape
                layer.node.replace_input_with(1, tied)
                places += 1
    return places
