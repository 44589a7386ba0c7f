"""Smoothing for matrix products whose input is scaled at run time, chosen on the very rows that they read.

Channels are centred and evened out, and each token keeps a scale of its own only where that pays. The gains go into
the norm or the GLU that makes the tensor where that is possible, and into nodes of their own where it pays.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.core.events import track
from quantkit.core.modes import Mode
from quantkit.core.numerics.tokens import Rows, RowSource, Smoothing, smoothings
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, set_constant
from quantkit.graph.layers import Layer, Site, Weight, norm_sites
from quantkit.graph.nodes import dims, input_of, name_of, op, readers, sole_reader, tensor_array
from quantkit.graph.trained import is_trained
from quantkit.quantize.algorithms.channels import fold_into_norm, rename
from quantkit.quantize.draft import Changes, Draft
from quantkit.quantize.plan.plan import Plan

# The noise that one more node has to remove, as a share of the signal's power.
_PRICE_OF_A_NODE = 1e-5
# Scaling tokens takes this many nodes for a tensor, and one more for each layer that reads it.
_NODES_TO_SCALE = 4
_TELLING_ROWS, _TELLING_WEIGHT_ROWS, _FEWEST_ROWS = 2048, 512, 32
# The largest code of a pair-limited row is about this.
_WEIGHT_LEVELS = 100.0

# The layers that read each tensor. Several tensors are one group where their layers share weights, as in an If.
Group = dict[ir.Value, list[Layer]]


def smooth_tokens(draft: Draft) -> Changes:
    if is_trained(draft.model):
        return Changes()
    editor, changes = Editor(draft.model), Changes()
    groups = _groups(draft.plan) if draft.rows else []
    makers = {layer.result: layer for layer in draft.plan.layers.values() if layer.is_linear}
    for group in track(groups, "Smoothing", len(groups)) if groups else ():
        _smooth_group(editor, group, makers, draft, changes)
    return changes


def _groups(plan: Plan) -> list[Group]:
    groups: dict[ir.Value, list[Layer]] = {}
    for layer in plan.fitted_on_rows():
        merged = [*groups.get(layer.source, ()), *groups.get(layer.weight.value, ()), layer]
        members = list(dict.fromkeys(merged))
        groups |= {key: members for each in members for key in (each.source, each.weight.value)}
    found = []
    for members in {id(each): each for each in groups.values()}.values():
        found.append({each.source: [other for other in members if other.source is each.source] for each in members})
    return found


def _smooth_group(
    editor: Editor, group: Group, makers: Mapping[ir.Value, Layer], draft: Draft, changes: Changes
) -> None:
    plan, layers = draft.plan, [layer for readers in group.values() for layer in readers]
    seen = {source: draft.rows[name_of(source)] for source in group if name_of(source) in draft.rows}
    rows = [load().first(_TELLING_ROWS) for load in seen.values()]
    if sum(len(each.values) for each in rows) < _FEWEST_ROWS:
        return
    weights = {layer.weight.value: layer.weight for layer in layers}
    tables = _tables(weights, layers, plan)
    homes = {source: _home(source, readers, makers) for source, readers in group.items()}
    best = _choose(
        rows, list(weights.values()), group, homes, plan, tables is not None and "smooth" not in plan.scheme.skip
    )
    for source, saved in zip(seen, best.saved_by_tokens, strict=True):
        per_token = (
            saved > _PRICE_OF_A_NODE * (_NODES_TO_SCALE + len(group[source])) and "token-scales" not in plan.scheme.skip
        )
        for layer in (layer for layer in group[source] if plan.mode(layer.node) is Mode.DYNAMIC):
            own = plan.placements[layer.node]
            changes.placements[layer.node] = replace(own, precision=own.precision.dynamic(per_token))
    changes.places += 1
    if (best.gains == 1).all() and not best.shift.any():
        return
    for layer in layers if best.shift.any() else ():
        _add_to_bias(editor, layer, -(layer.weight.matrix() @ best.shift))
    for weight in weights.values():
        _scale_lazily(weight.value, (1 / best.gains).reshape((1, -1) if weight.order == (0, 1) else (-1, 1)))
    for table in tables or ():
        editor.after(table.outputs[0], "Mul", [editor.constant(best.gains, f"{table.name}_gains")], "restored")
    for source, own_layers in group.items():
        smoothed = _transform(editor, source, own_layers, homes[source], best)
        if source in seen:
            changes.rows[name_of(smoothed)] = partial(_transformed, seen[source], best)


def _transformed(load: RowSource, smoothing: Smoothing) -> Rows:
    rows = load()
    return Rows((rows.values + smoothing.shift) * smoothing.gains, rows.starts)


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


@dataclass(frozen=True)
class _Home:
    """What can take a tensor's gains at no cost."""

    norm: tuple[Site, Site | None] | None = None
    # In a GLU, the layer whose output is multiplied to make the tensor.
    multiplied: Layer | None = None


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


def _choose(
    rows: Sequence[Rows],
    weights: Sequence[Weight],
    group: Group,
    homes: Mapping[ir.Value, _Home],
    plan: Plan,
    may_change: bool,
) -> Smoothing:
    matrix = np.vstack([each.matrix()[:: -(-each.rows // _TELLING_WEIGHT_ROWS)] for each in weights])
    form = plan.formats[max(weights, key=lambda each: each.size).value].format
    levels = form.type.steps / 2 if form.block_size else _WEIGHT_LEVELS
    source, layers = next(iter(group.items()))
    home = homes[source]
    nodes_to_gain = not (home.norm or home.multiplied)
    nodes_to_shift = (not (home.norm and home.norm[1])) + sum(not layer.bias_site() for layer in layers)

    def cost(each: Smoothing) -> float:
        nodes = nodes_to_gain * bool((each.gains != 1).any()) + nodes_to_shift * bool(each.shift.any())
        scaling = _PRICE_OF_A_NODE * (_NODES_TO_SCALE + len(layers))
        return each.noise + _PRICE_OF_A_NODE * nodes + min(max(each.saved_by_tokens), scaling)

    trials = (each for centred in (False, True) for each in smoothings(rows, matrix, form.block_size, levels, centred))
    return min(trials, key=cost) if may_change else next(trials)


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
