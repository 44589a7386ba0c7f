"""quantkit inspect"""

import math
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import onnx_ir as ir

from quantkit.backend.plan.checker import check_target
from quantkit.backend.plan.offload import device_kernels, offload
from quantkit.backend.plan.precision import Reason
from quantkit.backend.plan.targets import TARGETS, Target
from quantkit.calibration.file import is_calibration_file, read_calibration
from quantkit.commands.calibrate import describe
from quantkit.commands.record import describe_recording
from quantkit.commands.result import CommandResult
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.types import InputSpec
from quantkit.data.generated import generated_feed
from quantkit.data.recording import is_recording
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.export.provenance import recorded_options, recorded_target
from quantkit.graph.costs import count_macs
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import dims, input_of, name_of, op, opset_of
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.weighted import constant_behind, find_products, parameter_count, users_products
from quantkit.options.catalog import InspectOptions, Shapes
from quantkit.options.declaration import flag_of, warn_of_no_effect
from quantkit.passes.prepare.products import weights_to_the_right
from quantkit.report.calibrations import InspectedCalibration
from quantkit.report.figures import counted
from quantkit.report.models import BrokenRule, Costs, InspectedFolder, InspectedModel, Kernel, NodeCost, Port
from quantkit.runtime.providers import Runtime
from quantkit.workloads.bundle import data_specs, open_bundle


def inspect(model: ModelSource | bytes, options: InspectOptions) -> CommandResult:
    if isinstance(model, str | PathLike) and is_recording(Path(model)):
        warn_of_no_effect(options, "this is a recording, and no model")
        return CommandResult(describe_recording(Path(model)))
    if isinstance(model, bytes) or (isinstance(model, str | PathLike) and is_calibration_file(Path(model))):
        if options:
            raise UsageError(f"{flag_of(next(iter(options)))} is for models, and this is a calibration file.")
        calibration = read_calibration(model if isinstance(model, bytes) else Path(model))
        ranges = {name: stats.extremes for name, stats in calibration.statistics.items()}
        return CommandResult(InspectedCalibration(describe(calibration), ranges))
    bundle = open_bundle(model)
    target = options.get("target")
    shapes = options.get("input_shape", {})
    runtime = Runtime(threads=options.get("threads"))
    parts = [
        _describe_model(source, TARGETS[target] if target else None, shapes, runtime)
        for source in bundle.parts.values()
    ]
    broken = sum(len(part.violations) for part in parts)
    missed = (
        f"{bundle.label}: {counted(broken, 'violation')} of the rules of {target}. "
        f"Quantize the float model with --target {target}."
    )
    return CommandResult(
        InspectedFolder(bundle.label, bundle.size, parts) if bundle.folder else parts[0],
        missed=missed if broken else None,
    )


def _describe_model(source: Source, target: Target | None, shapes: Shapes, runtime: Runtime) -> InspectedModel:
    graph = source.model.graph
    bytes_by_type: Counter[str] = Counter()
    for value in graph.initializers.values():
        assert value.const_value is not None
        bytes_by_type[_type_name(value.const_value.dtype)] += value.const_value.nbytes
    plain = _without_einsums(source.model)
    costs = _costs(source, plain, data_specs(source, shapes), target or recorded_target(source.model), runtime)
    macs = None if costs.macs is None else {node.runs_as.name: node.macs or 0 for node in costs.nodes}
    return InspectedModel(
        source.label,
        source.size,
        opset_of(source.model),
        list(map(_interface, graph.inputs)),
        list(map(_interface, graph.outputs)),
        dict(Counter(node.op_type for node in graph.all_nodes()).most_common()),
        _parameters(plain),
        dict(bytes_by_type.most_common()),
        recorded_options(source.model) or None,
        costs,
        target.name if target else None,
        [BrokenRule(each.where, each.text) for each in check_target(source.model, target)] if target else [],
        offload(source.model, target, macs) if target else None,
    )


def _without_einsums(model: ir.Model) -> ir.Model:
    """To be counted, an Einsum with weights is written as the MatMul that it is."""
    if any(op(node) == "Einsum" for node in model.graph.all_nodes()):
        infer_shapes(model := model.clone())
        weights_to_the_right(model)
    return model


def _type_name(dtype: ir.DataType | None) -> str:
    return "other" if dtype is None else {"FLOAT": "float32", "DOUBLE": "float64"}.get(dtype.name, dtype.name.lower())


def _interface(value: ir.Value) -> Port:
    shape = None if value.shape is None else [size if isinstance(size, int) else size.value for size in value.shape]
    return Port(name_of(value), _type_name(value.dtype), shape)


def _parameters(model: ir.Model) -> int:
    """Weights and embedding tables, each once. Biases and scales are left out, since quantizing adds some."""
    counts = {product.weight: parameter_count(product) for product in find_products(model)}
    tables = (constant_behind(input_of(node))[0] for node in model.graph.all_nodes() if op(node) == "Gather")
    counts |= {
        table: math.prod(dims(table))
        for table in tables
        if table is not None and len(dims(table)) == 2 and min(dims(table)) > 1
    }
    return sum(counts.values())


def _costs(source: Source, plain: ir.Model, specs: Sequence[InputSpec], target: Target, runtime: Runtime) -> Costs:
    macs, kernels, shapes = None, None, None
    try:
        on_cpu = target.runs_on_cpu_provider
        kernels = kernel_census(source.model, source.label) if on_cpu else device_kernels(source.model, target)
        feed = generated_feed(specs)
        macs, shapes = (
            count_macs(plain, feed, source.label, runtime),
            {name: array.shape for name, array in feed.items()},
        )
    except QuantkitError as error:
        warn(f"{'MACs' if kernels is not None else 'Kernels and MACs'} are not counted: {error}")
    by_name = {entry.name: entry for entry in kernels or ()}
    nodes = []
    for product in users_products(plain):
        name, weighted = name_of(product.node), product.weight is not None
        reason = None if product.integer or weighted else Reason.NO_WEIGHTS.value
        runs_as = by_name.get(name) or Kernel(name, product.node.op_type, product.integer, None, reason)
        nodes.append(NodeCost(runs_as, weighted, parameter_count(product), macs[name] if macs else None))
    total = None if macs is None else sum(macs.values())
    return Costs(total, shapes, None if kernels is None else integer_share(kernels), nodes, target.name)
