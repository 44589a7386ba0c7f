"""Opening a model to be judged."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.targets import Target
from quantkit.core.events import note
from quantkit.core.types import Feed, Outputs, Runner
from quantkit.graph.lengths import length_roundings, without_noise
from quantkit.graph.nodes import input_of, is_random, name_of, operator_of
from quantkit.graph.weighted import find_products
from quantkit.runtime.models import kernels_saturate, open_session
from quantkit.runtime.providers import CPU, Runtime
from quantkit.runtime.session import SIMULATED, UNSATURATED, RuntimeFailure, Settings

QUANTIZED_LABEL = "the quantized model"
# Kernels on int8 activations do not saturate, and the runtime's exact mode cannot load them.
_SIGNED = ir.DataType.INT8


class _Seeded:
    """A model that draws random numbers, made to draw the same ones in every run and in its quantized twin."""

    def __init__(self, model: ir.Model, open_model: Callable[[ir.Model], Runner]) -> None:
        self._model, self._open = model.clone(), open_model
        drawing = sorted((node for node in self._model.graph.all_nodes() if operator_of(node).is_random), key=name_of)
        for seed, node in enumerate(drawing, 1):
            node.attributes.add(ir.AttrFloat32("seed", float(seed)))
        self.plain = self._open(self._model)

    def run(self, feed: Feed) -> dict[str, Any]:
        # A generator is seeded only when its session starts.
        return self._open(self._model).run(feed)


def open_runner(model: ir.Model, runtime: Runtime, label: str, settings: Settings | None = None) -> Runner:
    open_model = partial(open_session, runtime=runtime, label=label, settings=settings)
    if is_random(model) and length_roundings(model):
        # Once a length differs, the same numbers would fall on other frames.
        model = without_noise(model)
    return _Seeded(model, open_model) if is_random(model) else open_model(model)


def unseeded(runner: Runner) -> Runner:
    """For timing, which must not count the opening of a session."""
    return runner.plain if isinstance(runner, _Seeded) else runner


def is_simulated(target: Target, runtime: Runtime) -> bool:
    return runtime.provider == CPU and not (target.runs_on_cpu_provider and fits_this_cpu(target))


def fits_this_cpu(target: Target) -> bool:
    return target.weight_limit != "full" or not kernels_saturate()


def open_quantized(model: ir.Model, target: Target, runtime: Runtime, label: str = QUANTIZED_LABEL) -> Runner:
    """Another target's model is run with its Q/DQ in float, and with no kernel that could saturate here."""
    if not is_simulated(target, runtime):
        return open_runner(model, runtime, label)
    types = _kernel_input_types(model)
    can_saturate = bool(types) and _SIGNED not in types
    return open_runner(model, runtime, label, Settings(config=SIMULATED | (UNSATURATED if can_saturate else {})))


def _kernel_input_types(model: ir.Model) -> set[ir.DataType | None]:
    return {input_of(each.node).dtype for each in find_products(model) if each.integer}


def can_show_saturation(models: Iterable[ir.Model], runtime: Runtime) -> bool:
    is_unsigned = all(_SIGNED not in _kernel_input_types(model) for model in models)
    return runtime.provider == CPU and kernels_saturate() and is_unsigned


def saturates(
    models: Mapping[str, ir.Model],
    assemble: Callable[[Callable[[str], Runner]], Runner],
    outputs: Outputs,
    feed: Feed,
    runtime: Runtime,
) -> bool:
    """Return whether kernels that cannot saturate give other outputs than these, which the usual ones gave."""
    settings = Settings(config=UNSATURATED)
    try:
        exact = assemble(lambda name: open_runner(models[name], runtime, QUANTIZED_LABEL, settings)).run(feed)
    except RuntimeFailure:
        note(
            "The runtime cannot load shared weights with its exact kernels, "
            "so saturation is ruled out by the weights' values alone."
        )
        return False
    for name, output in outputs.items():
        if isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.shape == exact[name].shape:
            finite = np.isfinite(output) & np.isfinite(exact[name])
            fast, slow = output[finite].astype(np.float64), exact[name][finite]
            if np.square(fast - slow).sum() > 1e-6 * np.square(fast).sum():
                return True
    return False
