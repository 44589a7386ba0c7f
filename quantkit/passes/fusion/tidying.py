"""Clears away the nodes that would hide an attention layer's operands, or that would be left over around it."""

import onnx_ir as ir

from quantkit.graph.editor import Editor, bypass, hand_on, remove
from quantkit.graph.nodes import attribute, input_of, op, rank_of
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.moves import slices_of
from quantkit.graph.symbolic.sizes import Unknown
from quantkit.passes.fusion.matching import NoMatch, nodes_of_type, rewrite_each


def drop_idle_output_casts(model: ir.Model) -> None:
    """Remove each Cast that gives an output the type that it has already, as some exports do to their cached keys."""
    for cast in nodes_of_type(model, "Cast"):
        source = input_of(cast)
        result = cast.outputs[0]
        producer = source.producer()
        if not result.is_graph_output() or source.dtype != attribute(cast, "to"):
            continue
        # The source takes the output's name, so it must not be an input, a constant or an output itself.
        if producer is not None and producer.graph is cast.graph and not source.is_graph_output():
            hand_on(result, source)
            remove(cast)


def normalise_before_transposing(editor: Editor, facts: Facts) -> None:
    """Move each norm of a head's channels in front of the Transpose that puts the heads before the tokens.

    A fused layer reads its heads token by token, so that Transpose then goes, and so does the one that would undo it.
    """

    def swap(norm: ir.Node) -> None:
        transposed = input_of(norm)
        transpose = transposed.producer()
        if transpose is None or op(transpose) != "Transpose" or transpose.graph is not norm.graph:
            raise NoMatch("the norm does not follow a Transpose")
        if len(transposed.uses()) != 1 or transposed.is_graph_output() or len(norm.outputs) != 1:
            raise NoMatch("the transposed tensor or the norm's statistics are also used elsewhere")
        source = input_of(transpose)
        shape = facts.shape(source)
        last_axis = len(shape) - 1
        order = attribute(transpose, "perm")
        is_of_channels = attribute(norm, "axis", -1) in (-1, last_axis)
        has_channel_weights = all(rank_of(value) == 1 for value in norm.inputs[1:] if value is not None)
        if not order or order[-1] != last_axis or not is_of_channels or not has_channel_weights:
            raise NoMatch("the Transpose moves an axis that the norm does not treat alike")
        editor.after(norm.outputs[0], "Transpose", [], "transposed", perm=list(order))
        norm.replace_input_with(0, source)
        norm.outputs[0].shape = source.shape
        facts.set_shape(norm.outputs[0], shape)
        remove(transpose)

    norms = [node for kind in ("RMSNormalization", "LayerNormalization") for node in nodes_of_type(editor.model, kind)]
    rewrite_each(norms, swap)


def drop_idle_cuts(model: ir.Model, facts: Facts) -> None:
    """Remove each Slice and Expand that keeps its input as it is for every size, as exports fit a mask to its keys."""

    def drop(node: ir.Node) -> None:
        shape = facts.shape(input_of(node))
        if op(node) == "Slice":
            is_idle = all(taken.keeps_all_of(shape[taken.axis]) for taken in slices_of(facts, node))
        else:
            is_idle = facts.shape(node.outputs[0]) == shape
        if not is_idle or node.outputs[0].is_graph_output():
            raise NoMatch("the node changes its input, or names an output")
        bypass(node)

    rewrite_each([*nodes_of_type(model, "Slice"), *nodes_of_type(model, "Expand")], drop)


def share_equal_sizes(model: ir.Model, facts: Facts) -> None:
    """Let the readers of a computed size read the first tensor of their graph that has the same formula."""
    first_by_formula: dict[object, ir.Value] = {}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.dtype != ir.DataType.INT64 or value.is_graph_output():
                continue
            try:
                sizes = facts.contents(value)
            except Unknown:
                continue
            first = first_by_formula.setdefault((node.graph, sizes.shape, *sizes.flat), value)
            if first is not value:
                value.replace_all_uses_with(first)
