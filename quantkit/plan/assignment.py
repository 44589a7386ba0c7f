"""The precision that is asked of each node. Flags make one assignment, and a search makes others from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.core.modes import Mode
from quantkit.graph.nodes import is_convolution, name_of
from quantkit.plan.precision import IN_FLOAT, Precision, Reason
from quantkit.plan.selection import Selection


@dataclass(frozen=True)
class Choice:
    precision: Precision
    # Why it differs from the default.
    reason: Reason | None = None


@dataclass(frozen=True)
class Assignment:
    """A node goes by its name in the normalised model, where each has a name of its own."""

    default: Precision
    choices: Mapping[str, Choice] = field(default_factory=dict)

    def of(self, node: ir.Node) -> Choice:
        return self.choices.get(name_of(node)) or Choice(self.default)

    def refusal(self, node: ir.Node) -> Reason | None:
        """Why the node is to be left as it is, if it is."""
        choice = self.of(node)
        return choice.reason if choice.precision.mode is Mode.FLOAT else None

    def changed(self, choices: Mapping[str, Choice]) -> "Assignment":
        return replace(self, choices={**self.choices, **choices})


def assign_from_flags(model: ir.Model, default: Precision, selection: Selection) -> Assignment:
    choices = {}
    for node in model.graph.all_nodes():
        if refusal := selection.refusal(node):
            choices[name_of(node)] = Choice(IN_FLOAT, refusal)
        elif default.mode is Mode.DYNAMIC and is_convolution(node) and node.op_type not in selection.op_types:
            choices[name_of(node)] = Choice(default.stored(), Reason.SLOW_DYNAMIC_CONVOLUTION)
    return Assignment(default, choices)
