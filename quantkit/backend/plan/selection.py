"""A selection holds --op-types, --include and --exclude, which say which nodes may be quantized."""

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
        """Return the flag's reason for keeping this node in float, or None if it may be quantized."""
        if _any_match(names_of(node), self.exclude):
            return Reason.EXCLUDED
        if self.include and not _any_match(names_of(node), self.include):
            return Reason.NOT_INCLUDED
        if self.op_types and not {node.op_type, *origins_of(node)} & set(self.op_types):
            return Reason.OTHER_TYPE
        return None

    def verify(self, models: Sequence[ir.Model], given_names: Collection[str]) -> None:
        """Raise an error for a pattern or a type that matches nothing, since a typing error would pass unseen."""
        names = set(given_names)
        present_types: set[str] = set()
        for model in models:
            for node in model.graph.all_nodes():
                names.update(names_of(node))
                present_types.update((node.op_type, *origins_of(node)))
        names.discard("")
        for flag, patterns in (("--include", self.include), ("--exclude", self.exclude)):
            for pattern in patterns:
                if not _any_match(names, (pattern,)):
                    raise QuantkitError(
                        f"{flag} {pattern!r} matches no node. {suggestion(pattern, names)} --dry-run lists them all."
                    )
        quantizable_types = set()
        for name, operator in OPERATORS.items():
            if operator.is_layer or operator.runs_quantized:
                # The table puts a domain and a colon before the types that are not standard.
                quantizable_types.add(name.rpartition(":")[2])
        for op_type in self.op_types:
            if op_type not in present_types and op_type not in quantizable_types:
                raise QuantkitError(
                    f"--op-types: {op_type!r} is no operator of this model. {suggestion(op_type, present_types)}"
                )


def _any_match(names: Collection[str], patterns: tuple[str, ...]) -> bool:
    return any(_matches_a_name(pattern, names) for pattern in patterns)


def _matches_a_name(pattern: str, names: Collection[str]) -> bool:
    # A name may itself hold brackets, so a pattern also matches as plain text.
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)


def pattern_for(name: str) -> str:
    """Return a pattern that matches this name and can be pasted. A wildcard replaces each unprintable character."""
    return "".join(character if character.isprintable() else "?" for character in glob.escape(name))
