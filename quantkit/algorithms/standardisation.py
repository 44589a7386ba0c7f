"""Features in different units, such as an age beside an income, are brought to one size before they are rounded.

Both passes act only where the statistics or the weights show such features, so other models gain no node.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channels import along_axis
from quantkit.backend.draft import Changes, Draft, run_passes
from quantkit.backend.plan.plan import Plan
from quantkit.calibration.layer_inputs import input_stats
from quantkit.calibration.statistics import TensorStats
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.affine import is_padded
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import array_of, dims, is_constant, name_of, op
from quantkit.graph.operators import Family
from quantkit.graph.raw_features import raw_features
from quantkit.graph.trained import is_trained
from quantkit.numerics.tokens import RowSource
from quantkit.numerics.units import (
    FeatureStats,
    Standardisation,
    are_alike_in_most_rows,
    far_means,
    means_from_bias,
    standardise_by_statistics,
    standardise_by_weights,
    standardise_columns,
)

# Training leaves the weights of hidden units less even than those of raw features, and they still round well.
_TOLERATED_HIDDEN_IMBALANCE = 12.0


def standardise_tables(draft: Draft) -> Changes:
    """Store a table's columns at one size, and restore them behind each lookup.

    This is for a table of features. One that is only added to others or normalised loses nothing by small columns.
    """
    plan = draft.plan
    editor = Editor(draft.model)
    changes = Changes()
    if is_trained(draft.model) or plan.scheme.target.npu_ops:
        return changes
    feature_lookups = _lookups_of_features(draft.model)
    tables = {layer.weight.value: layer.weight for node, layer in plan.layers.items() if node in feature_lookups}
    for value, weight in tables.items():
        lookups = list(value.consumers())
        if not all(op(node) == "Gather" and node in plan.layers for node in lookups):
            continue
        table = array_of(value)
        change = standardise_columns(table)
        if change is None:
            continue
        weight.write((table + change.shift.astype(np.float32)) * change.gains.astype(np.float32))
        sizes = editor.constant((1 / change.gains).astype(np.float32), f"{value.name}_column_sizes")
        centres = editor.constant((-change.shift).astype(np.float32), f"{value.name}_column_centres")
        for lookup in lookups:
            scaled = editor.after(lookup.outputs[0], "Mul", [sizes], "scaled")
            editor.after(scaled.outputs[0], "Add", [centres], "restored")
        changes.places += 1
    return changes


def _lookups_of_features(model: ir.Model) -> set[ir.Node]:
    """Return the lookups whose columns reach a layer, an output or a factor for each column as raw features."""
    layers = find_layers(model)
    lookups_by_tensor = raw_features(model, layers)
    tensors = [layer.source for layer in layers.values()]
    tensors.extend(model.graph.outputs)
    tensors += [value for value in lookups_by_tensor if any(map(_rescales_columns, value.consumers()))]
    lookups: set[ir.Node] = set()
    for value in tensors:
        lookups.update(lookups_by_tensor.get(value, ()))
    return lookups


def _rescales_columns(node: ir.Node) -> bool:
    """Return whether the node gives each column a factor of its own, so that a small column may become large."""
    if op(node) in ("Mul", "Div"):
        return any(value is not None and is_constant(value) and math.prod(dims(value)) > 1 for value in node.inputs)
    return node.op_type in ("BatchNormalization", "Scaler")


def standardise_features(draft: Draft) -> Changes:
    """Put a scale and a shift in front of each layer whose features are unlike, and undo them in its weights."""
    plan = draft.plan
    editor = Editor(draft.model)
    changes = Changes()
    # An NPU would round the features before they are scaled, so nothing would be won.
    if is_trained(draft.model) or plan.scheme.target.npu_ops:
        return changes
    raw = raw_features(draft.model, find_layers(draft.model))
    for layer in plan.layers.values():
        is_product = layer.is_linear or layer.family is Family.RECURRENT
        reads_float_activation = not is_constant(layer.source) and layer.source not in plan.writers
        if not (is_product and layer.owns_weight and reads_float_activation):
            continue
        if change := _choose(layer, draft, is_raw=layer.source in raw):
            _apply(editor, layer, change, draft, changes)
            changes.places += 1
    return changes


def has_unlike_features(plan: Plan) -> bool:
    """Return whether either pass would act with no data."""
    copy = plan.clone()
    _, places = run_passes(Draft(copy.model, copy), (standardise_tables, standardise_features))
    return any(places.values())


def _choose(layer: Layer, draft: Draft, is_raw: bool) -> Standardisation | None:
    """Return the scales and shifts for a layer's input, or None if it needs none.

    A calibrated layer goes by its input's statistics, and any other by the sizes of its weights.
    `is_raw` says that the input holds features in their own units, and not hidden units.
    """
    plan = draft.plan
    if plan.mode(layer.node) is Mode.INTEGER:
        stats = input_stats(layer, draft.statistics)
        number_type = plan.activations(layer.node).type
        if not is_raw or stats is None or number_type.is_float:
            return None
        return standardise_by_statistics(_features(stats), _weight_sizes(layer), _may_shift(layer), number_type.steps)
    if layer.is_depthwise:
        return None
    rows = draft.rows.get(name_of(layer.source))
    if is_raw:
        means = _means(layer, rows)
        if means is None and are_alike_in_most_rows(_by_feature(layer)):
            return None
        return standardise_by_weights(_weight_sizes(layer), means)
    # With samples, SmoothQuant chooses the scales of hidden units.
    if layer.family is Family.MATRIX and not layer.reads_tokens and rows is None:
        return standardise_by_weights(_weight_sizes(layer), None, _TOLERATED_HIDDEN_IMBALANCE)
    return None


def _means(layer: Layer, rows: RowSource | None) -> Array | None:
    """Return the means of the layer's raw features, if they can be found and lie far enough from zero to matter."""
    if not _may_shift(layer) or layer.groups > 1:
        return None
    means = means_from_bias(_by_feature(layer)[0].sum(1), layer.bias())
    if means is None and rows is not None:
        return far_means(rows().values, _weight_sizes(layer))
    return means


def _may_shift(layer: Layer) -> bool:
    """Return whether the layer's bias can undo a shift. Padding is added behind the shift, so there it cannot."""
    if layer.kernel:
        return not is_padded(layer.node)
    return layer.family is Family.MATRIX and (layer.has_bias_input or layer.bias_site() is not None)


def _features(stats: TensorStats) -> FeatureStats:
    """Return each feature's range, mean and variance. A variance that was lost is estimated from the range."""
    low = stats.low.astype(np.float64)
    high = stats.high.astype(np.float64)
    # The sums are of float32, so the variance of a feature that lies far from zero can be all rounding error.
    is_lost = stats.variance < 1e-5 * np.square(stats.mean)
    variance = np.where(is_lost, np.square((high - low) / 5), stats.variance)
    return FeatureStats(low, high, np.clip(stats.mean, low, high), variance)


def _by_feature(layer: Layer) -> Array:
    """Return the weights as [groups, rows of a group, taps, features of a group]."""
    weight = layer.weight
    features = weight.shape[weight.order[-1]]
    return weight.matrix().reshape(layer.groups, weight.rows // layer.groups, -1, features)


def _weight_sizes(layer: Layer) -> Array:
    """Return the norm of each feature's weights."""
    weights = _by_feature(layer)
    sizes: Array = np.sqrt(np.einsum("grtf,grtf->gf", weights, weights, dtype=np.float64)).reshape(-1)
    return sizes


def _apply(editor: Editor, layer: Layer, change: Standardisation, draft: Draft, changes: Changes) -> None:
    """Make the layer read (input + shift) * scales, and undo both in its weights and its bias."""
    node = layer.node
    source = layer.source
    stats = input_stats(layer, draft.statistics)
    weights = _by_feature(layer)
    per_feature = (layer.groups, 1, 1, -1)
    if change.shift.any():
        output_shift = (weights * change.shift.reshape(per_feature)).sum((2, 3)).reshape(-1)
        layer.write_bias(editor, layer.bias() - output_shift)
    layer.weight.write(layer.weight.tensor(weights / change.gains.reshape(per_feature)))
    # A Mul and then an Add are how a norm ends, so smoothing can later fold its own scales into them.
    steps = [("Mul", "gains", change.gains)]
    if change.shift.any():
        steps.append(("Add", "shift", change.shift * change.gains))
    result: ir.Value = source
    for op_type, role, numbers in steps:
        shaped = along_axis(numbers, layer.channel_axis, 2 + len(layer.kernel))
        constant = editor.constant(shaped, f"{source.name}_{role}")
        result = editor.before(node, op_type, [result, constant], f"{source.name}_standardised")
        result.type = source.type
        result.shape = source.shape
    node.replace_input_with(0, result)
    if stats is not None:
        expected = _features(stats).widened()
        widened = replace(stats, low=expected.low, high=expected.high)
        changes.statistics[name_of(result)] = widened.transformed(change.gains, change.shift * change.gains)
