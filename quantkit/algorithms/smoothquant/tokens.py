"""SmoothQuant (Xiao et al., 2023) for products that are scaled at run time, chosen on the very rows that they read.

Channels are centred and evened out, and each token keeps a scale of its own only where that pays. The gains go into
the norm or the GLU that makes the tensor where that is possible, and into nodes of their own where it pays.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channels import fold_into_norm, rename
from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.plan import Plan
from quantkit.core.events import track
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.data.generated import is_cache
from quantkit.graph.editor import Editor, set_constant
from quantkit.graph.layers import Layer, Site, Weight, norm_sites
from quantkit.graph.nodes import array_of, dims, input_of, leading_to, name_of, op, readers, sole_reader, tensor_array
from quantkit.graph.operators import Family
from quantkit.graph.routers import find_routers
from quantkit.graph.trained import is_trained
from quantkit.numerics.rounding import PAIR_LIMITED_LEVELS
from quantkit.numerics.tokens import Rows, RowSource, Smoothing, smoothings

# The noise that one more node has to remove, as a share of the signal's power. While a model decodes, any node costs
# the same. On a prompt its cost grows with its width, and the two count alike at this one.
_PRICE_OF_A_NODE = 1e-4
_USUAL_WIDTH = 1500
# The noise of a layer with no other behind it is not diluted by a residual sum, and counts this many times.
_LAST_LAYER = 30
# A text encoder has few layers and never decodes, so a node costs it less. At 1, DistilBERT loses 3 dB for it.
_TEXT_ENCODER = 2
# Noise sends a few tokens to another expert, and those tokens then hold most of the model's error.
_MIXTURE_OF_EXPERTS = 10
# The predicted noise settles on this many rows of the input, and of the weights.
_TELLING_ROWS = 1024
_TELLING_WEIGHT_ROWS = 256
# With fewer, a channel's size is mostly chance.
_FEWEST_ROWS = 32


@dataclass(frozen=True)
class _Home:
    """What can take a tensor's gains at no cost."""

    norm: tuple[Site, Site | None] | None = None
    # In a GLU, the layer whose output is multiplied to make the tensor.
    multiplied: Layer | None = None


@dataclass(frozen=True)
class _Group:
    """Tensors that get the same gains, because their layers share weights, as in the branches of an If."""

    readers: dict[ir.Value, list[Layer]]
    homes: dict[ir.Value, _Home]
    # What its noise counts for.
    weight: float

    @property
    def layers(self) -> list[Layer]:
        return [layer for readers in self.readers.values() for layer in readers]

    @property
    def weights(self) -> dict[ir.Value, Weight]:
        return {layer.weight.value: layer.weight for layer in self.layers}

    def key(self, plan: Plan) -> tuple[object, ...]:
        """All that the choice of gains depends on, in any copy of the model."""
        layers = ((name_of(layer.node), plan.formats[layer.weight.value].format) for layer in self.layers)
        homes = ((bool(home.norm), bool(home.multiplied)) for home in self.homes.values())
        sources = map(name_of, self.readers)
        return *layers, *sources, *homes, self.weight, _tables(self.weights, self.layers, plan) is None


def smooth_tokens(draft: Draft) -> Changes:
    editor = Editor(draft.model)
    changes = Changes()
    for group, smoothing in list(_smoothings(draft)):
        if (smoothing.gains != 1).any() or smoothing.shift.any():
            _apply(editor, group, smoothing, draft, changes)
            changes.places += 1
    return changes


def token_scale_choices(draft: Draft) -> dict[str, Choice]:
    """Choose a fixed scale wherever its range is known and token scales do not pay. What was asked for stays."""
    plan = draft.plan
    choices = {}
    for group, smoothing in _smoothings(draft):
        seen = (source for source in group.readers if name_of(source) in draft.rows)
        for source, saved in zip(seen, smoothing.saved_by_tokens, strict=True):
            layers = group.readers[source]
            pays = saved * group.weight > _price_of_token_scales(layers)
            for layer in layers:
                own = plan.assignment.of(layer.node)
                precision = own.precision.dynamic(pays and plan.scheme.allows_token_scales)
                if own.precision.mode is Mode.DYNAMIC and not own.is_pinned:
                    choices[name_of(layer.node)] = replace(own, precision=precision)
    return choices


def _smoothings(draft: Draft) -> Iterator[tuple[_Group, Smoothing]]:
    groups = [] if is_trained(draft.model) or not draft.rows else _groups(draft.plan)
    unknown = [group for group in groups if group.key(draft.plan) not in draft.smoothings]
    for group in track(unknown, "Smoothing", len(unknown)) if unknown else ():
        draft.smoothings[group.key(draft.plan)] = _choose(group, draft)
    for group in groups:
        if smoothing := draft.smoothings[group.key(draft.plan)]:
            yield group, smoothing


def _groups(plan: Plan) -> list[_Group]:
    sharing: dict[ir.Value, list[Layer]] = {}
    for layer in plan.fitted_on_rows():
        members = list(dict.fromkeys([*sharing.get(layer.source, ()), *sharing.get(layer.weight.value, ()), layer]))
        sharing |= {key: members for each in members for key in (each.source, each.weight.value)}
    makers = {layer.result: layer for layer in plan.layers.values() if layer.is_linear}
    feeds_a_layer = leading_to(plan.layers, plan.model.graph.all_nodes())
    has_table = any(layer.family is Family.TABLE for layer in plan.layers.values())
    decodes = any(is_cache(name_of(value)) for value in plan.model.graph.inputs)
    worth = _TEXT_ENCODER if has_table and not decodes else 1
    if find_routers(plan.model):
        worth = _MIXTURE_OF_EXPERTS
    groups = []
    for members in {id(each): each for each in sharing.values()}.values():
        readers = {each.source: [other for other in members if other.source is each.source] for each in members}
        homes = {source: _home(source, own, makers) for source, own in readers.items()}
        is_last = feeds_a_layer.isdisjoint(each.node for each in members)
        groups.append(_Group(readers, homes, worth * (_LAST_LAYER if is_last else 1)))
    return groups


def _apply(editor: Editor, group: _Group, smoothing: Smoothing, draft: Draft, changes: Changes) -> None:
    tables = _tables(group.weights, group.layers, draft.plan)
    seen = {source: draft.rows.get(name_of(source)) for source in group.readers}
    for layer in group.layers if smoothing.shift.any() else ():
        _add_to_bias(editor, layer, -(array_of(layer.weight.value).transpose(layer.weight.order) @ smoothing.shift))
    for weight in group.weights.values():
        _scale_lazily(weight.value, (1 / smoothing.gains).reshape((1, -1) if weight.order == (0, 1) else (-1, 1)))
    for table in tables or ():
        editor.after(table.outputs[0], "Mul", [editor.constant(smoothing.gains, f"{table.name}_gains")], "restored")
    for source, layers in group.readers.items():
        smoothed = _transform(editor, source, layers, group.homes[source], smoothing)
        if rows := seen[source]:
            changes.rows[name_of(smoothed)] = partial(_transformed, rows, smoothing)


def _transformed(load: RowSource, smoothing: Smoothing) -> Rows:
    return load().transformed(smoothing.shift, smoothing.gains)


def _tables(weights: Mapping[ir.Value, Weight], layers: Sequence[Layer], plan: Plan) -> list[ir.Node] | None:
    """The lookups in tied weights, which can undo a gain. None if anything else reads those weights too."""
    direct = [node for value in weights for node in value.consumers()]
    behind = [reader for node in direct if op(node) == "Transpose" for reader in node.outputs[0].consumers()]
    others = [
        node for node in (*direct, *behind) if op(node) != "Transpose" and node not in {each.node for each in layers}
    ]
    tables = [node for node in others if op(node) == "Gather" and node in plan.layers and node in direct]
    same_way = all(layer.weight.order == weights[layer.weight.value].order for layer in layers)
    return (
        tables
        if tables == others and same_way and all(weights[input_of(node)].order == (0, 1) for node in tables)
        else None
    )


def _home(source: ir.Value, layers: Sequence[Layer], makers: Mapping[ir.Value, Layer]) -> _Home:
    if len(readers(source)) != len(layers) or source.is_graph_output():
        return _Home()
    made, channels = source, layers[0].weight.columns
    while op(maker := made.producer()) == "Reshape" and maker and sole_reader(input_of(maker)) is maker:
        made = input_of(maker)  # GPT-2 flattens its tokens; the norm's channels are still the last axis
    if norm := norm_sites(made, channels):
        return _Home(norm)
    product = source.producer()
    factors = (
        (value for value in product.inputs if value and len(value.uses()) == 1)
        if product and op(product) == "Mul"
        else ()
    )
    multiplied = (makers[value] for value in factors if value in makers and not value.is_graph_output())
    return _Home(
        multiplied=next((layer for layer in multiplied if layer.owns_weight and layer.weight.rows == channels), None)
    )


def _choose(group: _Group, draft: Draft) -> Smoothing | None:
    """None where too few rows were seen."""
    plan = draft.plan
    seen = (draft.rows[name_of(source)] for source in group.readers if name_of(source) in draft.rows)
    rows = [load().subsample(_TELLING_ROWS) for load in seen]
    if sum(len(each.values) for each in rows) < _FEWEST_ROWS:
        return None
    weights = group.weights.values()
    matrix = np.vstack([each.some_rows(_TELLING_WEIGHT_ROWS) for each in weights])
    form = plan.formats[max(weights, key=lambda each: each.size).value].format
    levels = form.type.steps / 2 if form.block_size else PAIR_LIMITED_LEVELS
    source, layers = next(iter(group.readers.items()))
    home = group.homes[source]
    of_input = _price(layers[0].weight.columns)
    of_gains = 0.0 if home.norm or home.multiplied else of_input
    of_shift = 0.0 if home.norm and home.norm[1] else of_input
    # Without token scales, the kernel adds a bias by itself.
    of_biases = _price(sum(layer.weight.rows for layer in layers)) * all(not layer.bias_site() for layer in layers)

    def cost(each: Smoothing) -> float:
        nodes = of_gains * bool((each.gains != 1).any()) + of_shift * bool(each.shift.any())
        with_token_scales = _price_of_token_scales(layers) + of_biases * bool(each.shift.any())
        return group.weight * each.noise + nodes + min(group.weight * max(each.saved_by_tokens), with_token_scales)

    trials = smoothings(rows, matrix, form.block_size, levels)
    may_change = plan.scheme.smooths and _tables(group.weights, group.layers, plan) is not None
    return min(trials, key=cost) if may_change else next(trials)


def _price(width: int) -> float:
    return _PRICE_OF_A_NODE * (1 + width / _USUAL_WIDTH) / 2


def _price_of_token_scales(layers: Sequence[Layer]) -> float:
    """Three passes over the input and a tiny node; and one over the output, whose bias the kernel then cannot add."""
    has_bias = any(layer.bias_site() for layer in layers)
    outputs = sum(layer.weight.rows for layer in layers)
    return 3 * _price(layers[0].weight.columns) + _price(0) + (1 + has_bias) * _price(outputs)


def _scale_lazily(value: ir.Value, factors: Array) -> None:
    """So that no second copy of the model's weights is ever held."""
    tensor = value.const_value
    assert tensor is not None
    set_constant(
        value, ir.LazyTensor(lambda: ir.Tensor(tensor_array(tensor) * factors), tensor.dtype, ir.Shape(dims(value)))
    )


def _add_to_bias(editor: Editor, layer: Layer, addend: Array) -> None:
    if layer.has_bias_input or layer.bias_site():
        layer.write_bias(editor, layer.bias() + addend)
    else:
        editor.after(layer.node.outputs[0], "Add", [editor.constant(addend, f"{layer.node.name}_bias")], "bias")


def _transform(
    editor: Editor, source: ir.Value, layers: Sequence[Layer], home: _Home, smoothing: Smoothing
) -> ir.Value:
    gains, shift = smoothing.gains, smoothing.shift * smoothing.gains
    if home.norm:
        fold_into_norm(editor, source, home.norm, gains, smoothing.shift)
        gains, shift = np.ones_like(gains), shift * (home.norm[1] is None)
    elif home.multiplied:
        _scale_lazily(home.multiplied.weight.value, home.multiplied.weight.broadcast(gains))
        if home.multiplied.bias_site():
            home.multiplied.write_bias(editor, home.multiplied.bias() * gains)
        rename(editor, source, "smoothed")
        gains = np.ones_like(gains)
    smoothed, producer = source, source.producer()
    for kind, numbers, idle in (("Mul", gains, 1), ("Add", shift, 0)):
        if (numbers != idle).any():
            node = editor.node(
                kind, [smoothed, editor.constant(numbers, f"{source.name}_{kind.lower()}")], f"{source.name}_smoothed"
            )
            anchor = layers[0].node.graph if all(each.node.graph is layers[0].node.graph for each in layers) else None
            if anchor is not None:
                layers[0].node.prepend(node)
            else:
                (producer.append if producer else editor.model.graph[0].prepend)(node)
            smoothed, producer = node.outputs[0], node
            smoothed.type, smoothed.shape = source.type, source.shape
    for layer in layers:
        layer.node.replace_input_with(0, smoothed)
    return smoothed
