"""A quantized model's outputs against the float model's, sample by sample."""

from collections.abc import Mapping
from typing import Any

from quantkit.core.types import Report, Sample
from quantkit.measure.fidelity import OutputFidelity
from quantkit.measure.tasks import Task


class Comparison:
    def __init__(self, task: Task | None) -> None:
        self.task = task
        self.expected: list[Any] = []
        self.actual: list[Any] = []
        self._outputs: dict[str, OutputFidelity] = {}
        self.names: list[str] = []

    def add(self, expected: Mapping[str, Any], actual: Mapping[str, Any], sample: Sample | None = None) -> None:
        """Rows that only pad the sample's batch count for SQNR alone."""
        self.names += sample.names if sample else ("",)
        rows = len(sample.names) if sample and sample.padded else None
        for name, output in expected.items():
            self._outputs.setdefault(name, OutputFidelity(name)).add(output, actual[name])
        if self.task:
            self.expected += self.task.answers(expected, rows)
            self.actual += self.task.answers(actual, rows)

    def report(self) -> Report:
        outputs = [output.report() for output in self._outputs.values()]
        agreement = None
        if self.task:
            agreement = {"kind": self.task.kind, "percent": self.task.agreement(self.expected, self.actual)}
            if self.task.layout:
                counts = [sum(len(boxes.confident().scores) for boxes in side) for side in (self.expected, self.actual)]
                agreement |= {
                    "layout": self.task.layout,
                    "float_detections": counts[0],
                    "quantized_detections": counts[1],
                }
        worst = min((output["sqnr_db"] for output in outputs if output["sqnr_db"] is not None), default=None)
        return {"samples": len(self.names), "sqnr_db": worst, "agreement": agreement, "outputs": outputs}
