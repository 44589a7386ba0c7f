"""Every command hands back its result in the same form."""

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class CommandResult:
    # This is one of the dataclasses of `quantkit.report`.
    outcome: object
    model: ir.Model | None = None
    content: bytes | None = None
    # This says which gate was missed, if the command is to exit with 3.
    missed: str | None = None
