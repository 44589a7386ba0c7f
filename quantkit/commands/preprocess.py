"""quantkit preprocess"""

from collections.abc import Sequence

import onnx_ir as ir

from quantkit.commands.inputs import data_specs
from quantkit.commands.result import CommandResult
from quantkit.core.atomic import writable
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.options import PreprocessOptions, StrPath
from quantkit.core.types import InputSpec
from quantkit.core.wording import shape_text
from quantkit.data.generated import generated_feed, generated_samples
from quantkit.evaluate.comparison import Comparison
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import input_specs, is_random, opset_of
from quantkit.graph.passes.prepare import LEAST_OPSET, normalised, simplify
from quantkit.graph.save import save, saved_size
from quantkit.graph.shapes import infer_shapes, infer_symbolic_shapes
from quantkit.report.models import Change, Preprocessed
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure

# Folding reorders float arithmetic; in float16, that alone can cost this much.
_SAME_DB = 35.0


def preprocess(model: ModelSource, output: StrPath | None, options: PreprocessOptions) -> CommandResult:
    destination, source = writable(output), load(model)
    shapes, opset = options.get("input_shape", {}), options.get("opset", LEAST_OPSET)
    if opset < max(LEAST_OPSET, opset_of(source.model) if "opset" in options else 0):
        raise UsageError(f"--opset can only raise the opset: give {max(LEAST_OPSET, opset_of(source.model))} or more.")
    specs = data_specs(source, shapes)
    result = normalised(source.model, opset, shapes)
    if "opset" in options and opset_of(result) != opset:
        raise QuantkitError(f"{source.label}: cannot be converted to opset {opset}. Try a lower one.")
    simplify(result)
    infer_shapes(result)
    annotated = result.clone()
    symbolic = infer_symbolic_shapes(annotated)
    try:
        sqnr = _sameness(source, annotated, specs)
    except RuntimeFailure:
        if not symbolic:
            raise
        sqnr, symbolic = _sameness(source, result, specs), False
        warn("Symbolic shape inference gave shapes that the runtime rejects; ONNX's own inference is used instead.")
    result = annotated if symbolic else result
    outcome = Preprocessed(
        source.label,
        str(destination) if destination else None,
        Change(opset_of(source.model), opset_of(result)),
        Change(source.node_count, sum(1 for _ in result.graph.all_nodes())),
        {spec.name: shape_text(spec.shape) for spec in input_specs(result)},
        "symbolic" if symbolic else "onnx",
        sqnr,
        save(result, destination, bool(source.side_files)) if destination else saved_size(result),
    )
    return CommandResult(outcome, result)


def _sameness(source: Source, result: ir.Model, specs: Sequence[InputSpec]) -> float | None:
    """The SQNR of the result against the original on a generated input, if the original runs on one."""
    original, expected = open_session(source.model, Runtime(), source.label), None
    try:
        feed = generated_feed(specs)
        expected = original.run(feed)
    except QuantkitError as error:
        warn(f"The result was loaded but not compared, because the model does not run on generated inputs: {error}")
    del original
    session = open_session(result, Runtime(), "the preprocessed model")
    if expected is None:
        return None
    comparison = Comparison()
    comparison.add(generated_samples(specs, 1)[0], feed, expected, session.run(feed))
    sqnr = comparison.check().sqnr_db
    if sqnr is not None and sqnr < _SAME_DB and not is_random(result):
        raise QuantkitError(
            f"{source.label}: preprocessing changed its outputs ({sqnr:.0f} dB), so nothing was written. "
            "Export it with opset 13 or newer, and please report this."
        )
    return sqnr
