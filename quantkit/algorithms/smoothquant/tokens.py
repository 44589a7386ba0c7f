"""SmoothQuant for dynamically quantized and block-wise layers chooses its scales on the very rows that they read.

Channels are centred and evened out, and each token keeps a scale of its own only where that pays. The smoothing
scales fold into the norm or the GLU that makes the tensor where that is possible, and get nodes where that pays.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channels import fold_into_norm, rename
from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.plan import Plan
from quantkit.core.events import track
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, set_constant
from quantkit.graph.layers import Layer, Site, Weight, norm_sites
from quantkit.graph.nodes import array_of, dims, input_of, leading_to, name_of, op, readers, sole_reader, tensor_array
from quantkit.graph.operators import Family
from quantkit.graph.routers import find_routers
from quantkit.graph.trained import is_trained
from quantkit.numerics.rounding import PAIR_LIMITED_LEVELS
from quantkit.numerics.tokens import Rows, RowSource, Smoothing, smoothings

# One more node has to remove this much noise, as a share of the signal's power.
_PRICE_OF_A_NODE = 1e-4
# While a model decodes, any node costs the same. On a prompt its cost grows with its width. At this width the two
# costs count alike.
_USUAL_WIDTH = 1500
# The noise of a layer with no other behind it is not diluted by a residual sum, and counts this many times.
_LAST_LAYER_IMPORTANCE = 30
# A text encoder has few layers and never decodes, so a node costs it less. At 1, DistilBERT loses 3 dB for it.
_TEXT_ENCODER_IMPORTANCE = 2
# Noise sends a few tokens to another expert, and those tokens then hold most of the model's error.
_MIXTURE_OF_EXPERTS_IMPORTANCE = 10
# The predicted noise settles on this many rows of the input, and of the weights.
_SAMPLED_INPUT_ROWS = 1024
_SAMPLED_WEIGHT_ROWS = 256
# With fewer rows than this, a channel's size is mostly chance.
_FEWEST_ROWS = 32


@dataclass(frozen=True)
class _FoldTarget:
    """A fold target takes a tensor's smoothing scales into its own constants, at no cost. At most one field is set."""

    # The weight and the bias of the norm that makes the tensor.
    norm: tuple[Site, Site | None] | None = None
    # In a GLU, the layer whose output is multiplied by the gate to make the tensor.
    up_projection: Layer | None = None

    @property
    def takes_scales(self) -> bool:
        return self.norm is not None or self.up_projection is not None

    @property
    def takes_shift(self) -> bool:
        """Return whether it is a norm with a bias."""
        return self.norm is not None and self.norm[1] is not None


@dataclass(frozen=True)
class _Group:
    """A group's tensors get the same scales, because their layers share weights, as in the branches of an If."""

    # The layers that read each tensor.
    readers: dict[ir.Value, list[Layer]]
    fold_targets: dict[ir.Value, _FoldTarget]
    # The group's noise counts this many times against the price of a node.
    importance: float

    @property
    def layers(self) -> list[Layer]:
        return list(chain.from_iterable(self.readers.values()))

    @property
    def weights(self) -> dict[ir.Value, Weight]:
        return {layer.weight.value: layer.weight for layer in self.layers}

    def key(self, plan: Plan) -> tuple[object, ...]:
        """Return all that the choice of scales depends on, as a cache key that holds in any copy of the model."""
        formats = [(name_of(layer.node), plan.formats[layer.weight.value].format) for layer in self.layers]
        sources = [name_of(source) for source in self.readers]
        fold_targets = [(bool(target.norm), bool(target.up_projection)) for target in self.fold_targets.values()]
        has_fixed_weights = _tied_lookups(self.weights, self.layers, plan) is None
        return *formats, *sources, *fold_targets, self.importance, has_fixed_weights


def smooth_tokens(draft: Draft) -> Changes:
    """Shift and scale the channels of each layer input for which that pays, and undo it in the layers."""
    editor = Editor(draft.model)
    changes = Changes()
    # Applying a smoothing renames tensors, so all are looked up before the first is applied.
    for group, smoothing in list(_smoothings(draft)):
        if _changes_scales(smoothing) or smoothing.shift.any():
            _apply(editor, group, smoothing, draft, changes)
            changes.places += 1
    return changes


def token_scale_choices(draft: Draft) -> dict[str, Choice]:
    """Choose a fixed scale wherever its range is known and token scales do not pay. What was asked for stays."""
    plan = draft.plan
    choices = {}
    for group, smoothing in _smoothings(draft):
        observed_sources = [source for source in group.readers if name_of(source) in draft.rows]
        for source, saved_noise in zip(observed_sources, smoothing.saved_by_tokens, strict=True):
            layers = group.readers[source]
            pays = saved_noise * group.importance > _price_of_token_scales(layers)
            for layer in layers:
                own = plan.assignment.of(layer.node)
                precision = own.precision.dynamic(pays and plan.scheme.allows_token_scales)
                if own.precision.mode is Mode.DYNAMIC and not own.is_pinned:
                    choices[name_of(layer.node)] = replace(own, precision=precision)
    return choices


def _changes_scales(smoothing: Smoothing) -> bool:
    return bool((smoothing.gains != 1).any())


def _smoothings(draft: Draft) -> Iterator[tuple[_Group, Smoothing]]:
    """Yield each group with its best smoothing. The draft caches these, since choosing one is slow."""
    if is_trained(draft.model) or not draft.rows:
        return
    groups = _find_groups(draft.plan)
    uncached = [group for group in groups if group.key(draft.plan) not in draft.smoothings]
    if uncached:
        for group in track(uncached, "Smoothing", len(uncached)):
            draft.smoothings[group.key(draft.plan)] = _choose_smoothing(group, draft)
    for group in groups:
        if smoothing := draft.smoothings[group.key(draft.plan)]:
            yield group, smoothing


def _find_groups(plan: Plan) -> list[_Group]:
    """Group the layers that must share smoothing scales, and find where each of their inputs can fold them."""
    layer_by_result = {layer.result: layer for layer in plan.layers.values() if layer.is_linear}
    feeds_a_layer = leading_to(plan.layers, plan.model.graph.all_nodes())
    has_table = any(layer.family is Family.TABLE for layer in plan.layers.values())
    model_importance = _TEXT_ENCODER_IMPORTANCE if has_table and not plan.decodes else 1
    if find_routers(plan.model):
        model_importance = _MIXTURE_OF_EXPERTS_IMPORTANCE
    groups = []
    for members in _connected_layers(plan.fitted_on_rows()):
        layers_by_source: dict[ir.Value, list[Layer]] = {}
        for layer in members:
            layers_by_source.setdefault(layer.source, []).append(layer)
        fold_targets = {
            source: _find_fold_target(source, layers, layer_by_result) for source, layers in layers_by_source.items()
        }
        importance = model_importance
        if feeds_a_layer.isdisjoint(layer.node for layer in members):
            importance *= _LAST_LAYER_IMPORTANCE
        groups.append(_Group(layers_by_source, fold_targets, importance))
    return groups


def _connected_layers(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Split the layers into the sets that are connected by a shared input or by shared weights."""
    members_of: dict[ir.Value, list[Layer]] = {}
    for layer in layers:
        same_input = members_of.get(layer.source, ())
        same_weights = members_of.get(layer.weight.value, ())
        members = list(dict.fromkeys([*same_input, *same_weights, layer]))
        for member in members:
            members_of[member.source] = members
            members_of[member.weight.value] = members
    distinct = {id(members): members for members in members_of.values()}
    return list(distinct.values())


def _find_fold_target(
    source: ir.Value, layers: Sequence[Layer], layer_by_result: Mapping[ir.Value, Layer]
) -> _FoldTarget:
    """Find the norm or the GLU that makes a tensor. Neither can take scales if others than these layers read it."""
    if len(readers(source)) != len(layers) or source.is_graph_output():
        return _FoldTarget()
    channels = layers[0].weight.columns
    # GPT-2 flattens its tokens behind the norm, whose channels are still the last axis.
    if norm := norm_sites(_before_reshapes(source), channels):
        return _FoldTarget(norm)
    product = source.producer()
    if product is None or op(product) != "Mul":
        return _FoldTarget()
    for factor in product.inputs:
        if factor is None or len(factor.uses()) != 1 or factor.is_graph_output():
            continue
        layer = layer_by_result.get(factor)
        if layer is not None and layer.owns_weight and layer.weight.rows == channels:
            return _FoldTarget(up_projection=layer)
    return _FoldTarget()


def _before_reshapes(value: ir.Value) -> ir.Value:
    """Follow a tensor back through the Reshapes that are the only readers of their inputs."""
    producer = value.producer()
    if producer is not None and op(producer) == "Reshape" and sole_reader(input_of(producer)) is producer:
        return _before_reshapes(input_of(producer))
    return value


def _tied_lookups(weights: Mapping[ir.Value, Weight], layers: Sequence[Layer], plan: Plan) -> list[ir.Node] | None:
    """Return the Gathers that use these layers' weights as an embedding table. A Mul behind each can undo the scales.

    Return None if the weights cannot be rescaled, because anything else reads them or their readers' axes differ.
    """
    direct_readers: list[ir.Node] = []
    for value in weights:
        direct_readers += value.consumers()
    all_readers = list(direct_readers)
    for node in direct_readers:
        if op(node) == "Transpose":
            all_readers += node.outputs[0].consumers()

    layer_nodes = {layer.node for layer in layers}
    lookups = []
    for node in all_readers:
        if op(node) == "Transpose" or node in layer_nodes:
            continue
        if op(node) != "Gather" or node not in plan.layers or node not in direct_readers:
            return None
        lookups.append(node)
    if any(layer.weight.order != weights[layer.weight.value].order for layer in layers):
        return None
    # A lookup takes whole rows of the stored tensor, so the scaled channels have to be its columns.
    if any(weights[input_of(lookup)].order != (0, 1) for lookup in lookups):
        return None
    return lookups


def _choose_smoothing(group: _Group, draft: Draft) -> Smoothing | None:
    """Return the smoothing with the least sum of noise and price of added nodes, or None if too few rows were seen."""
    plan = draft.plan
    inputs = []
    for source in group.readers:
        if name_of(source) in draft.rows:
            inputs.append(draft.rows[name_of(source)]().subsample(_SAMPLED_INPUT_ROWS))
    if sum(len(rows.values) for rows in inputs) < _FEWEST_ROWS:
        return None
    weights = group.weights.values()
    matrix = np.vstack([weight.some_rows(_SAMPLED_WEIGHT_ROWS) for weight in weights])
    largest_weight = max(weights, key=lambda weight: weight.size)
    form = plan.formats[largest_weight.value].format
    levels = form.type.steps / 2 if form.block_size else PAIR_LIMITED_LEVELS

    trials = smoothings(inputs, matrix, form.block_size, levels)
    may_change = plan.scheme.smooths and _tied_lookups(group.weights, group.layers, plan) is not None
    if not may_change:
        # The first trial leaves the tensor as it is. It still tells what token scales would save.
        return next(trials)
    return min(trials, key=partial(_cost, group))


def _cost(group: _Group, smoothing: Smoothing) -> float:
    """Add up a smoothing's noise and the price of the nodes that it needs, with or without token scales."""
    source, layers = next(iter(group.readers.items()))
    fold_target = group.fold_targets[source]
    is_shifted = smoothing.shift.any()
    price_on_input = _price_of_node(layers[0].weight.columns)
    price_of_nodes = 0.0
    if _changes_scales(smoothing) and not fold_target.takes_scales:
        price_of_nodes += price_on_input
    if is_shifted and not fold_target.takes_shift:
        price_of_nodes += price_on_input

    with_token_scales = _price_of_token_scales(layers)
    # A shift needs a bias to undo it. Without token scales, the kernel adds that bias by itself.
    if is_shifted and not any(layer.bias_site() for layer in layers):
        with_token_scales += _price_of_node(sum(layer.weight.rows for layer in layers))
    # Evening out the tokens counts even where they will get scales of their own, since it also centres the channels.
    without_token_scales = group.importance * smoothing.unevenness
    return group.importance * smoothing.noise + price_of_nodes + min(without_token_scales, with_token_scales)


def _price_of_node(width: int) -> float:
    """Return the noise that an element-wise node on this many channels has to remove to be worth its time."""
    return _PRICE_OF_A_NODE * (1 + width / _USUAL_WIDTH) / 2


def _price_of_token_scales(layers: Sequence[Layer]) -> float:
    """Return the price of the nodes that give these layers' input a scale for each token.

    They make three passes over the input, work on the scales alone once, and make one pass over the outputs.
    A bias takes another pass, since the kernel then cannot add it.
    """
    input_width = layers[0].weight.columns
    output_width = sum(layer.weight.rows for layer in layers)
    output_passes = 2 if any(layer.bias_site() for layer in layers) else 1
    return 3 * _price_of_node(input_width) + _price_of_node(0) + output_passes * _price_of_node(output_width)


def _apply(editor: Editor, group: _Group, smoothing: Smoothing, draft: Draft, changes: Changes) -> None:
    """Smooth the group's tensors, and undo that in its layers, so that the float function stays the same."""
    lookups = _tied_lookups(group.weights, group.layers, draft.plan)
    # The rows are filed under the tensors' names, which smoothing changes.
    row_sources = {source: draft.rows.get(name_of(source)) for source in group.readers}
    if smoothing.shift.any():
        for layer in group.layers:
            output_shift = array_of(layer.weight.value).transpose(layer.weight.order) @ smoothing.shift
            _add_to_bias(editor, layer, -output_shift)
    for weight in group.weights.values():
        along_inputs = (1, -1) if weight.order == (0, 1) else (-1, 1)
        _scale_lazily(weight.value, (1 / smoothing.gains).reshape(along_inputs))
    for lookup in lookups or ():
        scales = editor.constant(smoothing.gains, f"{lookup.name}_gains")
        editor.after(lookup.outputs[0], "Mul", [scales], "restored")
    for source, layers in group.readers.items():
        smoothed = _smooth_tensor(editor, source, layers, group.fold_targets[source], smoothing)
        if load_rows := row_sources[source]:
            changes.rows[name_of(smoothed)] = partial(_load_smoothed_rows, load_rows, smoothing)


def _load_smoothed_rows(load: RowSource, smoothing: Smoothing) -> Rows:
    return load().transformed(smoothing.shift, smoothing.gains)


def _scale_lazily(value: ir.Value, factors: Array) -> None:
    """Multiply a constant whenever it is read, so that no second copy of the model's weights is ever held."""
    tensor = value.const_value
    assert tensor is not None
    scaled = ir.LazyTensor(lambda: ir.Tensor(tensor_array(tensor) * factors), tensor.dtype, ir.Shape(dims(value)))
    set_constant(value, scaled)


def _add_to_bias(editor: Editor, layer: Layer, addend: Array) -> None:
    """Add to the layer's bias, or put an Add behind a layer that has no place for one."""
    if layer.has_bias_input or layer.bias_site():
        layer.write_bias(editor, layer.bias() + addend)
    else:
        editor.after(layer.node.outputs[0], "Add", [editor.constant(addend, f"{layer.node.name}_bias")], "bias")


def _smooth_tensor(
    editor: Editor, source: ir.Value, layers: Sequence[Layer], fold_target: _FoldTarget, smoothing: Smoothing
) -> ir.Value:
    """Make the layers read (source + shift) * scales, and return that tensor. What cannot be folded gets a node."""
    scales = smoothing.gains
    if fold_target.norm:
        fold_into_norm(editor, source, fold_target.norm, scales, smoothing.shift)
    elif projection := fold_target.up_projection:
        _scale_lazily(projection.weight.value, projection.weight.broadcast(scales))
        if projection.bias_site():
            projection.write_bias(editor, projection.bias() * scales)
        rename(editor, source, "smoothed")

    remaining_steps = []
    if not fold_target.takes_scales and _changes_scales(smoothing):
        remaining_steps.append(("Mul", scales))
    scaled_shift = smoothing.shift * scales
    if not fold_target.takes_shift and scaled_shift.any():
        remaining_steps.append(("Add", scaled_shift))
    smoothed = source
    for op_type, numbers in remaining_steps:
        constant = editor.constant(numbers, f"{source.name}_{op_type.lower()}")
        node = editor.node(op_type, [smoothed, constant], f"{source.name}_smoothed")
        _insert_before_layers(editor, node, layers)
        smoothed = node.outputs[0]
        smoothed.type = source.type
        smoothed.shape = source.shape
    for layer in layers:
        layer.node.replace_input_with(0, smoothed)
    return smoothed


def _insert_before_layers(editor: Editor, node: ir.Node, layers: Sequence[Layer]) -> None:
    """Put a node where all the layers can read it: before the first, or behind its input if their graphs differ."""
    first = layers[0].node
    producer = input_of(node).producer()
    if all(layer.node.graph is first.graph for layer in layers):
        first.prepend(node)
    elif producer is not None:
        producer.append(node)
    else:
        editor.model.graph[0].prepend(node)
