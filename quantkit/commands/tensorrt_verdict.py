"""`inspect --target tensorrt` takes the verdict of TensorRT's builder where that is installed, or else predicts it."""

from collections.abc import Sequence
from dataclasses import replace

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note, warn
from quantkit.core.types import InputSpec
from quantkit.data.generated import generated_shapes
from quantkit.files.atomic import scratch_folder
from quantkit.graph.load import Source
from quantkit.graph.save import save
from quantkit.report.models import BrokenRule, EngineBuild, InspectedModel
from quantkit.runtime.tensorrt_builder import ask_builder, is_installed


def with_tensorrt_verdict(report: InspectedModel, source: Source, specs: Sequence[InputSpec]) -> InspectedModel:
    """Return the report with the violations that keep TensorRT from building one engine of the whole model."""
    predicted = _predicted_violations(report)
    if not is_installed():
        note("The verdict comes from rules. With `pip install tensorrt-rtx`, TensorRT's own builder is asked.")
        return replace(report, violations=predicted)
    try:
        shapes = generated_shapes([spec.entry or spec for spec in specs])
        with scratch_folder() as folder:
            path = source.path or folder / "model.onnx"
            if source.path is None:
                save(source.model, path)
            answer = ask_builder(path, shapes)
    except QuantkitError as error:
        warn(f"The verdict comes from rules, because TensorRT's builder gave none: {error}")
        return replace(report, violations=predicted)
    build = EngineBuild(f"TensorRT-RTX {answer.version}", answer.objection is None, shapes)
    if answer.objection is not None:
        refusal = BrokenRule(answer.node or source.label, f"the builder says: {answer.objection}")
        return replace(report, violations=[refusal, *predicted], engine=build)
    places = {violation.rule: violation.where for violation in reversed(predicted)}
    for rule, where in places.items():
        warn(f"The builder takes {source.label}, although {where!r} breaks a rule: {rule}.")
    return replace(report, violations=[], engine=build)


def _predicted_violations(report: InspectedModel) -> list[BrokenRule]:
    """Return the broken rules, and the operators that TensorRT lacks, for which its builder refuses a whole model."""
    assert report.device is not None
    known_rules = {violation.rule for violation in report.violations}
    lacking = [node for node in report.device.fallbacks if node.reason not in known_rules]
    return [*report.violations, *(BrokenRule(node.name, node.reason) for node in lacking)]
