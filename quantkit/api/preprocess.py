"""quantkit preprocess"""

from collections.abc import Sequence
from typing import Unpack

import onnx_ir as ir

from quantkit.api.command import Result, command
from quantkit.api.inputs import data_specs, load_for
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.options import PreprocessOptions, StrPath
from quantkit.core.types import InputSpec, shape_text
from quantkit.data.generated import generated_feed
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import input_specs, is_random, opset_of
from quantkit.graph.prepare import LEAST_OPSET, normalised
from quantkit.graph.save import save, saved_size
from quantkit.graph.shapes import infer_shapes, infer_symbolic_shapes
from quantkit.graph.simplify import simplify
from quantkit.measure.comparison import Comparison
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure

# Folding reorders float arithmetic; in float16, that alone can cost this much.
_SAME_DB = 35.0


@command(PreprocessOptions)
def preprocess(model: ModelSource, output: StrPath | None = None, **options: Unpack[PreprocessOptions]) -> Result:
    """Raise the opset, fold constants and BatchNorm, name the nodes and infer shapes."""
    source, destination = load_for(output, model, options)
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
    report = {
        "model": source.label,
        "output": destination and str(destination),
        "opset": {"before": opset_of(source.model), "after": opset_of(result)},
        "nodes": {"before": source.node_count, "after": sum(1 for _ in result.graph.all_nodes())},
        "inputs": {spec.name: shape_text(spec.shape) for spec in input_specs(result)},
        "shape_inference": "symbolic" if symbolic else "onnx",
        "sqnr_db": sqnr,
        "bytes": save(result, destination, bool(source.side_files), source.files)
        if destination
        else saved_size(result),
    }
    return Result(report, result)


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
    comparison = Comparison(None)
    comparison.add(expected, session.run(feed))
    sqnr: float | None = comparison.report()["sqnr_db"]
    if sqnr is not None and sqnr < _SAME_DB and not is_random(result):
        raise QuantkitError(
            f"{source.label}: preprocessing changed its outputs ({sqnr:.0f} dB), so nothing was written. "
            "Export it with opset 13 or newer, and please report this."
        )
    return sqnr
