"""The steps that static and dynamic quantization share, from opening the model to writing the checked result."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantkit.api.command import Result
from quantkit.api.inputs import data_specs, load_for, runtime_of
from quantkit.api.verify import (
    UNGATED_SAMPLES,
    Reference,
    check_saturation,
    gate_failures,
    gate_results,
    is_gated,
    is_simulated,
    open_quantized,
    require_task,
    signs_of_ruin,
)
from quantkit.core.errors import GateError, QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.core.options import QuantizeOptions, StrPath
from quantkit.core.types import Report
from quantkit.core.wording import counted
from quantkit.data.dataset import Dataset
from quantkit.data.generated import generated_samples
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import name_of, op, opset_of
from quantkit.graph.prepare import prepared
from quantkit.graph.save import save, saved_size
from quantkit.graph.simplify import simplify
from quantkit.graph.weighted import find_products
from quantkit.measure.comparison import Comparison
from quantkit.measure.kernels import integer_share, kernel_census
from quantkit.plan.checker import check_target
from quantkit.plan.placement import make_plan
from quantkit.plan.plan import Plan
from quantkit.plan.scheme import Scheme
from quantkit.plan.selection import Selection
from quantkit.plan.targets import TARGETS
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure

_SMOKE_SAMPLES = 2
_KNOWN_TYPES = {"Gather", "LSTM", "GRU", "RNN", "Attention"}.union(
    *(each.weighted_ops | each.other_ops for each in TARGETS.values())
)


@dataclass(frozen=True)
class Job:
    source: Source
    # The float model that plans are made on.
    base: ir.Model
    scheme: Scheme
    selection: Selection
    runtime: Runtime
    destination: Path | None
    options: QuantizeOptions


def open_job(model: ModelSource, output: StrPath | None, scheme: Scheme, options: QuantizeOptions) -> Job:
    runtime = runtime_of(options)
    output = None if options.get("dry_run") else output
    source, destination = load_for(output, model, options)
    if scheme.target.static_shapes:
        options = {**options, "input_shape": _static_shapes(source, options, scheme)}
    base = prepared(source.model, scheme.opset, options["input_shape"] if scheme.target.static_shapes else None)
    if opset_of(base) < scheme.opset:
        raise QuantkitError(
            f"{source.label}: needs opset {scheme.opset} to be quantized, and cannot be converted. "
            "Export it with that opset or newer."
        )
    simplify(base)
    selection = Selection.of(options)
    selection.verify(base, source.node_names, _KNOWN_TYPES)
    nodes = list(base.graph.all_nodes())
    if blocked := next((node for node in nodes if node.op_type.startswith(scheme.target.forbidden_ops)), None):
        raise QuantkitError(
            f"{source.label}: has a {blocked.op_type} node ({blocked.name!r}), which the {scheme.target.name} target "
            "cannot run. Export the model without it, or use --target cpu."
        )
    already = any(each.is_quantized for each in find_products(base)) or any("Quantize" in op(node) for node in nodes)
    if already and not make_plan(base, scheme, Selection()).layers:
        raise QuantkitError(f"{source.label}: is already quantized, and has no float layer left. Pass the float model.")
    return Job(source, base, scheme, selection, runtime, destination, options)


def _static_shapes(source: Source, options: QuantizeOptions, scheme: Scheme) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for spec in data_specs(source, options.get("input_shape", {})):
        if spec.shape is None or None in spec.shape[1:]:
            raise UsageError(
                f"The {scheme.target.name} target needs static shapes. "
                f"Fix the input's with --input-shape {spec.name}=1x..."
            )
        if None in spec.shape:
            note(f"The dynamic batch of {spec.name!r} is fixed at 1, because {scheme.target.name} needs static shapes.")
        shapes[spec.name] = tuple(1 if size is None else size for size in spec.shape)
    return shapes


def split_samples(
    job: Job, data: Dataset | None, evaluation: Dataset | None, fits: bool, shapes: Mapping[str, Any] | None = None
) -> tuple[Dataset | None, Reference]:
    """The samples to fit on, and the float model's outputs on those to check on."""
    gated, real = is_gated(job.options), data if data and data.real else None
    if gated and evaluation is None and real is not None and fits:
        if len(real.samples) < 2:
            raise UsageError("A gate needs samples that are kept out of fitting. Pass more than one, or --eval-data.")
        data, evaluation = real.split(max(1, round(len(real.samples) / 5)), job.options.get("seed", 0))
    checked = evaluation or real
    if checked is None:
        specs = data_specs(job.source, {**(shapes or {}), **job.options.get("input_shape", {})})
        checked = Dataset(generated_samples(specs, _SMOKE_SAMPLES), real=False)
    reference = Reference(job.source, checked if gated else checked.spread(UNGATED_SAMPLES), job.runtime)
    require_task(reference, job.options)
    reference.release()
    return data, reference


def require_real_samples(options: QuantizeOptions) -> None:
    if is_gated(options) and not options.keys() & {"data", "reader", "eval_data"}:
        raise UsageError("A gate needs real samples to measure on. Pass --eval-data PATH, or --data PATH.")


def plan_report(job: Job, plan: Plan, every_node: bool) -> Report:
    """What runs how. Without `every_node`, nodes that have no weights are only counted, by their reason."""
    weighted = {product.node for product in find_products(job.base) if product.weight is not None} | set(plan.layers)
    nodes = [
        {
            "name": name_of(node),
            "op": node.op_type,
            "mode": decision.mode,
            "reason": decision.reason or None,
            "weighted": node in weighted,
        }
        for node in job.base.graph.all_nodes()
        for decision in [plan.decisions[node]]
    ]
    others = Counter(node["reason"] for node in nodes if not node["weighted"] and node["mode"] == "float")
    scheme = job.scheme
    return {
        "model": job.source.label,
        "output": job.destination and str(job.destination),
        "target": scheme.target.name,
        "format": scheme.kind,
        "activation_type": None if scheme.kind == "weight-only" else scheme.activation_type,
        "weight_type": scheme.weight_type,
        "dry_run": every_node,
        "nodes": [node for node in nodes if every_node or node["weighted"]],
        "other_float_nodes": dict(others.most_common()),
    }


def examine(job: Job, model: ir.Model, plan: Plan, reference: Reference) -> Report:
    """Load, run and compare the quantized model. The report's `failures` say why it must not be written."""
    target = job.scheme.target
    inherited = {violation.where for violation in check_target(job.base, target)}
    for violation in check_target(model, target):
        if violation.where not in inherited:
            raise QuantkitError(
                f"The result breaks a rule of {target.name} at {violation.where!r}: {violation.rule}. "
                "Exclude that node, and please report this."
            )
        warn(f"A part that was already quantized breaks a rule of {target.name}: {violation.rule}.")
    check, kernels = _compare(job, model, reference), None
    if target.name == "cpu":
        census = kernel_census(model, "the quantized model")
        kernels = integer_share(census)
        planned = {name_of(node) for node, decision in plan.decisions.items() if decision.mode == "integer"}
        if missed := [entry for entry in census if entry["name"] in planned and not entry["integer"]]:
            warn(
                f"The runtime runs {counted(len(missed), 'quantized node')} in float, such as {missed[0]['name']!r}: "
                f"{missed[0]['reason']}."
            )
    ruin = signs_of_ruin(check) if reference.dataset.real else []
    if not plan.layers and not plan.grid_inputs:
        ruin.append("nothing was quantized (--dry-run shows why)")
    if ruin and job.options.get("force"):
        warn(f"The result is ruined, and written only because of --force: {'; '.join(ruin)}.")
    gates = gate_results(check, job.options)
    failures = gate_failures(gates) + ([] if job.options.get("force") else ruin)
    return {"integer_kernels": kernels, "check": check, "gates": gates, "ruined": ruin, "failures": failures}


def _compare(job: Job, model: ir.Model, reference: Reference) -> Report:
    target, real = job.scheme.target, reference.dataset.real
    kind = {"kind": "real" if real else "smoke", "simulated": is_simulated(target, job.runtime)}
    try:
        sample, feed = reference.first()
        reference.outputs(sample, feed)
    except QuantkitError as error:
        if real or (isinstance(error, RuntimeFailure) and "fails to run" not in str(error)):
            raise
        open_quantized(model, target, job.runtime)
        warn(
            "The result loads, but was not run: the float model does not take generated inputs. "
            f"Pass --eval-data or --input-shape. ({error})"
        )
        return kind | {"kind": "load"} | Comparison(None).report()
    session = open_quantized(model, target, job.runtime)
    report = reference.compare(session).report()
    reference.release()
    if target.name == "cpu" and job.scheme.weight_type == "int8" and job.scheme.kind != "weight-only":
        check_saturation(model, session, feed, job.runtime)
    # Figures from generated inputs say nothing about accuracy, so none is given.
    return kind | (report if real else report | {"sqnr_db": None, "outputs": []})


def finish(job: Job, model: ir.Model, report: Report) -> Result:
    """Write the model unless it failed."""
    if report["failures"]:
        advice = (
            "--force writes it anyway"
            if report["ruined"] and all(gate["passed"] for gate in report["gates"])
            else _advice(job)
        )
        raise GateError(f"{'; '.join(report['failures'])}. Nothing was written; {advice}.", report | {"output": None})
    if job.destination:
        report["bytes"]["quantized"] = save(model, job.destination, bool(job.source.side_files), job.source.files)
    return Result(report, model)


def sizes(job: Job, model: ir.Model) -> Report:
    return {"bytes": {"float": job.source.size, "quantized": saved_size(model)}}


def _advice(job: Job) -> str:
    if not job.scheme.is_static:
        return "try quantize-static, or --exclude"
    return "try a larger --max-float" if "max_float" in job.options else "try --effort high, or --max-float PERCENT"
