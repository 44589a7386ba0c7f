"""Which nodes the user lets us quantize."""

import glob
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_ir as ir

from quantkit.backend.plan.precision import Reason
from quantkit.core.errors import QuantkitError, suggestion
from quantkit.graph.nodes import names_of, origins_of
from quantkit.graph.operators import OPERATORS


@dataclass(frozen=True)
class Selection:
    op_types: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def refusal(self, node: ir.Node) -> Reason | None:
        if _any_match(names_of(node), self.exclude):
            return Reason.EXCLUDED
        if self.include and not _any_match(names_of(node), self.include):
            return Reason.NOT_INCLUDED
        if self.op_types and not {node.op_type, *origins_of(node)} & set(self.op_types):
            return Reason.OTHER_TYPE
        return None

    def verify(self, models: Sequence[ir.Model], given_names: Collection[str]) -> None:
        """A pattern that matches nothing is a typing error, and would otherwise pass unseen."""
        nodes = [node for model in models for node in model.graph.all_nodes()]
        names = {*given_names, *(name for node in nodes for name in names_of(node))} - {""}
        for flag, patterns in (("--include", self.include), ("--exclude", self.exclude)):
            for pattern in patterns:
                if not _any_match(names, (pattern,)):
                    raise QuantkitError(
                        f"{flag} {pattern!r} matches no node. {suggestion(pattern, names)} --dry-run lists them all."
                    )
        present = {kind for node in nodes for kind in (node.op_type, *origins_of(node))}
        known_types = {name.rpartition(":")[2] for name, row in OPERATORS.items() if row.is_layer or row.runs_quantized}
        for kind in self.op_types:
            if kind not in present and kind not in known_types:
                raise QuantkitError(f"--op-types: {kind!r} is no operator of this model. {suggestion(kind, present)}")


def _any_match(names: Collection[str], patterns: tuple[str, ...]) -> bool:
    # A name may itself hold brackets, so it also matches as plain text.
    return any(pattern in names or any(fnmatchcase(name, pattern) for name in names) for pattern in patterns)


def pattern_for(name: str) -> str:
    """A character that cannot be printed cannot be pasted either, so a wildcard stands for it."""
    return "".join(each if each.isprintable() else "?" for each in glob.escape(name))
