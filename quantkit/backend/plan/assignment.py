"""The precision that is asked of each node. Flags make one assignment, and a search makes others from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.backend.plan.precision import IN_FLOAT, Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.selection import Selection
from quantkit.core.modes import Mode
from quantkit.graph.attention import find_attention
from quantkit.graph.fragile import angle_layers, exact_tables, fragile_nodes
from quantkit.graph.layers import find_layers
from quantkit.graph.lengths import deciding_lengths
from quantkit.graph.nodes import input_specs, is_convolution, name_of
from quantkit.graph.operators import Family
from quantkit.graph.raw_features import layers_with_hidden_offsets
from quantkit.graph.routers import find_routers
from quantkit.graph.trained import is_trained

# Shares of a model's weights: where products of tokens set its speed, and where nothing else matters for it.
_MOSTLY = 0.5
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Choice:
    precision: Precision
    # Why it differs from the default.
    reason: Reason | None = None
    # Whether a saved plan names it.
    in_plan: bool = False

    @property
    def is_pinned(self) -> bool:
        """Whether a plan or a measurement at the output chose it, so that no estimate may change it."""
        return self.in_plan or self.reason in (Reason.PLAN, Reason.REPAIR, Reason.BUDGET)


@dataclass(frozen=True)
class Assignment:
    """A node goes by its name in the normalised model, where each has a name of its own."""

    default: Precision
    choices: Mapping[str, Choice] = field(default_factory=dict)
    # What it was before a saved plan changed it. A replay measures that too, as the run that saved the plan did.
    unplanned: "Assignment | None" = None

    def of(self, node: ir.Node) -> Choice:
        return self.choices.get(name_of(node)) or Choice(self.default)

    def refusal(self, node: ir.Node) -> Reason | None:
        """Why the node is to be left as it is, if it is."""
        choice = self.of(node)
        return choice.reason if choice.precision.mode is Mode.FLOAT else None

    def changed(self, choices: Mapping[str, Choice]) -> "Assignment":
        return replace(self, choices={**self.choices, **choices})


def assign_from_flags(model: ir.Model, scheme: Scheme, selection: Selection) -> Assignment:
    choices, default, layers = {}, scheme.precision, find_layers(model)
    scales_tokens = default.mode is Mode.DYNAMIC and scheme.allows_token_scales
    # What --include names, and what was trained so, is asked for as it is.
    is_asked = bool(selection.include) or is_trained(model)
    deciding = set() if is_asked else deciding_lengths(model)
    fragile = {} if is_asked else dict.fromkeys(fragile_nodes(model), Reason.FRAGILE)
    fragile |= {} if is_asked else dict.fromkeys(angle_layers(model), Reason.ANGLE)
    fragile |= {} if is_asked else dict.fromkeys(find_routers(model), Reason.ROUTER)
    fragile |= {} if is_asked else dict.fromkeys(exact_tables(model), Reason.DECODES)
    if not is_asked and default.mode is not Mode.INTEGER:
        fragile |= dict.fromkeys(layers_with_hidden_offsets(model, layers), Reason.OFFSET)
    for node in model.graph.all_nodes():
        if refusal := selection.refusal(node) or fragile.get(node):
            choices[name_of(node)] = Choice(IN_FLOAT, refusal)
        elif node in deciding and node in layers:
            choices[name_of(node)] = Choice(default.stored(), Reason.DECIDES_A_LENGTH)
        elif default.mode is Mode.DYNAMIC and is_convolution(node) and node.op_type not in selection.op_types:
            choices[name_of(node)] = Choice(default.stored(), Reason.SLOW_DYNAMIC_CONVOLUTION)
        elif scales_tokens and node in layers and layers[node].family is Family.MATRIX:
            choices[name_of(node)] = Choice(default.dynamic(per_token=True))
    # Naming their type, or themselves, asks for attention's products.
    asked = "MatMul" in selection.op_types or selection.include
    if scheme.target.fuses_attention and (asked or scheme.activation_type in scheme.target.attention_pays_in):
        for attention in find_attention(model):
            names = name_of(attention.scores), name_of(attention.context)
            if choices.keys().isdisjoint(names):
                choices |= dict.fromkeys(names, Choice(Precision(Mode.INTEGER, default.activations), Reason.ATTENTION))
    return Assignment(default, choices)


def suits_run_time_scales(models: Sequence[ir.Model]) -> bool:
    """Whether these parts are mostly products of tokens, in sequences that no calibration can cover.

    Those are texts, and whatever else has a free length: their tokens differ too much for one calibrated range.
    """

    def reads_sequences(model: ir.Model) -> bool:
        looks_tokens_up = any(layer.family is Family.TABLE for layer in find_layers(model).values())
        return looks_tokens_up or any(None in (spec.shape or ())[1:] for spec in input_specs(model))

    return any(_token_share(model) > _MOSTLY and reads_sequences(model) for model in models)


def _token_share(model: ir.Model) -> float:
    layers = [layer for layer in find_layers(model).values() if layer.family is not Family.TABLE]
    of_tokens = sum(layer.weight.size for layer in layers if layer.reads_tokens)
    return of_tokens / max(sum(layer.weight.size for layer in layers), 1)


def with_run_time_scales(model: ir.Model, assignment: Assignment) -> Assignment:
    """A static assignment, with the matrix products of a part that is mostly those scaled at run time."""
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
