"""Follows the contents of tensors through a model, into the bodies of If, Loop and Scan and out again."""

from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from quantkit.graph.nodes import op, operator_of, subgraphs_of

Passes = Callable[[ir.Node], bool]


class Dataflow:
    """This links each node to those whose results it reads. A Shape reads no contents, and so has no source."""

    def __init__(self, model: ir.Model) -> None:
        self.nodes = list(model.graph.all_nodes())
        self.sources: dict[ir.Node, list[ir.Node]] = {node: [] for node in self.nodes}
        self.readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            if not operator_of(node).reads_shape_only:
                for value in node.inputs:
                    self._link(value.producer() if value else None, node)
            for body in subgraphs_of(node):
                for value in body.outputs:
                    self._link(value.producer(), node)
                # The first two inputs of a Loop's body are its counter and its condition.
                for value in body.inputs[2 if op(node) == "Loop" else 0 :]:
                    for reader in value.consumers():
                        self._link(node, reader)

    def downstream(self, starts: Iterable[ir.Node], passes: Passes = lambda node: True) -> set[ir.Node]:
        """Return these nodes, and all that their results reach through nodes for which `passes` holds."""
        return _reached(starts, self.readers, passes)

    def upstream(self, ends: Iterable[ir.Node], passes: Passes = lambda node: True) -> set[ir.Node]:
        """Return these nodes, and all whose results reach them through nodes for which `passes` holds."""
        return _reached(ends, self.sources, passes)

    def _link(self, source: ir.Node | None, reader: ir.Node) -> None:
        if source is not None:
            self.sources[reader].append(source)
            self.readers[source].append(reader)


def _reached(starts: Iterable[ir.Node], links: Mapping[ir.Node, list[ir.Node]], passes: Passes) -> set[ir.Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        for node in links[pending.pop()]:
            if node not in found and passes(node):
                found.add(node)
                pending.append(node)
    return found
