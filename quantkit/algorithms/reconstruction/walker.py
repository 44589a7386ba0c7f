"""Running a graph a piece at a time over all the samples, so that each layer can be changed before it runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from quantkit.core.types import Feed
from quantkit.graph.nodes import default_feed, is_constant, name_of
from quantkit.graph.segments import reads, segment
from quantkit.numerics.parallel import ordered_map, usable_cores
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import SIMULATED, Settings


class Walker:
    """Holds, for each sample, only the tensors that nodes which have not run yet will read."""

    def __init__(self, model: ir.Model, feeds: Sequence[Feed], runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        self._position = {node: index for index, node in enumerate(model.graph)}
        self._waiting = Counter(name_of(value) for node in model.graph for value in set(reads(node)))
        self._held: list[dict[str, Any]] = [default_feed(model) | feed for feed in feeds]
        self._done: set[ir.Node] = set()
        self.peak_bytes = 0

    def fetch(self, value: ir.Value) -> list[Any]:
        """The value in each sample, after running whatever it still needs."""
        nodes, pending = set(), [value]
        while pending:
            producer = pending.pop().producer()
            if producer is not None and producer not in self._done and producer not in nodes:
                nodes.add(producer)
                pending.extend(reads(producer))
        if nodes:
            # Shapes are taken at once, so that no large tensor is held for their sake alone.
            nodes |= {
                reader
                for node in nodes
                for output in node.outputs
                for reader in output.consumers()
                if reader.op_type == "Shape" and reader in self._position
            }
            self._run(sorted(nodes, key=self._position.__getitem__), value)
        return [held[name_of(value)] for held in self._held]

    def _run(self, nodes: list[ir.Node], wanted: ir.Value) -> None:
        self._done.update(nodes)
        self._waiting.subtract(name_of(value) for node in nodes for value in set(reads(node)))
        outputs = [
            value for node in nodes for value in node.outputs if value is wanted or self._waiting[name_of(value)] > 0
        ]
        types = {
            name: ir.TensorType(ir.DataType.from_numpy(array.dtype))
            for name, array in self._held[0].items()
            if hasattr(array, "dtype")
        }
        piece = segment(self._model, nodes, outputs, types)
        inputs = [name_of(value) for value in piece.graph.inputs if not is_constant(value)]
        cores = self._runtime.threads or usable_cores()
        settings = Settings("none", SIMULATED, arena=False)
        session = open_session(piece, replace(self._runtime, threads=1), "a part of the model", settings)

        def advance(held: dict[str, Any]) -> None:
            results = session.run({name: held[name] for name in inputs})
            for name in [name for name in held if self._waiting[name] <= 0]:
                del held[name]
            held.update(results)

        for _ in ordered_map(advance, self._held, min(cores, 8)):
            pass
        self.peak_bytes = max(self.peak_bytes, sum(getattr(array, "nbytes", 0) for array in self._held[0].values()))
