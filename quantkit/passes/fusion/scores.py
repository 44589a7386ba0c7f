"""What lies between attention's two products: the scale, any soft cap, the masks and the Softmax."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.graph.attention import MASKING
from quantkit.graph.nodes import (
    array_of,
    attribute,
    input_of,
    is_constant,
    is_float,
    op,
    readers,
    scalar_of,
    subgraphs_of,
)
from quantkit.graph.symbolic.sizes import Shape, product
from quantkit.passes.fusion.matching import Analysis, NoMatch

_PASS_ON = ("Reshape", "Flatten", "Cast", "Identity")
_ADJUST = ("Mul", "Div", "Add", "Sub", "Max", "Where", "Tanh")
# However large their inputs are, the results of these are not.
_BOUNDED = ("Shape", "Softmax", "Sigmoid", "Tanh", "LayerNormalization", "RMSNormalization")
# No exporter puts more nodes than this between a product and the Softmax.
_LONGEST_PATH = 16
# Softmax gives a score this far below the others exactly nothing.
_HIDING_FILL = -1e3
# Adding a number this large to a score leaves nothing of the score in float32, as putting it in its place does.
_ABSORBING_FILL = -1e9
# Takes the place of a milder fill, which would not absorb the score.
_STRONG_FILL = -1e30


@dataclass(frozen=True)
class ScoreStep:
    node: ir.Node
    # The input that holds the scores.
    slot: int


@dataclass(frozen=True)
class ScorePath:
    """The nodes from the product of queries and keys to the product with the values, before they are understood."""

    first_product: ir.Node
    before_softmax: list[ScoreStep]
    softmax: ir.Node
    after_softmax: list[ir.Node]
    second_product: ir.Node

    @property
    def nodes(self) -> list[ir.Node]:
        before = [step.node for step in self.before_softmax]
        return [self.first_product, *before, self.softmax, *self.after_softmax, self.second_product]


@dataclass(frozen=True)
class MaskTerm:
    """One step of masking. `tensor` is added to the scores, or is the condition on which `fill` replaces them."""

    tensor: ir.Value
    # This is true if the scores were [batch x heads, queries, keys] at this step.
    has_merged_heads: bool
    # This is true if it is computed from a layer's output, as a gated or a relative position bias is.
    is_activation: bool
    fill: float | None = None
    fills_where_true: bool = False
    # The masked scores are multiplied by this before the next step of masking, or before the Softmax.
    factor_after: float = 1.0


@dataclass(frozen=True)
class Scoring:
    """The weights of the values are softmax(mask(cap * tanh(queries @ keys * scale / cap)))."""

    scale: float
    # Zero where there is no soft cap.
    cap: float
    masks: list[MaskTerm]
    # Whether a Max keeps the sum of two masks from becoming infinite.
    is_clamped: bool
    # Whether a row that is all -inf, and so comes out of the Softmax as NaN, is set to zero.
    zeroes_empty_rows: bool


def find_score_path(softmax: ir.Node) -> ScorePath | None:
    """Return the path through a Softmax that has a product of two activations on each side."""
    before = _steps_back_to_product(input_of(softmax), _LONGEST_PATH)
    after = _nodes_on_to_product(softmax.outputs[0])
    if before is None or after is None:
        return None
    first_product, steps = before
    return ScorePath(first_product, steps, softmax, after[:-1], after[-1])


def _is_product(node: ir.Node) -> bool:
    return op(node) == "MatMul" and not any(map(is_constant, node.inputs))


def _steps_back_to_product(value: ir.Value, most_steps: int) -> tuple[ir.Node, list[ScoreStep]] | None:
    node = value.producer()
    if node is not None and _is_product(node):
        return node, []
    if node is None or not most_steps or op(node) not in (*_PASS_ON, *_ADJUST):
        return None
    slots = [0] if op(node) in _PASS_ON else range(int(op(node) == "Where"), len(node.inputs))
    for slot in slots:
        if found := _steps_back_to_product(input_of(node, slot), most_steps - 1):
            first_product, steps = found
            return first_product, [*steps, ScoreStep(node, slot)]
    return None


def _nodes_on_to_product(weights: ir.Value) -> list[ir.Node] | None:
    for node in readers(weights):
        if _is_product(node) and node.inputs[0] is weights:
            return [node]
        guard = _nan_guard(node, weights)
        if (guard or op(node) in _PASS_ON) and (rest := _nodes_on_to_product(node.outputs[0])):
            return [*(guard or [node]), *rest]
    return None


def _nan_guard(node: ir.Node, weights: ir.Value) -> list[ir.Node]:
    """Return the two nodes of `where(isnan(weights), 0, weights)`, if this is its Where."""
    if op(node) != "Where" or node.inputs[2] is not weights or scalar_of(node.inputs[1]) != 0:
        return []
    test = input_of(node).producer()
    return [test, node] if test is not None and op(test) == "IsNaN" and test.inputs[0] is weights else []


def read_scoring(analysis: Analysis, path: ScorePath, layout: Shape) -> Scoring:
    """Work out what the path computes. `layout` is the scores' [batch, heads, queries, keys]."""
    _require_no_other_reader(path)
    _require_layout(analysis, path, layout)
    # The factor that the scores had when they met a Tanh, and the one that they have gained since.
    factor_inside_cap: float | None = None
    factor = 1.0
    masks: list[MaskTerm] = []
    is_clamped = False
    for index, step in enumerate(path.before_softmax):
        kind = op(step.node)
        if kind in ("Mul", "Div"):
            step_factor = _factor_of(analysis, step)
            if is_clamped and step_factor != 1:
                raise NoMatch("the scores are scaled after they are clipped")
            if masks:
                masks[-1] = replace(masks[-1], factor_after=masks[-1].factor_after * step_factor)
            factor *= step_factor
        elif kind == "Tanh":
            if masks or factor_inside_cap is not None:
                raise NoMatch("the scores are capped after the mask is added, or twice")
            factor_inside_cap = factor
            factor = 1.0
        elif kind in ("Add", "Where"):
            masks += _mask_terms(analysis, step, masks, path.before_softmax[index + 1 :])
        elif kind == "Max":
            _require_clamp(analysis, step)
            is_clamped = True
        elif kind == "Sub":
            raise NoMatch("a term is subtracted from the scores")
    factors = [factor, factor_inside_cap, *(term.factor_after for term in masks)]
    if any(each is not None and each <= 0 for each in factors):
        raise NoMatch("the scale of the scores is not positive")
    zeroes_empty_rows = any(op(node) == "IsNaN" for node in path.after_softmax)
    if factor_inside_cap is None:
        return Scoring(factor, 0.0, masks, is_clamped, zeroes_empty_rows)
    return Scoring(factor_inside_cap * factor, factor, masks, is_clamped, zeroes_empty_rows)


def _require_no_other_reader(path: ScorePath) -> None:
    nodes = path.nodes
    for node in nodes[:-1]:
        value = node.outputs[0]
        if value.is_graph_output() or not set(readers(value)) <= set(nodes):
            raise NoMatch("the scores or the attention weights are also used elsewhere")


def _require_layout(analysis: Analysis, path: ScorePath, layout: Shape) -> None:
    # A mask must meet the scores in a known layout. Elsewhere it is enough that each row stays whole.
    masking = [step.node for step in path.before_softmax if op(step.node) in ("Add", "Where")]
    needs_layout = {path.first_product, *masking, input_of(path.second_product).producer()}
    for node in path.nodes[:-1]:
        shape = analysis.facts.shape(node.outputs[0])
        has_whole_rows = shape[-1] == layout[-1] and product(shape) == product(layout)
        has_layout = shape in (layout, (product(layout[:2]), *layout[2:]))
        if not (has_layout if node in needs_layout else has_whole_rows):
            raise NoMatch("the scores are not laid out as [batch, heads, queries, keys]")
        if op(node) == "Cast" and attribute(node, "to") != ir.DataType.FLOAT:
            raise NoMatch("the scores are cast to another type")
    last_axis = len(analysis.facts.shape(path.softmax.outputs[0])) - 1
    if attribute(path.softmax, "axis", -1) not in (-1, last_axis):
        raise NoMatch("the Softmax is not over the keys")


def _factor_of(analysis: Analysis, step: ScoreStep) -> float:
    number = analysis.facts.scalar(input_of(step.node, 1 - step.slot))
    if not number:
        raise NoMatch("the scale of the scores is not a constant")
    if op(step.node) == "Mul":
        return number
    if step.slot != 0:
        raise NoMatch("a number is divided by the scores")
    return 1 / number


def _require_clamp(analysis: Analysis, step: ScoreStep) -> None:
    floor = analysis.facts.scalar(input_of(step.node, 1 - step.slot)) if len(step.node.inputs) == 2 else None
    if floor is None or floor >= _STRONG_FILL:
        raise NoMatch("the scores are clipped")


def _mask_terms(
    analysis: Analysis, step: ScoreStep, earlier: list[MaskTerm], later_steps: list[ScoreStep]
) -> list[MaskTerm]:
    node = step.node
    tensor = input_of(node) if op(node) == "Where" else input_of(node, 1 - step.slot)
    has_merged_heads = len(analysis.facts.shape(node.outputs[0])) == 3
    term = MaskTerm(tensor, has_merged_heads, analysis.is_activation(tensor))
    if op(node) == "Add":
        return [] if analysis.facts.scalar(tensor) == 0 else [term]
    fill = analysis.facts.scalar(input_of(node, 3 - step.slot))
    scalings = [later for later in later_steps if op(later.node) in ("Mul", "Div")]
    later_factor = math.prod(_factor_of(analysis, later) for later in scalings)
    if fill is None or max(fill, fill * later_factor) > _HIDING_FILL:
        raise NoMatch("some scores are replaced by a value that does not hide them")
    # The kernel can only add to the scores. In a row that is wholly masked, it shows if a fill was merely added.
    is_added_to_later = any(op(later.node) == "Add" for later in later_steps)
    if not is_added_to_later and not any(each.fill is None and may_hide(each.tensor) for each in earlier):
        fill = min(fill, _STRONG_FILL)
    elif fill > _ABSORBING_FILL:
        raise NoMatch(f"masked scores are replaced by {fill:g}, and so compete with those that another mask lowers")
    return [replace(term, fill=fill, fills_where_true=step.slot == 2)]


def may_hide(addend: ir.Value) -> bool:
    """Return whether an addend could be a mask, and not just a bias: whether a very large number can reach it."""
    seen = {addend}
    pending = [addend]
    while pending:
        value = pending.pop()
        node = value.producer()
        if (value.dtype is not None and not is_float(value)) or op(node) in _BOUNDED:
            continue
        if is_constant(value):
            numbers = array_of(value)
            # A large positive number makes a mask too, as in `(mask - 1) * 1e9`.
            if numbers.min(initial=0) <= MASKING or numbers.max(initial=0) >= -_HIDING_FILL:
                return True
            continue
        if node is None or op(node) == "ConstantOfShape" or subgraphs_of(node):
            return True
        inputs = [each for each in node.inputs if each is not None]
        pending += [each for each in inputs if each not in seen]
        seen.update(inputs)
    return False
