"""Multiply-accumulates by node, from the shapes of a real run: inference cannot see through every operator."""

from collections.abc import Sequence

import onnx_ir as ir

from quantkit.core.types import Feed
from quantkit.graph.editor import Editor
from quantkit.graph.nodes import all_values, input_of, is_constant, name_of
from quantkit.graph.taps import Taps
from quantkit.graph.weighted import find_products, macs
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings


def count_elements(model: ir.Model, values: Sequence[ir.Value], feed: Feed, label: str) -> dict[str, int]:
    """How many numbers each of these tensors holds in one run."""
    model = model.clone()
    editor, twins = Editor(model), {name_of(value): value for value in all_values(model)}
    sizes = {}
    for value in (twins[name_of(each)] for each in values):
        graph = model.graph if is_constant(value) else value.graph
        assert isinstance(graph, ir.Graph)
        sizes[name_of(value)] = name_of(editor.before(graph, "Size", [value], "size"))
    seen = Taps(model, sizes.values(), Runtime(), label, Settings("none", arena=False)).run(feed)
    return {name: int(sum(seen[size])) for name, size in sizes.items()}


def count_macs(model: ir.Model, feed: Feed, label: str, runtime: Runtime) -> dict[str, int]:
    model = model.clone()
    editor, products = Editor(model), find_products(model)
    watched = {}
    for product in products:
        node = product.node
        assert node.graph is not None
        values = input_of(node), input_of(node, product.slot), next(value for value in node.outputs if value.name)
        watched[product.node] = [name_of(editor.before(node.graph, "Shape", [value], "shape")) for value in values]
    names = [name for trio in watched.values() for name in trio]
    seen = Taps(model, names, runtime, label, Settings("none", arena=False)).run(feed)
    counts = {}
    for product in products:
        runs = zip(*(seen[name] for name in watched[product.node]), strict=True)
        counts[name_of(product.node)] = sum(macs(product, *(tuple(map(int, shape)) for shape in run)) for run in runs)
    return counts
