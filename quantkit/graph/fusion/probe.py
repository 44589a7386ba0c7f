"""What a model's tensors were in a few small runs, and what any piece of it computes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, Feed
from quantkit.graph.editor import Editor
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import (
    array_of,
    dims,
    input_specs,
    is_constant,
    is_float,
    name_of,
    op,
    operator_of,
    scalar_of,
    subgraphs_of,
)
from quantkit.graph.operators import Family
from quantkit.graph.segments import segment
from quantkit.graph.taps import Taps
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure, Settings

# A size in each of the runs that computed a tensor.
Signature = tuple[int, ...]


class NoMatch(Exception):
    """A piece of the graph is not what it looked like, and stays as it is."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatch


def count_matches(model: ir.Model, op_type: str, fuse: Callable[[ir.Node], None]) -> int:
    """Tries a fusion at each node of a type. It edits nothing until it has matched."""
    count = 0
    for node in [node for node in model.graph.all_nodes() if op(node) == op_type]:
        with suppress(NoMatch):
            fuse(node)
            count += 1
    return count


class Probe:
    """Of data, which flows from the float inputs and the layers, only shapes are kept. The rest is small: sizes,
    masks and positions. Tensors go by name, so a probe holds for every copy of its model.
    """

    def __init__(self, model: ir.Model, feeds: Sequence[Feed], runtime: Runtime, label: str) -> None:
        self._data = _data_names(model)
        self._feeds = feeds
        watched = model.clone()
        editor = Editor(watched)
        shape_names, value_names = {}, []
        for value in [each for node in watched.graph.all_nodes() for each in node.outputs if _can_be_read(each)]:
            assert isinstance(value.graph, ir.Graph)
            if value.name in self._data:
                shape_names[name_of(value)] = name_of(editor.before(value.graph, "Shape", [value], "probed"))
            else:
                value_names.append(name_of(value))
        outputs = [name_of(value) for value in model.graph.outputs]
        taps = Taps(watched, [*shape_names.values(), *value_names], runtime, label, Settings("none", arena=False))
        self._shapes: list[dict[str, tuple[int, ...]]] = []
        self._values: list[Feed] = []
        for feed in feeds:
            # What a loop computes many times has no one shape, and is left out.
            seen = {name: arrays[0] for name, arrays in taps.run(feed).items() if len(arrays) == 1}
            self._values.append({name: seen[name] for name in value_names if name in seen} | feed)
            shapes = {name: tuple(map(int, seen[tap])) for name, tap in shape_names.items() if tap in seen}
            self._shapes.append(shapes | {name: array.shape for name, array in self._values[-1].items()})
        self.run_original = partial(taps.outputs, names=outputs)
        # Whether every free dimension of the inputs took several sizes, so that a size that stayed is fixed.
        self.is_exhaustive = all(
            size is not None or len({feed[spec.name].shape[axis] for feed in feeds}) > 1
            for spec in input_specs(model)
            for axis, size in enumerate(spec.shape or ())
        )

    def is_data(self, value: ir.Value | None) -> bool:
        return value is not None and value.name in self._data

    def runs_of(self, value: ir.Value) -> list[int]:
        """The runs that computed it. In an If, only some do."""
        runs = [run for run, shapes in enumerate(self._shapes) if value.name in shapes]
        require(runs)
        return runs

    def shape(self, value: ir.Value, run: int) -> tuple[int, ...]:
        if is_constant(value):
            return dims(value)
        require(value.name in self._shapes[run])
        return self._shapes[run][name_of(value)]

    def signature(self, value: ir.Value, axis: int, runs: Sequence[int]) -> Signature:
        return tuple(self.shape(value, run)[axis] for run in runs)

    def array(self, value: ir.Value, run: int) -> Array:
        if is_constant(value):
            return array_of(value)
        require(value.name in self._values[run])
        # What leaves a subgraph does so as floats.
        return self._values[run][name_of(value)].astype((value.dtype or ir.DataType.INT64).numpy())

    def number(self, value: ir.Value | None) -> float | None:
        """Its value, if it is one number that is the same for every input."""
        if value is None or is_constant(value):
            return scalar_of(value)
        seen = [values[name_of(value)] for values in self._values if value.name in values]
        is_fixed = self.is_exhaustive and all(each.size == 1 and each == seen[0] for each in seen)
        return float(seen[0].item()) if seen and is_fixed and not self._depends_on_contents(value) else None

    def _depends_on_contents(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None:
            return not is_constant(value)
        return not operator_of(node).reads_shape_only and any(map(self._depends_on_contents, filter(None, node.inputs)))

    def replay(self, model: ir.Model, nodes: Sequence[ir.Node], result: ir.Value, run: int) -> Callable[..., Array]:
        """These nodes as a function. It takes some of their inputs, and the others are as they were in that run."""
        piece = segment(model, nodes, [result])
        inputs = {name_of(value) for value in piece.graph.inputs if not is_constant(value)}
        read = {value for node in nodes for value in node.inputs if value is not None and value.name in inputs}
        known = {name_of(value): self.array(value, run) for value in read if not self.is_data(value)}
        for value in piece.graph.inputs:
            dtype = known[name_of(value)].dtype if value.name in known else np.dtype(np.float32)
            value.type = value.type or ir.TensorType(ir.DataType.from_numpy(dtype))

        def compute(given: Mapping[ir.Value, Array]) -> Array:
            feed = known | {name_of(value): np.ascontiguousarray(array, np.float32) for value, array in given.items()}
            try:
                found: Array = session().run(feed)[name_of(result)]
            except RuntimeFailure as error:
                raise NoMatch from error
            return found

        session = cache(partial(open_session, piece, Runtime(threads=1), "a piece", Settings("none", arena=False)))
        return compute


def _can_be_read(value: ir.Value) -> bool:
    is_tensor = value.type is None or isinstance(value.type, ir.TensorType)
    return bool(value.name) and is_tensor and "Sequence" not in op(value.producer())


def _data_names(model: ir.Model) -> set[str]:
    layers = find_layers(model)
    data = {value for value in model.graph.inputs if is_float(value) and "mask" not in name_of(value)}
    for node in model.graph.all_nodes():
        layer = layers.get(node)
        projects = layer is not None and layer.family is not Family.TABLE and layer.weight.columns > 1
        if (
            projects
            or subgraphs_of(node)
            or (not operator_of(node).reads_shape_only and not data.isdisjoint(node.inputs))
        ):
            data.update(node.outputs)
    return {name_of(value) for value in data}
