"""Checking a quantized model against the float one, and holding it to its gates."""

import platform
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, track, warn
from quantkit.core.options import GateOptions
from quantkit.core.types import Feed, Report, Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.graph.load import Source
from quantkit.graph.nodes import input_of, is_random
from quantkit.graph.weighted import find_products
from quantkit.measure.comparison import Comparison
from quantkit.measure.fidelity import COLLAPSED_DB
from quantkit.measure.tasks import Task, recognise_task
from quantkit.plan.targets import Target
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import CPU, Runtime
from quantkit.runtime.session import SIMULATED, UNSATURATED, RuntimeFailure, Session, Settings

UNGATED_SAMPLES = 8
_REMEMBERED_BYTES = 256 << 20
# A detector is ruined if it keeps less than this share of at least this many detections.
_FEWEST_DETECTIONS, _LEAST_DETECTION_SHARE = 3, 0.2
_LABEL = "the quantized model"
# Kernels on int8 activations do not saturate, and the runtime's exact mode cannot load them.
_SIGNED = ir.DataType.INT8


class Reference:
    """The float model's outputs on a set of samples. They are remembered as far as they fit."""

    def __init__(self, source: Source, dataset: Dataset, runtime: Runtime) -> None:
        self.dataset, self.runtime, self._source = dataset, runtime, source
        self._remembered: dict[int, dict[str, Any]] = {}
        self._bytes = 0
        self._session: Session | None = None

    def outputs(self, sample: Sample, feed: Feed) -> dict[str, Any]:
        if sample.index in self._remembered:
            return self._remembered[sample.index]
        if self._session is None:
            self._session = open_session(self._source.model, self.runtime, self._source.label)
        outputs = self._session.run(feed)
        self._bytes += sum(getattr(output, "nbytes", 0) for output in outputs.values())
        if self._bytes <= _REMEMBERED_BYTES:
            self._remembered[sample.index] = {
                name: each.copy() if isinstance(each, np.ndarray) else each for name, each in outputs.items()
            }
        return outputs

    def release(self) -> None:
        """Free the session's copy of the weights; it is opened again if it is needed."""
        self._session = None

    def first(self) -> tuple[Sample, Feed]:
        found = next(feeds(self.dataset.samples), None)
        if found is None:
            raise QuantkitError("None of the samples for checking can be read. Mend or remove them.")
        return found

    @cached_property
    def task(self) -> Task | None:
        if not self.dataset.real:
            return None
        return recognise_task(self.outputs(*self.first()), self._source.model.metadata_props)

    def beside(self, session: Session) -> Iterator[tuple[Sample, dict[str, Any], dict[str, Any]]]:
        samples = self.dataset.samples
        for sample, feed in feeds(track(samples, "Checking", len(samples))):
            yield sample, self.outputs(sample, feed), session.run(feed)

    def compare(self, session: Session) -> Comparison:
        comparison = Comparison(self.task)
        for sample, expected, actual in self.beside(session):
            comparison.add(expected, actual, sample)
        return comparison


def is_simulated(target: Target, runtime: Runtime) -> bool:
    return target.name != "cpu" and runtime.provider == CPU


def open_quantized(model: ir.Model, target: Target, runtime: Runtime, label: str = _LABEL) -> Session:
    """Another target's model is run with its Q/DQ in float, and with no kernel that could saturate here."""
    if not is_simulated(target, runtime):
        return open_session(model, runtime, label)
    types = _kernel_input_types(model)
    can_saturate = bool(types) and _SIGNED not in types
    return open_session(model, runtime, label, Settings(config=SIMULATED | (UNSATURATED if can_saturate else {})))


def _kernel_input_types(model: ir.Model) -> set[ir.DataType | None]:
    return {input_of(each.node).dtype for each in find_products(model) if each.integer}


def check_saturation(model: ir.Model, session: Session, feed: Feed, runtime: Runtime) -> None:
    """Pair limits lean on how the runtime packs weights, so each model is held to kernels that cannot saturate."""
    on_x86 = runtime.provider == CPU and platform.machine().lower() in ("x86_64", "amd64")
    if not on_x86 or _SIGNED in _kernel_input_types(model) or is_random(model):
        return
    try:
        exact = open_session(model, runtime, _LABEL, Settings(config=UNSATURATED)).run(feed)
    except RuntimeFailure:
        note(
            "The runtime cannot load shared weights with its exact kernels, "
            "so saturation is ruled out by the weights' values alone."
        )
        return
    for name, output in session.run(feed).items():
        if isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.shape == exact[name].shape:
            finite = np.isfinite(output) & np.isfinite(exact[name])
            fast, slow = output[finite].astype(np.float64), exact[name][finite]
            if np.square(fast - slow).sum() > 1e-6 * np.square(fast).sum():
                warn(
                    f"The output {name!r} differs on kernels that cannot saturate, "
                    "so some weights do saturate on this CPU. Try --reduce-range."
                )


def is_gated(options: GateOptions) -> bool:
    return "min_sqnr" in options or "min_agreement" in options


def require_task(reference: Reference, options: GateOptions) -> None:
    if "min_agreement" in options and reference.task is None:
        raise UsageError(
            "--min-agreement needs a classifier or a YOLO-style detector, and this model's output is neither. "
            "Use --min-sqnr."
        )


def gate_results(check: Report, options: GateOptions) -> list[Report]:
    figures = {"min_sqnr": check["sqnr_db"], "min_agreement": (check["agreement"] or {}).get("percent")}
    asked: Mapping[str, Any] = options
    return [
        {
            "gate": gate.replace("_", "-"),
            "least": asked[gate],
            "value": value,
            "passed": value is not None and value >= asked[gate],
        }
        for gate, value in figures.items()
        if gate in asked
    ]


def gate_failures(gates: list[Report]) -> list[str]:
    words = {"min-sqnr": ("SQNR", " dB"), "min-agreement": ("agreement", "%"), "min-speedup": ("speed-up", "x")}
    failures = []
    for gate in (gate for gate in gates if not gate["passed"]):
        name, unit = words[gate["gate"]]
        figure = "cannot be measured on these samples" if gate["value"] is None else f"is {gate['value']:.2f}{unit}"
        failures.append(f"{name} {figure}, short of --{gate['gate']} {gate['least']:g}")
    return failures


def signs_of_ruin(check: Report) -> list[str]:
    """What makes a model useless whatever the gates say. A collapsed slice only warns."""
    signs = []
    for output in check["outputs"]:
        name, part = output["name"], output["worst_slice"]
        if output["new_non_finite"]:
            signs.append(f"the output {name!r} has non-finite values that the float model's has not")
        elif output["sqnr_db"] is not None and output["sqnr_db"] < COLLAPSED_DB:
            signs.append(f"the output {name!r} is mostly noise ({output['sqnr_db']:.1f} dB)")
        elif part and part["sqnr_db"] < COLLAPSED_DB:
            warn(
                f"COLLAPSED SLICE: index {part['index']} along axis {part['axis']} of the output {name!r} has "
                f"{part['sqnr_db']:.1f} dB, though the whole has {output['sqnr_db']:.1f}. "
                "If it matters, `quantkit compare --layers` shows what to exclude."
            )
    found = check["agreement"] or {}
    if (
        found.get("float_detections", 0) >= _FEWEST_DETECTIONS
        and found["quantized_detections"] < _LEAST_DETECTION_SHARE * found["float_detections"]
    ):
        signs.append(
            f"the detector finds {found['quantized_detections']} objects where the float model finds "
            f"{found['float_detections']}"
        )
    return signs
