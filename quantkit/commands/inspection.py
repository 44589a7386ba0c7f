"""`quantkit inspect` describes a model, a calibration file or a recording."""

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
from quantkit.commands.tensorrt_verdict import with_tensorrt_verdict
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
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import LoadFailure
from quantkit.workloads.bundle import data_specs, open_bundle


def inspect(model: ModelSource | bytes, options: InspectOptions) -> CommandResult:
    """Describe whatever the path holds. A model that breaks the rules of --target counts as a missed gate."""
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
    outcome = InspectedFolder(bundle.label, bundle.size, parts) if bundle.folder else parts[0]
    broken = sum(len(part.violations) for part in parts)
    if not broken:
        return CommandResult(outcome)
    missed = (
        f"{bundle.label}: {counted(broken, 'violation')} of the rules of {target}. "
        f"Quantize the float model with --target {target}."
    )
    if any(part.engine and not part.engine.built for part in parts):
        missed += " If the builder objects to a shape, give those that the model runs on with --input-shape."
    return CommandResult(outcome, missed=missed)


def _describe_model(source: Source, target: Target | None, shapes: Shapes, runtime: Runtime) -> InspectedModel:
    """Gather one model's interface, operators, weights and costs, and check it against a target if one is given."""
    graph = source.model.graph
    bytes_by_type: Counter[str] = Counter()
    for value in graph.initializers.values():
        assert value.const_value is not None
        bytes_by_type[_type_name(value.const_value.dtype)] += value.const_value.nbytes
    countable = _without_einsums(source.model)
    specs = data_specs(source, shapes)
    costs = _costs(source, countable, specs, target or recorded_target(source.model), runtime)
    macs = None if costs.macs is None else {node.runs_as.name: node.macs or 0 for node in costs.nodes}
    violations = []
    if target:
        violations = [BrokenRule(broken.where, broken.text) for broken in check_target(source.model, target)]
        if target.runs_on_cpu_provider and costs.integer_kernels is None:
            violations += _refusal_to_load(source, runtime)
    report = InspectedModel(
        model=source.label,
        bytes=source.size,
        opset=opset_of(source.model),
        inputs=list(map(_port, graph.inputs)),
        outputs=list(map(_port, graph.outputs)),
        operators=dict(Counter(node.op_type for node in graph.all_nodes()).most_common()),
        parameters=_parameters(countable),
        bytes_by_type=dict(bytes_by_type.most_common()),
        quantkit_options=recorded_options(source.model) or None,
        costs=costs,
        target=target.name if target else None,
        violations=violations,
        device=offload(source.model, target, macs) if target else None,
    )
    return with_tensorrt_verdict(report, source, specs) if target and target.built_by_tensorrt else report


def _refusal_to_load(source: Source, runtime: Runtime) -> list[BrokenRule]:
    """Return ONNX Runtime's own objection, if it cannot load the model."""
    try:
        open_session(source.model, runtime, source.label)
    except LoadFailure as failure:
        return [BrokenRule(source.label, str(failure).removeprefix(f"{source.label}: "))]
    return []


def _without_einsums(model: ir.Model) -> ir.Model:
    """Rewrite each Einsum with weights as a MatMul, in a copy, so that its weights and MACs can be counted."""
    if any(op(node) == "Einsum" for node in model.graph.all_nodes()):
        model = model.clone()
        infer_shapes(model)
        weights_to_the_right(model)
    return model


def _type_name(dtype: ir.DataType | None) -> str:
    if dtype is None:
        return "other"
    return {"FLOAT": "float32", "DOUBLE": "float64"}.get(dtype.name, dtype.name.lower())


def _port(value: ir.Value) -> Port:
    shape = None if value.shape is None else [size if isinstance(size, int) else size.value for size in value.shape]
    return Port(name_of(value), _type_name(value.dtype), shape)


def _parameters(model: ir.Model) -> int:
    """Count weights and embedding tables, each once. Biases and scales are left out, since quantizing adds some."""
    counts = {product.weight: parameter_count(product) for product in find_products(model)}
    for node in model.graph.all_nodes():
        if op(node) != "Gather":
            continue
        table = constant_behind(input_of(node))[0]
        if table is not None and len(dims(table)) == 2 and min(dims(table)) > 1:
            counts[table] = math.prod(dims(table))
    return sum(counts.values())


def _costs(source: Source, countable: ir.Model, specs: Sequence[InputSpec], target: Target, runtime: Runtime) -> Costs:
    """Find each product's kernel, weights and MACs. What cannot be measured is left out, with a warning."""
    macs = None
    kernels = None
    shapes = None
    try:
        on_cpu = target.runs_on_cpu_provider
        kernels = kernel_census(source.model, source.label) if on_cpu else device_kernels(source.model, target)
        feed = generated_feed(specs)
        macs = count_macs(countable, feed, source.label, runtime)
        shapes = {name: array.shape for name, array in feed.items()}
    except QuantkitError as error:
        warn(f"{'MACs' if kernels is not None else 'Kernels and MACs'} are not counted: {error}")
    by_name = {entry.name: entry for entry in kernels or ()}
    nodes = []
    for product in users_products(countable):
        name = name_of(product.node)
        weighted = product.weight is not None
        reason = None if product.integer or weighted else Reason.NO_WEIGHTS.value
        runs_as = by_name.get(name) or Kernel(name, product.node.op_type, product.integer, None, reason)
        nodes.append(NodeCost(runs_as, weighted, parameter_count(product), macs[name] if macs else None))
    total = None if macs is None else sum(macs.values())
    return Costs(total, shapes, None if kernels is None else integer_share(kernels), nodes, target.name)
