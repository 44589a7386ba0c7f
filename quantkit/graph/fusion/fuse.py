"""The fusions in order, and the check that the fused model computes what the original does."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.types import Feed, Outputs
from quantkit.graph.editor import Editor, prune
from quantkit.graph.fusion.attention import fuse_attention
from quantkit.graph.fusion.pointwise import fuse_rms_norms, fuse_tanh_gelus
from quantkit.graph.fusion.probe import Probe
from quantkit.graph.fusion.projections import fix_head_shapes, split_packed_products, unflatten_products
from quantkit.graph.nodes import is_constant, op
from quantkit.graph.opset import raise_opset
from quantkit.graph.passes.folding import fold_constants
from quantkit.graph.passes.sharing import share_equal_nodes
from quantkit.graph.shapes import infer_shapes
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings

# Attention, RMSNormalization and RotaryEmbedding came with this opset.
FUSED_OPSET = 23
# Fused kernels sum in another order, and float16 outputs round that to about 65 dB. A wrong fusion is under 30.
_SAME_DB = 50.0


@dataclass(frozen=True)
class FusionTrial:
    feed: Feed
    # Where tokens are padded on the left, the outputs that count are the first one's last tokens.
    is_padded: bool = False


@dataclass(frozen=True)
class Probes:
    """Small feeds of different sizes to look at a model with, and others to check it on."""

    feeds: Sequence[Feed]
    trials: Sequence[FusionTrial]


class FusionFailure(QuantkitError):
    """The original is kept."""


def has_attention(model: ir.Model) -> bool:
    """Whether it is worth a closer look."""
    nodes = list(model.graph.all_nodes())
    products = (node for node in nodes if op(node) == "MatMul" and not any(map(is_constant, node.inputs)))
    return any(op(node) == "Softmax" for node in nodes) and any(products)


def with_fixed_sizes(model: ir.Model) -> ir.Model:
    """A copy in which shape arithmetic is folded as far as fixed dimensions decide it; or the model, if none is."""
    if not any(op(node) == "Shape" for node in model.graph.all_nodes()):
        return model
    folded = model.clone()
    return folded if fold_constants(folded, single_sizes=True) else model


def fused(model: ir.Model, probes: Probes, runtime: Runtime, label: str) -> tuple[ir.Model, Counter[str]]:
    """A fused copy, and how many of each kind of operator it has gained."""
    try:
        if len(probes.feeds) == 1:
            model = with_fixed_sizes(model)  # one run cannot tell which sizes are fixed
        probe = Probe(model, probes.feeds, runtime, label)
        result = model.clone()
        raise_opset(result, FUSED_OPSET)
        counts = _fuse(result, probe)
        if counts:
            require_same(probe.run_original, result, probes.trials, runtime)
    except FusionFailure:
        raise
    except QuantkitError as error:
        raise FusionFailure(one_line(error, 160)) from error
    return result if counts else model, counts


def _fuse(model: ir.Model, probe: Probe) -> Counter[str]:
    editor = Editor(model)
    unflatten_products(editor, probe)
    counts = Counter(norms=fuse_rms_norms(editor, probe), gelus=fuse_tanh_gelus(editor, probe))
    prune(model)
    counts["attention"] = fuse_attention(editor, probe)
    _tidy(model)
    fix_head_shapes(editor, probe)
    split_packed_products(editor)
    _tidy(model)
    share_equal_nodes(model)
    prune(model)
    infer_shapes(model)
    fold_constants(model, single_sizes=True)
    return +counts


def _tidy(model: ir.Model) -> None:
    try:
        model.graph.sort()
    except ValueError as error:
        raise FusionFailure("a mask depends on the attention that it is for") from error
    prune(model)


def require_same(
    original: Callable[[Feed], Outputs], model: ir.Model, trials: Sequence[FusionTrial], runtime: Runtime
) -> None:
    session = open_session(model, runtime, "the fused model", Settings("none", arena=False))
    for trial in trials:
        expected, actual = original(trial.feed), session.run(trial.feed)
        for name in list(expected)[: 1 if trial.is_padded else None]:
            sides = [each[name][:, -1] if trial.is_padded else each[name] for each in (expected, actual)]
            if not _is_same(*sides):
                raise FusionFailure(f"fused, its output {name!r} differs")


def _is_same(expected: Any, actual: Any) -> bool:
    if not isinstance(expected, np.ndarray):
        return True
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    is_signal = np.abs(expected.astype(np.float32)) < 1e15
    wanted, got = expected[is_signal].astype(np.float64), actual[is_signal]
    return bool(np.square(got - wanted).sum() <= np.square(wanted).sum() * 10 ** (-_SAME_DB / 10))
