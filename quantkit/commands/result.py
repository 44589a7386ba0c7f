"""What a command hands back."""

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class CommandResult:
    # One of the dataclasses of `results`.
    outcome: object
    model: ir.Model | None = None
    content: bytes | None = None
    # Why it exits 3, if it does.
    missed: str | None = None
