"""quantkit inspect"""

import math
from collections import Counter
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Unpack

import onnx_ir as ir

from quantkit.api.calibrate import describe
from quantkit.api.command import Result, command
from quantkit.api.inputs import data_specs
from quantkit.api.provenance import recorded_options
from quantkit.calibration.file import is_calibration_file, read_calibration
from quantkit.core.errors import GateError, QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.options import InspectOptions
from quantkit.core.types import Report
from quantkit.core.wording import counted
from quantkit.data.generated import generated_feed
from quantkit.graph.costs import count_macs
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import dims, input_of, name_of, op, opset_of
from quantkit.graph.weighted import constant_behind, find_products, parameter_count
from quantkit.measure.kernels import integer_share, kernel_census
from quantkit.plan.checker import check_target
from quantkit.plan.targets import TARGETS


@command(InspectOptions)
def inspect(model: ModelSource | bytes, **options: Unpack[InspectOptions]) -> Result:
    """Describe a model or a calibration file. With a target, hold the model to that target's rules."""
    if isinstance(model, bytes) or (isinstance(model, str | PathLike) and is_calibration_file(Path(model))):
        if options:
            raise UsageError("--target and --input-shape are for models, and this is a calibration file.")
        calibration = read_calibration(model if isinstance(model, bytes) else Path(model))
        ranges = {name: stats.extremes for name, stats in calibration.statistics.items()}
        return Result({"kind": "calibration"} | describe(calibration) | {"extremes": ranges})
    source = load(model)
    graph = source.model.graph
    bytes_by_type: Counter[str] = Counter()
    for value in graph.initializers.values():
        assert value.const_value is not None
        bytes_by_type[_type_name(value.const_value.dtype)] += value.const_value.nbytes
    report = {
        "kind": "model",
        "model": source.label,
        "bytes": source.size,
        "opset": opset_of(source.model),
        "inputs": list(map(_interface, graph.inputs)),
        "outputs": list(map(_interface, graph.outputs)),
        "operators": dict(Counter(node.op_type for node in graph.all_nodes()).most_common()),
        "parameters": _parameters(source.model),
        "bytes_by_type": dict(bytes_by_type.most_common()),
        "quantkit_options": recorded_options(source.model) or None,
        **_costs(source, options),
        "target": options.get("target"),
        "violations": list(map(asdict, check_target(source.model, TARGETS[options["target"]])))
        if "target" in options
        else [],
    }
    if violations := report["violations"]:
        raise GateError(
            f"{source.label}: {counted(len(violations), 'violation')} of the rules of {options['target']}. "
            f"Quantize the float model with --target {options['target']}.",
            report,
        )
    return Result(report)


def _type_name(dtype: ir.DataType | None) -> str:
    return "other" if dtype is None else {"FLOAT": "float32", "DOUBLE": "float64"}.get(dtype.name, dtype.name.lower())


def _interface(value: ir.Value) -> Report:
    shape = None if value.shape is None else [size if isinstance(size, int) else size.value for size in value.shape]
    return {"name": name_of(value), "type": _type_name(value.dtype), "shape": shape}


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


def _costs(source: Source, options: InspectOptions) -> Report:
    specs = data_specs(source, options.get("input_shape", {}))
    macs, kernels, shapes = None, None, None
    try:
        kernels = kernel_census(source.model, source.label)
        feed = generated_feed(specs)
        macs, shapes = count_macs(source.model, feed, source.label), {name: array.shape for name, array in feed.items()}
    except QuantkitError as error:
        warn(f"{'MACs' if kernels is not None else 'Kernels and MACs'} are not counted: {error}")
    by_name = {entry["name"]: entry for entry in kernels or ()}
    nodes = []
    for product in find_products(source.model):
        name = name_of(product.node)
        unknown = {
            "integer": product.integer,
            "kernel": None,
            "reason": None if product.integer or product.weight else "it has no weights",
        }
        facts = {
            "weighted": product.weight is not None,
            "parameters": parameter_count(product),
            "macs": macs and macs[name],
        }
        nodes.append({"name": name, "op": product.node.op_type} | facts | by_name.get(name, unknown))
    total = None if macs is None else sum(macs.values())
    return {
        "macs": total,
        "macs_at": shapes,
        "integer_kernels": None if kernels is None else integer_share(kernels),
        "nodes": nodes,
    }
