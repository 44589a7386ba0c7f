"""The form in which a target gets its attention layers."""

from typing import Protocol

from quantkit.graph.editor import Editor
from quantkit.passes.fusion.operands import OperandWriter


class Lowering(Protocol):
    def write_layer(self, writer: OperandWriter) -> None:
        """Put the writer's layer into the graph in this form, or raise `NoMatch` before anything reads a new node."""

    def finish(self, editor: Editor) -> None:
        """Do what is left once the replaced nodes are gone, or raise `NoMatch` if the model cannot keep this form."""
