"""`quantkit preprocess` tidies a float model without quantizing it, and checks that its outputs stay the same."""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class _PreprocessedPart:
    model: ir.Model
    has_symbolic_shapes: bool
    # This is measured against the original, and is None where that does not run on a generated input.
    sqnr_db: float | None


def preprocess(model: ModelSource, output: StrPath | None, options: PreprocessOptions) -> CommandResult:
    """Preprocess a model, or each model of a folder, and write the result."""
    destination = writable_like(model, output)
    bundle = open_bundle(model)
    shapes = options.get("input_shape", {})
    input_names = {name: _input_names(part.model) for name, part in bundle.parts.items()}
    # A name that no part has is passed to all of them, so that it is refused.
    unknown = shapes.keys() - set().union(*input_names.values())
    done = {}
    for name, source in bundle.parts.items():
        own_shapes = {key: shape for key, shape in shapes.items() if key in input_names[name] | unknown}
        done[name] = _preprocess_part(source, own_shapes, options.get("opset"))
    models = {name: part.model for name, part in done.items()}
    size = sum(map(saved_size, models.values()))
    if destination:
        size = sum(save_bundle(bundle, models, destination, layout_of(bundle, models, None), {}).values())
    sources = bundle.parts.values()
    inputs: dict[str, str] = {}
    node_count = 0
    for result in models.values():
        inputs |= {spec.name: shape_text(spec.shape) for spec in input_specs(result)}
        node_count += len(list(result.graph.all_nodes()))
    outcome = Preprocessed(
        model=bundle.label,
        output=str(destination) if destination else None,
        opset=Change(min(opset_of(source.model) for source in sources), min(map(opset_of, models.values()))),
        nodes=Change(sum(source.node_count for source in sources), node_count),
        inputs=inputs,
        shape_inference="symbolic" if all(part.has_symbolic_shapes for part in done.values()) else "onnx",
        sqnr_db=min((part.sqnr_db for part in done.values() if part.sqnr_db is not None), default=None),
        bytes=size,
    )
    return CommandResult(outcome, next(iter(models.values())) if len(models) == 1 else None)


def _input_names(model: ir.Model) -> set[str]:
    return {spec.name for spec in input_specs(model)}


def _preprocess_part(source: Source, shapes: Shapes, asked_opset: int | None) -> _PreprocessedPart:
    """Convert and simplify one model, and annotate it with symbolic shapes if the runtime accepts them."""
    opset = asked_opset or LEAST_OPSET
    least_opset = max(LEAST_OPSET, opset_of(source.model))
    if asked_opset and asked_opset < least_opset:
        raise UsageError(f"--opset can only raise the opset: give {least_opset} or more.")
    specs = data_specs(source, shapes)
    result = normalised(source.model, opset, shapes)
    if asked_opset and opset_of(result) != opset:
        raise QuantkitError(f"{source.label}: cannot be converted to opset {opset}. Try a lower one.")
    simplify(result)
    infer_shapes(result)
    annotated = result.clone()
    symbolic = infer_symbolic_shapes(annotated)
    try:
        sqnr = _checked_sqnr(source, annotated, specs)
    except RuntimeFailure:
        if not symbolic:
            raise
        sqnr = _checked_sqnr(source, result, specs)
        symbolic = False
        warn("Symbolic shape inference gave shapes that the runtime rejects; ONNX's own inference is used instead.")
    return _PreprocessedPart(annotated if symbolic else result, symbolic, sqnr)


def _checked_sqnr(source: Source, result: ir.Model, specs: Sequence[InputSpec]) -> float | None:
    """Return the result's SQNR on a generated input, or None if the original fails on it. Refuse a low one."""
    original = open_session(source.model, Runtime(), source.label)
    expected = None
    try:
        feed = generated_feed(specs)
        expected = original.run(feed)
    except QuantkitError as error:
        warn(f"The result was loaded but not compared, because the model does not run on generated inputs: {error}")
    del original  # This keeps only one session in memory at a time.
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
