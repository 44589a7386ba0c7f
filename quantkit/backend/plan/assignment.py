"""An assignment holds the precision that is asked of each node. Flags make one, and a search makes others from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.backend.plan.precision import IN_FLOAT, Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.selection import Selection
from quantkit.backend.plan.slow_convolutions import slow_convolutions
from quantkit.core.modes import Mode
from quantkit.graph.attention import find_attention
from quantkit.graph.fragile import angle_layers, exact_tables, fragile_nodes
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.lengths import deciding_lengths
from quantkit.graph.nodes import input_specs, is_convolution, name_of, op
from quantkit.graph.operators import Family
from quantkit.graph.raw_features import layers_with_hidden_offsets
from quantkit.graph.routers import find_routers
from quantkit.graph.trained import is_trained

# Above this share of a model's weights, the products of tokens set its speed.
_MOSTLY = 0.5
# Above this share, nothing else matters for its speed.
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Choice:
    """A choice is the precision that is asked of one node."""

    precision: Precision
    # This says why the precision differs from the default.
    reason: Reason | None = None
    # This is true if a saved plan names the node.
    in_plan: bool = False

    @property
    def is_pinned(self) -> bool:
        """Return whether a plan or a measurement at the output chose this, so that no estimate may change it."""
        return self.in_plan or self.reason in (Reason.PLAN, Reason.REPAIR, Reason.BUDGET)


@dataclass(frozen=True)
class Assignment:
    """An assignment has a default and its exceptions. They go by node name, which is unique in the normalised model."""

    default: Precision
    choices: Mapping[str, Choice] = field(default_factory=dict)
    # This is the assignment before a saved plan changed it. A replay measures it too, as the saving run did.
    unplanned: "Assignment | None" = None

    def of(self, node: ir.Node) -> Choice:
        """Return the choice for this node, or the default."""
        return self.choices.get(name_of(node)) or Choice(self.default)

    def refusal(self, node: ir.Node) -> Reason | None:
        """Return why the node is to be left in float, or None if it may be quantized."""
        choice = self.of(node)
        return choice.reason if choice.precision.mode is Mode.FLOAT else None

    def changed(self, choices: Mapping[str, Choice]) -> "Assignment":
        """Return a copy in which these choices override the earlier ones."""
        return replace(self, choices={**self.choices, **choices})


def assign_from_flags(model: ir.Model, scheme: Scheme, selection: Selection) -> Assignment:
    """Give every node the scheme's precision, except where the user's selection or the model's structure forbids it."""
    choices = {}
    default = scheme.precision
    layers = find_layers(model)
    scales_tokens = default.mode is Mode.DYNAMIC and scheme.allows_token_scales
    # What --include names, and what was trained with quantizers, is quantized as asked and not protected.
    protects = not selection.include and not is_trained(model) and default.mode is not Mode.FLOAT16
    length_deciders = deciding_lengths(model) if protects else set()
    fragile = _fragile_reasons(model, layers, default) if protects else {}
    avoids_slow_kernels = protects and default.mode is Mode.INTEGER and "Conv" not in selection.op_types
    slow = slow_convolutions(model, layers, scheme.target) if avoids_slow_kernels else {}
    # In float16 a GPU provider would leave these to the CPU.
    gpu_kernels = scheme.target.gpu_kernels
    only_float32 = gpu_kernels.only_float32 if gpu_kernels and scheme.in_float16 else ()
    for node in model.graph.all_nodes():
        if refusal := selection.refusal(node) or fragile.get(node):
            choices[name_of(node)] = Choice(IN_FLOAT, refusal)
        elif op(node) in only_float32:
            choices[name_of(node)] = Choice(IN_FLOAT, Reason.NO_FLOAT16_FORM)
        elif node in length_deciders and node in layers:
            choices[name_of(node)] = Choice(default.stored(), Reason.DECIDES_A_LENGTH)
        elif node in slow:
            choices[name_of(node)] = Choice(default.stored(), slow[node])
        elif default.mode is Mode.DYNAMIC and is_convolution(node) and node.op_type not in selection.op_types:
            choices[name_of(node)] = Choice(default.stored(), Reason.SLOW_DYNAMIC_CONVOLUTION)
        elif scales_tokens and node in layers and layers[node].family is Family.MATRIX:
            choices[name_of(node)] = Choice(default.dynamic(per_token=True))
    if scheme.is_static and _quantizes_attention(scheme, selection):
        on_integers = Choice(Precision(Mode.INTEGER, default.activations), Reason.ATTENTION)
        for attention in find_attention(model):
            names = name_of(attention.scores), name_of(attention.context)
            if choices.keys().isdisjoint(names):
                choices |= dict.fromkeys(names, on_integers)
    return Assignment(default, choices)


def _fragile_reasons(model: ir.Model, layers: dict[ir.Node, Layer], default: Precision) -> dict[ir.Node, Reason]:
    """Return the nodes that the graph's structure shows 8 bits would break, each with its reason."""
    reasons = dict.fromkeys(fragile_nodes(model), Reason.FRAGILE)
    reasons |= dict.fromkeys(angle_layers(model), Reason.ANGLE)
    reasons |= dict.fromkeys(find_routers(model), Reason.ROUTER)
    reasons |= dict.fromkeys(exact_tables(model), Reason.DECODES)
    if default.mode is not Mode.INTEGER:
        reasons |= dict.fromkeys(layers_with_hidden_offsets(model, layers), Reason.OFFSET)
    return reasons


def _quantizes_attention(scheme: Scheme, selection: Selection) -> bool:
    """Return whether attention's two products get quantized inputs: where that pays, or the user asks for it."""
    # Naming their type, or any nodes, counts as asking.
    is_asked = "MatMul" in selection.op_types or bool(selection.include)
    return scheme.target.fuses_attention and (is_asked or scheme.activation_type in scheme.target.attention_pays_in)


def suits_run_time_scales(models: Sequence[ir.Model]) -> bool:
    """Return whether any of these models is mostly products of tokens, in sequences that no calibration can cover.

    Those are texts, and whatever else has a free length: their tokens differ too much for one calibrated range.
    """

    return any(_token_share(model) > _MOSTLY and _reads_sequences(model) for model in models)


def _reads_sequences(model: ir.Model) -> bool:
    """Return whether the model has an embedding table, or an input with a free axis other than the batch."""
    if any(layer.family is Family.TABLE for layer in find_layers(model).values()):
        return True
    return any(None in spec.shape[1:] for spec in input_specs(model) if spec.shape)


def _token_share(model: ir.Model) -> float:
    """Return the share of the weights, apart from embedding tables, whose layers read tokens."""
    layers = [layer for layer in find_layers(model).values() if layer.family is not Family.TABLE]
    of_tokens = sum(layer.weight.size for layer in layers if layer.reads_tokens)
    return of_tokens / max(sum(layer.weight.size for layer in layers), 1)


def with_run_time_scales(model: ir.Model, assignment: Assignment) -> Assignment:
    """Change a static assignment so that a model that is mostly products of tokens scales them at run time."""
    share = _token_share(model)
    choices = {}
    for node, layer in find_layers(model).items():
        if share <= _MOSTLY or assignment.of(node).precision.mode is not Mode.INTEGER:
            continue
        if layer.family is Family.MATRIX:
            choices[name_of(node)] = Choice(assignment.default.dynamic(per_token=True), Reason.TOKENS)
        elif share > _NEARLY_ALL and is_convolution(node):
            choices[name_of(node)] = Choice(assignment.default.stored(), Reason.MINOR)
    return assignment.changed(choices)
