"""A graph is run a segment at a time over all the samples, so that each layer can be changed before it runs."""

from collections import Counter
from collections.abc import Iterable, Sequence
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

# Each sample that is running holds all of a segment's intermediate tensors, so this bounds the memory.
_MOST_PARALLEL_SAMPLES = 8


class LayerwiseRunner:
    """The runner holds, for each sample, only the tensors that nodes which have not run yet will read."""

    def __init__(self, model: ir.Model, feeds: Sequence[Feed], runtime: Runtime) -> None:
        self._model = model
        self._runtime = runtime
        self._position = {node: index for index, node in enumerate(model.graph)}
        # For each tensor's name, this many of its readers have not run yet.
        self._waiting_readers = _count_readers(model.graph)
        self._held: list[dict[str, Any]] = [default_feed(model) | feed for feed in feeds]
        self._done: set[ir.Node] = set()
        # The most that the first sample's tensors have taken between two segments.
        self.peak_bytes = 0

    def fetch(self, value: ir.Value) -> list[Any]:
        """Return the value in each sample, after running whatever it still needs."""
        if nodes := self._nodes_needed_for(value):
            # Shapes are taken at once, so that no large tensor is held for their sake alone.
            nodes |= self._shape_readers(nodes)
            self._run(sorted(nodes, key=self._position.__getitem__), value)
        return [tensors[name_of(value)] for tensors in self._held]

    def _nodes_needed_for(self, value: ir.Value) -> set[ir.Node]:
        """Return the nodes upstream of a value that have not run yet."""
        nodes = set()
        pending = [value]
        while pending:
            producer = pending.pop().producer()
            if producer is not None and producer not in self._done and producer not in nodes:
                nodes.add(producer)
                pending.extend(reads(producer))
        return nodes

    def _shape_readers(self, nodes: set[ir.Node]) -> set[ir.Node]:
        """Return the main graph's Shape nodes that read an output of these nodes."""
        found: set[ir.Node] = set()
        for node in nodes:
            for output in node.outputs:
                found.update(reader for reader in output.consumers() if reader.op_type == "Shape")
        return {reader for reader in found if reader in self._position}

    def _run(self, nodes: list[ir.Node], wanted: ir.Value) -> None:
        """Run these nodes on every sample. Keep `wanted` and whatever later nodes read, and free the rest."""
        self._done.update(nodes)
        self._waiting_readers.subtract(_count_readers(nodes))
        outputs = []
        for node in nodes:
            outputs += [value for value in node.outputs if value is wanted or self._waiting_readers[name_of(value)] > 0]
        input_types = {
            name: ir.TensorType(ir.DataType.from_numpy(array.dtype))
            for name, array in self._held[0].items()
            if hasattr(array, "dtype")
        }
        model = segment(self._model, nodes, outputs, input_types)
        inputs = [name_of(value) for value in model.graph.inputs if not is_constant(value)]
        # The samples run in parallel, so each gets one thread.
        cores = self._runtime.threads or usable_cores()
        settings = Settings("none", SIMULATED, arena=False)
        session = open_session(model, replace(self._runtime, threads=1), "a part of the model", settings)

        def advance(tensors: dict[str, Any]) -> None:
            results = session.run({name: tensors[name] for name in inputs})
            for name in list(tensors):
                if self._waiting_readers[name] <= 0:
                    del tensors[name]
            tensors.update(results)

        for _ in ordered_map(advance, self._held, min(cores, _MOST_PARALLEL_SAMPLES)):
            pass
        held_bytes = sum(getattr(array, "nbytes", 0) for array in self._held[0].values())
        self.peak_bytes = max(self.peak_bytes, held_bytes)


def _count_readers(nodes: Iterable[ir.Node]) -> Counter[str]:
    """Count, for each tensor's name, how many of these nodes read it."""
    counts: Counter[str] = Counter()
    for node in nodes:
        counts.update(name_of(value) for value in set(reads(node)))
    return counts
