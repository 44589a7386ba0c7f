"""Let a decoder that attends in float16 take and give its cache in float16.

A loader hands each step's cache to the next without reading it. In float32 that cache would take twice the memory,
every step would convert all of it twice, and attention could not append to it in place.
"""

import onnx_ir as ir

from quantkit.graph.editor import Editor, bypass, hand_on, prune, remove
from quantkit.graph.nodes import attribute, input_of, name_of, op, operator_of, sole_reader, subgraphs_of

_HALF = ir.DataType.FLOAT16
_FLOAT = ir.DataType.FLOAT


def cache_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that a loader fills with the keys and values of earlier steps."""
    return [value for value in model.graph.inputs if name_of(value).startswith("past_key_values.")]


def narrow_cache(model: ir.Model) -> None:
    """Give the cache the type float16, in place, if the model rounds all of it to that as soon as it reads it.

    No logit changes. A loader has one type for the whole cache, so one layer that reads float32 keeps it in float32.
    """
    pasts = cache_inputs(model)
    presents = [value for value in model.graph.outputs if name_of(value).startswith("present.")]
    readers = [node for past in pasts for node in past.consumers() if not operator_of(node).reads_shape_only]
    is_float32 = all(value.dtype == _FLOAT for value in (*pasts, *presents))
    if not (is_float32 and readers and all(map(_is_inner_cast_to_float16, readers))):
        return
    for past in pasts:
        past.type = ir.TensorType(_HALF)
    for cast in readers:
        bypass(cast)
    editor = Editor(model)
    for present in presents:
        _narrow_output(editor, model.graph, model.graph.outputs.index(present))
    prune(model)


def _is_inner_cast_to_float16(node: ir.Node) -> bool:
    return op(node) == "Cast" and attribute(node, "to") == _HALF and not node.outputs[0].is_graph_output()


def _narrow_output(editor: Editor, graph: ir.Graph, index: int) -> None:
    """Make one float32 output of a graph float16, under its own name and with as few Casts as may be."""
    _drop_renaming(graph.outputs[index])
    output = graph.outputs[index]
    producer = output.producer()
    has_no_other_use = not output.uses() and graph.outputs.count(output) == 1
    if producer is not None and op(producer) == "If" and has_no_other_use:
        for branch in subgraphs_of(producer):
            _narrow_output(editor, branch, producer.outputs.index(output))
        output.type = ir.TensorType(_HALF)
        return
    narrow = _before_widening(output) or editor.before(graph, "Cast", [output], f"{output.name}_float32", to=_HALF)
    narrow.type = ir.TensorType(_HALF)
    narrow.shape = output.shape
    graph.outputs[index] = narrow
    if graph is editor.model.graph:
        narrow.name, output.name = output.name, narrow.name


def _drop_renaming(output: ir.Value) -> None:
    """Remove an Identity that only gives an output its name."""
    identity = output.producer()
    if identity is None or op(identity) != "Identity":
        return
    source = input_of(identity)
    origin = source.producer()
    if origin is not None and origin.graph is identity.graph and sole_reader(source) is identity:
        hand_on(output, source)
        remove(identity)


def _before_widening(output: ir.Value) -> ir.Value | None:
    """Return the float16 tensor of which an output is a Cast, if that tensor can be the output in its place."""
    cast = output.producer()
    if cast is None or op(cast) != "Cast":
        return None
    source = input_of(cast)
    is_made_here = source.producer() is not None and source.graph is cast.graph
    return source if source.dtype == _HALF and is_made_here and not source.is_graph_output() else None
