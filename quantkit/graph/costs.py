"""Measures tensor sizes and multiply-accumulates in a real run, since shape inference misses some operators."""

from collections.abc import Sequence
from itertools import chain

import onnx_ir as ir

from quantkit.core.types import Feed
from quantkit.graph.editor import Editor
from quantkit.graph.nodes import all_values, input_of, is_constant, name_of
from quantkit.graph.taps import Taps
from quantkit.graph.weighted import find_products, macs
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings


def count_elements(model: ir.Model, values: Sequence[ir.Value], feed: Feed, label: str) -> dict[str, int]:
    """Return how many elements each tensor holds in one run, summed over the iterations of any loop."""
    model = model.clone()
    editor = Editor(model)
    cloned_values = {name_of(value): value for value in all_values(model)}
    size_names = {}
    for original in values:
        value = cloned_values[name_of(original)]
        graph = model.graph if is_constant(value) else value.graph
        assert isinstance(graph, ir.Graph)
        size_names[name_of(value)] = name_of(editor.before(graph, "Size", [value], "size"))
    observed = Taps(model, size_names.values(), Runtime(), label, Settings("none", arena=False)).run(feed)
    return {name: int(sum(observed[size_name])) for name, size_name in size_names.items()}


def count_macs(model: ir.Model, feed: Feed, label: str, runtime: Runtime) -> dict[str, int]:
    """Return the multiply-accumulates of each matrix or convolution node in one run, by the node's name."""
    model = model.clone()
    editor = Editor(model)
    products = find_products(model)
    shape_names = {}
    for product in products:
        node = product.node
        assert node.graph is not None
        output = next(value for value in node.outputs if value.name)
        tensors = (input_of(node), input_of(node, product.slot), output)
        shape_names[node] = [name_of(editor.before(node.graph, "Shape", [value], "shape")) for value in tensors]
    tapped = chain.from_iterable(shape_names.values())
    observed = Taps(model, tapped, runtime, label, Settings("none", arena=False)).run(feed)
    counts = {}
    for product in products:
        sources, weights, outputs = (observed[name] for name in shape_names[product.node])
        total = 0
        # A node in a loop runs once for each iteration.
        for source, weight, result in zip(sources, weights, outputs, strict=True):
            total += macs(product, tuple(source.tolist()), tuple(weight.tolist()), tuple(result.tolist()))
        counts[name_of(product.node)] = total
    return counts
