"""This module opens a model so that its outputs can be compared with another's."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.targets import Target
from quantkit.core.events import note
from quantkit.core.types import Feed, Outputs, Runner
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.float16 import computes_in_float16, with_float16_rounding
from quantkit.graph.editor import Editor
from quantkit.graph.lengths import length_roundings, without_noise
from quantkit.graph.nodes import dims, input_of, is_random, name_of, op, operator_of, optional_input
from quantkit.graph.operators import microsoft
from quantkit.graph.weighted import find_products
from quantkit.runtime.models import kernels_saturate, open_session
from quantkit.runtime.providers import CPU, Runtime
from quantkit.runtime.session import SIMULATED, UNSATURATED, RuntimeFailure, Settings

QUANTIZED_LABEL = "the quantized model"
# Kernels on int8 activations do not saturate, and the runtime's exact mode cannot load them.
_SIGNED = ir.DataType.INT8
# Kernels that differ only in float rounding agree to a higher SQNR than this.
_SAME_KERNELS_DB = 60
# These are inputs of MatMulIntegerToFloat.
_WEIGHT_SCALE_SLOT = 3
_WEIGHT_ZERO_POINT_SLOT = 5


class _Seeded:
    """This runner makes a model draw the same random numbers in every run, and in its quantized twin."""

    def __init__(self, model: ir.Model, open_model: Callable[[ir.Model], Runner]) -> None:
        self._model = model.clone()
        self._open = open_model
        random_nodes = [node for node in self._model.graph.all_nodes() if operator_of(node).is_random]
        # Seeds go by name, since quantizing may change the order of the nodes.
        for seed, node in enumerate(sorted(random_nodes, key=name_of), 1):
            node.attributes.add(ir.AttrFloat32("seed", float(seed)))
        self.plain = self._open(self._model)

    def run(self, feed: Feed) -> dict[str, Any]:
        # A generator is seeded only when its session starts.
        return self._open(self._model).run(feed)


def open_runner(model: ir.Model, runtime: Runtime, label: str, settings: Settings | None = None) -> Runner:
    """Open a model so that it gives the same outputs in every run, even if it draws random numbers."""
    open_model = partial(open_session, runtime=runtime, label=label, settings=settings)
    if is_random(model) and length_roundings(model):
        # Once a length differs, the same numbers would fall on other frames.
        model = without_noise(model)
    return _Seeded(model, open_model) if is_random(model) else open_model(model)


def unseeded(runner: Runner) -> Runner:
    """Return a runner that keeps one session open, since a timing must not count the opening of one."""
    return runner.plain if isinstance(runner, _Seeded) else runner


def is_simulated(target: Target, runtime: Runtime, in_float16: bool) -> bool:
    """Return whether the target's model must be simulated, because this CPU would not run it faithfully."""
    return runtime.provider == CPU and (in_float16 or not (target.runs_on_cpu_provider and fits_this_cpu(target)))


def fits_this_cpu(target: Target) -> bool:
    """Return whether the target's weights are safe from saturation in this CPU's integer kernels."""
    return target.weight_limit != "full" or not kernels_saturate()


def open_quantized(model: ir.Model, target: Target, runtime: Runtime, label: str = QUANTIZED_LABEL) -> Runner:
    """Open a quantized model. A simulated one runs its Q/DQ in float, and no kernel that could saturate.

    On the CPU, its float16 tensors are rounded as a GPU rounds them.
    """
    in_float16 = computes_in_float16(model)
    if not is_simulated(target, runtime, in_float16):
        return open_runner(model, runtime, label)
    types = _kernel_input_types(model)
    can_saturate = bool(types) and _SIGNED not in types
    config = SIMULATED
    if can_saturate:
        config = SIMULATED | UNSATURATED
        model = _with_weight_zero_points(model)
    if in_float16:
        return open_runner(with_float16_rounding(model), runtime, label, Settings("none", config))
    return open_runner(model, runtime, label, Settings(config=config))


def _with_weight_zero_points(model: ir.Model) -> ir.Model:
    """Return the model, or a copy of it, in which each MatMulIntegerToFloat states its signed weights' zero point.

    ONNX Runtime 1.24 leaves a node whose zero point is an empty input on the kernels that saturate.
    """
    if not any(map(_lacks_weight_zero_point, model.graph.all_nodes())):
        return model
    copy = model.clone()
    editor = Editor(copy)
    for node in filter(_lacks_weight_zero_point, copy.graph.all_nodes()):
        zeros = np.zeros(dims(input_of(node, _WEIGHT_SCALE_SLOT)), np.int8)
        editor.set_input(node, _WEIGHT_ZERO_POINT_SLOT, zeros, "weight_zero_point")
    return copy


def _lacks_weight_zero_point(node: ir.Node) -> bool:
    has_signed_weights = op(node) == microsoft("MatMulIntegerToFloat") and input_of(node, 1).dtype == _SIGNED
    return has_signed_weights and optional_input(node, _WEIGHT_ZERO_POINT_SLOT) is None


def _kernel_input_types(model: ir.Model) -> set[ir.DataType | None]:
    return {input_of(product.node).dtype for product in find_products(model) if product.integer}


def can_show_saturation(models: Iterable[ir.Model], runtime: Runtime) -> bool:
    """Return whether running these models here would show it if their kernels saturated."""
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

    def open_exact(name: str) -> Runner:
        return open_runner(_with_weight_zero_points(models[name]), runtime, QUANTIZED_LABEL, settings)

    try:
        exact = assemble(open_exact).run(feed)
    except RuntimeFailure:
        note(
            "The runtime cannot load shared weights with its exact kernels, "
            "so saturation is ruled out by the weights' values alone."
        )
        return False
    for name, output in outputs.items():
        if isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.shape == exact[name].shape:
            finite = np.isfinite(output) & np.isfinite(exact[name])
            usual = output[finite].astype(np.float64)
            signal = np.square(usual).sum()
            noise = np.square(usual - exact[name][finite]).sum()
            if decibels(signal, noise) < _SAME_KERNELS_DB:
                return True
    return False
