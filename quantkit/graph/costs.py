"""Multiply-accumulates by node, from the shapes of a real run: inference cannot see through every operator."""

import onnx_ir as ir

from quantkit.core.types import Feed
from quantkit.graph.editor import Editor
from quantkit.graph.nodes import input_of, name_of
from quantkit.graph.taps import Taps
from quantkit.graph.weighted import find_products, macs
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings


def count_macs(model: ir.Model, feed: Feed, label: str) -> dict[str, int]:
    model = model.clone()
    editor, products = Editor(model), find_products(model)
    watched = {}
    for product in products:
        node = product.node
        assert node.graph is not None
        values = input_of(node), input_of(node, product.slot), next(value for value in node.outputs if value.name)
        watched[product.node] = [name_of(editor.before(node.graph, "Shape", [value], "shape")) for value in values]
    names = [name for trio in watched.values() for name in trio]
    seen = Taps(model, names, Runtime(), label, Settings("none", arena=False)).run(feed)
    counts = {}
    for product in products:
        runs = zip(*(seen[name] for name in watched[product.node]), strict=True)
        counts[name_of(product.node)] = sum(macs(product, *(tuple(map(int, shape)) for shape in run)) for run in runs)
    return counts
