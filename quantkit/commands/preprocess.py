"""quantkit preprocess"""

from collections.abc import Sequence

import onnx_ir as ir

from quantkit.commands.result import CommandResult
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.types import InputSpec
from quantkit.data.generated import generated_feed, generated_samples
from quantkit.evaluate.comparison import Comparison
from quantkit.export.loaders import layout_of
from quantkit.export.output import save_bundle, writable_like
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import input_specs, is_random, opset_of
from quantkit.graph.save import saved_size
from quantkit.graph.shapes import infer_shapes, infer_symbolic_shapes
from quantkit.options.catalog import PreprocessOptions, Shapes, StrPath
from quantkit.passes.prepare.prepare import LEAST_OPSET, normalised, simplify
from quantkit.report.figures import shape_text
from quantkit.report.models import Change, Preprocessed
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure
from quantkit.workloads.bundle import data_specs, open_bundle

# Folding reorders float arithmetic; in float16, that alone can cost this much.
_SAME_DB = 35.0


def preprocess(model: ModelSource, output: StrPath | None, options: PreprocessOptions) -> CommandResult:
    destination = writable_like(model, output)
    bundle = open_bundle(model)
    shapes = options.get("input_shape", {})
    inputs = {name: {spec.name for spec in input_specs(part.model)} for name, part in bundle.parts.items()}
    unknown = shapes.keys() - set().union(*inputs.values())
    done = {
        name: _preprocessed(
            part, {key: shape for key, shape in shapes.items() if key in inputs[name] | unknown}, options.get("opset")
        )
        for name, part in bundle.parts.items()
    }
    models = {name: result for name, (result, _, _) in done.items()}
    sources = bundle.parts.values()
    size = sum(map(saved_size, models.values()))
    if destination:
        size = save_bundle(bundle, models, destination, layout_of(bundle, models, None), {})
    outcome = Preprocessed(
        bundle.label,
        str(destination) if destination else None,
        Change(min(opset_of(part.model) for part in sources), min(map(opset_of, models.values()))),
        Change(
            sum(part.node_count for part in sources), sum(len(list(each.graph.all_nodes())) for each in models.values())
        ),
        {spec.name: shape_text(spec.shape) for each in models.values() for spec in input_specs(each)},
        "symbolic" if all(symbolic for _, symbolic, _ in done.values()) else "onnx",
        min((sqnr for _, _, sqnr in done.values() if sqnr is not None), default=None),
        size,
    )
    return CommandResult(outcome, next(iter(models.values())) if len(models) == 1 else None)


def _preprocessed(source: Source, shapes: Shapes, asked: int | None) -> tuple[ir.Model, bool, float | None]:
    """The model, whether its shapes are symbolic, and its SQNR against the original."""
    opset = asked or LEAST_OPSET
    if opset < max(LEAST_OPSET, opset_of(source.model) if asked else 0):
        raise UsageError(f"--opset can only raise the opset: give {max(LEAST_OPSET, opset_of(source.model))} or more.")
    specs = data_specs(source, shapes)
    result = normalised(source.model, opset, shapes)
    if asked and opset_of(result) != opset:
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
    return annotated if symbolic else result, symbolic, sqnr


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
