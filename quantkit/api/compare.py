"""quantkit compare"""

import glob
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from quantkit.api.command import Result, command
from quantkit.api.inputs import dataset_of, require_data, runtime_of
from quantkit.api.page import errors_by_layer, page_path, write_page
from quantkit.api.provenance import recorded_options
from quantkit.api.verify import (
    Reference,
    gate_failures,
    gate_results,
    is_gated,
    is_simulated,
    open_quantized,
    require_task,
    signs_of_ruin,
)
from quantkit.core.errors import GateError, QuantkitError, UsageError
from quantkit.core.events import note, track, warn
from quantkit.core.hooks import user_function
from quantkit.core.options import CompareOptions
from quantkit.core.types import Report
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.labels import box_labels, class_labels
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import name_of
from quantkit.measure.comparison import Comparison
from quantkit.measure.detection import Boxes, to_corners
from quantkit.measure.kernels import integer_share, kernel_census
from quantkit.measure.tasks import accuracy, class_names
from quantkit.plan.checker import check_target
from quantkit.plan.targets import TARGETS, Target
from quantkit.runtime.models import open_session
from quantkit.runtime.session import Session

_SUGGESTED_LAYERS = 3


@command(CompareOptions)
def compare(float_model: ModelSource, quantized_model: ModelSource, **options: Unpack[CompareOptions]) -> Result:
    """Measure how closely a quantized model, from any tool, follows its float original."""
    require_data(options)
    if "random" in options and (is_gated(options) or "labels" in options):
        raise UsageError("Gates and labels need real samples. Pass --data PATH in place of --random.")
    runtime, page = runtime_of(options), page_path(options, float_model, quantized_model)
    original, quantized = load(float_model), load(quantized_model)
    _require_same_interface(original, quantized)
    dataset = dataset_of(original, options)
    assert dataset is not None
    if not dataset.real:
        warn("Figures from random data say little about accuracy. Use --data.")
    reference = Reference(original, dataset, runtime)
    require_task(reference, options)
    labels = _labels(Path(options["labels"]), original, reference) if "labels" in options else None
    target = TARGETS.get(recorded_options(quantized.model).get("target", "cpu"), TARGETS["cpu"])
    if is_simulated(target, runtime):
        note(f"{quantized.label} was made for {target.name}, so its Q/DQ is simulated in float.")
    session = open_quantized(quantized.model, target, runtime, quantized.label)
    comparison = reference.compare(session)
    check = {
        "kind": "real" if dataset.real else "random",
        "simulated": is_simulated(target, runtime),
    } | comparison.report()
    census, gates = kernel_census(quantized.model, quantized.label), gate_results(check, options)
    report: Report = {
        "model": original.label,
        "quantized_model": quantized.label,
        "bytes": {"float": original.size, "quantized": quantized.size},
        "integer_kernels": integer_share(census) if target.name == "cpu" else None,
        "float_kernels": [entry for entry in census if not entry["integer"] and target.name == "cpu"],
        "check": check,
        "skipped_images": len(dataset.skipped),
        "accuracy": _accuracy(comparison, labels) if labels else None,
        "metrics": None,
        "layers": None,
        "advice": None,
        "gates": gates,
        "ruined": signs_of_ruin(check) if dataset.real else [],
        "failures": gate_failures(gates),
    }
    for sign in report["ruined"]:
        warn(f"The quantized model is ruined: {sign}.")
    if "metric" in options:
        sessions = {"float": open_session(original.model, runtime, original.label), "quantized": session}
        report["metrics"] = {side: _user_metric(options["metric"], each, dataset) for side, each in sessions.items()}
    if options.get("layers"):
        report["layers"] = errors_by_layer(original, quantized.model, reference)
        report["advice"] = _advice(report["layers"], quantized, target)
        if not report["layers"]:
            warn("No layer could be matched: the two models share no tensor names.")
    if page:
        write_page(page, report, original, quantized.model, reference)
    if report["failures"]:
        raise GateError(f"{'; '.join(report['failures'])}.", report)
    return Result(report)


def _require_same_interface(original: Source, quantized: Source) -> None:
    for side in ("inputs", "outputs"):
        expected, actual = (sorted(map(name_of, getattr(each.model.graph, side))) for each in (original, quantized))
        if expected != actual:
            raise QuantkitError(
                f"{quantized.label} has the {side} {actual}, but {original.label} has {expected}. "
                "Compare a model with its own quantized form."
            )


def _labels(path: Path, original: Source, reference: Reference) -> dict[str, int | Boxes]:
    if reference.task is None:
        raise UsageError(
            "--labels needs a classifier or a YOLO-style detector, and this model's output is neither. Use --metric."
        )
    names = [name for sample in reference.dataset.samples for name in sample.names]
    if reference.task.layout:
        boxes = (
            Boxes(to_corners(rows[:, 1:]), rows[:, 0].astype(int), np.ones(len(rows)))
            for rows in box_labels(path, names, reference.dataset)
        )
        return dict(zip(names, boxes, strict=True))
    labels = class_labels(path, names, class_names(original.model.metadata_props))
    count = reference.outputs(*reference.first())[reference.task.output].shape[1]
    if max(labels) >= count:
        raise QuantkitError(
            f"{path}: has the class {max(labels)}, but the model's classes are 0 to {count - 1}. Number them from 0."
        )
    return dict(zip(names, labels, strict=True))


def _accuracy(comparison: Comparison, labels: Mapping[str, int | Boxes]) -> Report:
    assert comparison.task is not None
    if len(comparison.names) != len(comparison.expected):
        raise QuantkitError(
            "--labels gives one label a file, but these files hold whole batches. Save a sample a file."
        )
    truth = [labels[name] for name in comparison.names]
    return {
        "float": accuracy(comparison.task, comparison.expected, truth),
        "quantized": accuracy(comparison.task, comparison.actual, truth),
    }


def _user_metric(spec: str, session: Session, dataset: Dataset) -> dict[str, float]:
    def results() -> Iterator[tuple[str, dict[str, Any]]]:
        for sample, feed in feeds(track(dataset.samples, "Scoring", len(dataset.samples))):
            outputs = session.run(feed)
            if len(sample.names) == 1 and not sample.padded:
                yield sample.names[0], outputs
            else:
                yield from (
                    (name, {key: each[row : row + 1] for key, each in outputs.items()})
                    for row, name in enumerate(sample.names)
                )

    with user_function(spec) as function:
        value = function(results())
    figures = value if isinstance(value, Mapping) else {spec.rpartition(":")[2]: value}
    if not all(isinstance(each, Real | np.number | np.bool_) for each in figures.values()):
        raise QuantkitError(f"{spec}: returned {value!r:.80}. A metric returns a number, or a dict of numbers.")
    return {str(name): float(each) for name, each in figures.items()}


def _advice(layers: list[Report], quantized: Source, target: Target) -> list[Report]:
    """Flags for `quantize-static`, most promising first."""
    recorded, advice = recorded_options(quantized.model), []
    if any("saturate" in violation.rule for violation in check_target(quantized.model, target)):
        advice.append(
            {"flags": [], "why": "these weights saturate on x86 without VNNI, and quantize-static's own do not"}
        )
    if recorded.get("effort") != "high":
        advice.append({"flags": ["--effort", "high"], "why": "fits each layer to the data, at no cost in speed"})
    worst = sorted(
        (layer for layer in layers if layer["own_db"] is not None and layer["own_db"] < 60),
        key=lambda layer: layer["own_db"],
    )
    if worst:
        flags = [part for layer in worst[:_SUGGESTED_LAYERS] for part in ("--exclude", glob.escape(layer["name"]))]
        advice.append({"flags": flags, "why": "keeps the layers with the most error of their own in float"})
    advice.append(
        {
            "flags": ["--max-float", "20"],
            "why": "with --min-sqnr or --min-agreement, searches for the cheapest layers to keep in float",
        }
    )
    return advice
