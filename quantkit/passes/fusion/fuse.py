"""The fusions in order, and the trials that try to refute them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.garbage import collection_paused
from quantkit.graph.editor import Editor, prune
from quantkit.graph.nodes import is_constant, op
from quantkit.graph.opset import raise_opset
from quantkit.graph.shapes import infer_shapes
from quantkit.passes.fusion.layer import describe_layer, leading_operands
from quantkit.passes.fusion.lowering import Lowering
from quantkit.passes.fusion.matching import Analysis, Matches, NoMatch, find_activations, nodes_of_type, rewrite_each
from quantkit.passes.fusion.operands import OperandWriter
from quantkit.passes.fusion.pointwise import fuse_rms_norms, fuse_tanh_gelus
from quantkit.passes.fusion.projections import (
    fix_head_shapes,
    gather_in_runs,
    split_packed_products,
    unflatten_products,
)
from quantkit.passes.fusion.scores import find_score_path
from quantkit.passes.fusion.sizes import SizeReader
from quantkit.passes.fusion.tidying import (
    drop_idle_cuts,
    drop_idle_output_casts,
    normalise_before_transposing,
    share_equal_sizes,
)
from quantkit.passes.fusion.trials import FusionFailure, Trial, require_same
from quantkit.passes.prepare.folding import fold_constants
from quantkit.passes.prepare.index_litter import drop_idle_nodes, merge_unsqueezes
from quantkit.passes.prepare.sharing import share_equal_nodes
from quantkit.runtime.providers import Runtime

# Attention, RMSNormalization and RotaryEmbedding came with this opset.
FUSED_OPSET = 23


@dataclass(frozen=True)
class Fused:
    model: ir.Model
    # How many of each kind of operator the model has gained.
    counts: Counter[str]
    # How many attention layers stayed as they were, for each reason.
    unfused_attention: Counter[str]


def has_attention(model: ir.Model) -> bool:
    """Return whether a model is worth a closer look."""
    nodes = list(model.graph.all_nodes())
    products = (node for node in nodes if op(node) == "MatMul" and not any(map(is_constant, node.inputs)))
    return any(op(node) == "Softmax" for node in nodes) and any(products)


def with_fixed_sizes(model: ir.Model) -> ir.Model:
    """Return a copy whose shape arithmetic is folded as far as fixed dimensions decide it, or the model if none is."""
    if not any(op(node) == "Shape" for node in model.graph.all_nodes()):
        return model
    folded = model.clone()
    return folded if fold_constants(folded, single_sizes=True) else model


def fused(model: ir.Model, lowering: Lowering, trials: Iterable[Trial], runtime: Runtime) -> Fused:
    """Return a fused copy that no trial could tell from the model, or raise `FusionFailure`."""
    try:
        with collection_paused():
            result = model.clone()
            raise_opset(result, FUSED_OPSET)
            outcome = fuse_in_place(result, lowering)
        if not outcome.counts:
            return Fused(model, outcome.counts, outcome.unfused_attention)
        require_same(model, result, trials, runtime)
    except FusionFailure:
        raise
    except QuantkitError as error:
        raise FusionFailure(one_line(error, 160).rstrip(".")) from error
    return outcome


def fuse_in_place(model: ir.Model, lowering: Lowering) -> Fused:
    """Rewrite a model of opset 23 or later, by what its graph says alone."""
    drop_idle_output_casts(model)
    share_equal_nodes(model)
    editor = Editor(model)
    activations = find_activations(model)
    paths = [path for path in map(find_score_path, nodes_of_type(model, "Softmax")) if path]
    analysis = Analysis(model, activations, leading_operands(paths, activations))
    unflatten_products(editor, analysis.facts)
    counts = Counter(norms=fuse_rms_norms(editor, analysis.facts), gelus=fuse_tanh_gelus(editor))
    prune(model)
    normalise_before_transposing(editor, analysis.facts)
    attention = _fuse_attention(editor, analysis, [path.softmax for path in paths], lowering)
    counts["attention"] = attention.count
    _sort_and_prune(model)
    fix_head_shapes(editor, analysis.facts)
    split_packed_products(editor)
    prune(model)
    gather_in_runs(editor)
    drop_idle_cuts(model, analysis.facts)
    _sort_and_prune(model)
    share_equal_sizes(model, analysis.facts)
    prune(model)
    try:
        lowering.finish(editor)
    except NoMatch as failure:
        # A layer that did not match is the cause of whatever is left undone.
        raise FusionFailure(next(iter(attention.failures), str(failure))) from failure
    share_equal_nodes(model)
    drop_idle_nodes(editor)
    merge_unsqueezes(editor)
    prune(model)
    infer_shapes(model)
    fold_constants(model, single_sizes=True)
    return Fused(model, +counts, attention.failures)


def _fuse_attention(editor: Editor, analysis: Analysis, softmaxes: list[ir.Node], lowering: Lowering) -> Matches:
    sizes = SizeReader(editor, analysis.facts)

    def rewrite(softmax: ir.Node) -> None:
        path = find_score_path(softmax)
        assert path is not None
        layer = describe_layer(editor, analysis, path)
        lowering.write_layer(OperandWriter(editor, analysis.facts, sizes, layer))

    return rewrite_each(softmaxes, rewrite)


def _sort_and_prune(model: ir.Model) -> None:
    try:
        model.graph.sort()
    except ValueError as error:
        raise FusionFailure("a mask depends on the attention that it is for") from error
    prune(model)
