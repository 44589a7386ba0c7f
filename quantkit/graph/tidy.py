"""Brings the many ways of writing the same graph into one form.

Calibration files hold fingerprints of this form, so it must never change.
"""

import onnx_ir as ir
from onnx_ir.passes import common

from quantkit.graph.editor import Editor, Names, remove, set_constant
from quantkit.graph.nodes import all_values, name_of, op
from quantkit.graph.optional_inputs import drop_weights_from_inputs

# Constants need not be graph inputs from IR version 4 on, and opset 13 came with 7.
_OLDEST_IR = 7


def tidy(model: ir.Model) -> None:
    """Inline functions, sort the nodes, make names unique, and move all constants into the main graph."""
    model.opset_imports.setdefault("", 13)
    model.graph.name = model.graph.name or "main"
    if model.functions:
        domains = {domain for domain, _, _ in model.functions}
        common.InlinePass()(model)
        common.RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
        for domain in domains - {node.domain for node in model.graph.all_nodes()} - {""}:
            model.opset_imports.pop(domain, None)
    common.TopologicalSortPass()(model)
    drop_weights_from_inputs(model)
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    name_everything(model)
    lift_constants(model)


def name_everything(model: ir.Model) -> None:
    """Make names unique across all graphs. The first holder of a name keeps it, and the main graph comes first."""
    _name_nodes(model)
    _name_values(model)


def _name_nodes(model: ir.Model) -> None:
    nodes: list[ir.Node] = []
    for graph in model.graphs():
        nodes.extend(graph)
    names = Names({name_of(node) for node in nodes})
    seen: set[str] = set()
    for index, node in enumerate(nodes):
        if not node.name:
            node.name = names.fresh(f"{node.op_type}_{index}")
        elif node.name in seen:
            node.name = names.fresh(node.name)
        seen.add(name_of(node))


def _name_values(model: ir.Model) -> None:
    values = list(dict.fromkeys(all_values(model)))
    names = Names({name_of(value) for value in values})
    seen: set[str] = set()
    for value in values:
        # An empty name marks an optional output that is left out.
        if value.name and value.name in seen:
            value.name = names.fresh(value.name)
        seen.add(name_of(value))


def lift_constants(model: ir.Model) -> None:
    """Turn Constant nodes and the initializers of subgraphs into initializers of the main graph.

    onnx-ir's passes for this are not used: they leave out a constant that is an output, and fingerprints rest on this
    form.
    """
    editor = Editor(model)
    for graph in list(model.graphs()):
        for node in list(graph):
            if op(node) == "Constant" and "sparse_value" not in node.attributes:
                tensor = ir.convenience.get_const_tensor(node.outputs[0])
                assert tensor is not None
                make_constant(editor, node.outputs[0], tensor)
                remove(node)
        for name, value in list(graph.initializers.items()):
            if value.is_graph_input():
                continue
            assert value.const_value is not None
            set_constant(value, value.const_value)
            if graph is not model.graph:
                make_constant(editor, value, value.const_value)
                del graph.initializers[name]


def make_constant(editor: Editor, value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    """Put a constant in a value's place, under its name."""
    constant = editor.constant(tensor, f"{value.name}_constant")
    if value.is_graph_output():
        # A graph's output has to be computed inside that graph.
        assert isinstance(value.graph, ir.Graph)
        output = editor.before(value.graph, "Identity", [constant], f"{value.name}_output")
        output.name = value.name
        output.type = constant.type
        output.shape = constant.shape
        for index, existing in enumerate(value.graph.outputs):
            if existing is value:
                value.graph.outputs[index] = output
    else:
        constant.name = value.name
    value.replace_all_uses_with(constant)
    return constant
