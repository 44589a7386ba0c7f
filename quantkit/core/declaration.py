"""An option as it is declared once, for the command line, config files and Python alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, get_type_hints

from quantkit.core.errors import UsageError
from quantkit.core.kinds import Kind


@dataclass(frozen=True)
class Option:
    # The section of --help that lists it.
    heading: str
    kind: Kind
    help: str
    # The flag that switches it off, where it is on by default.
    opposite: str | None = None

    def checked(self, key: str, value: Any) -> Any:
        try:
            return self.kind.check(value)
        except (ValueError, TypeError, OverflowError):
            raise UsageError(f"{flag_of(key)} must be {self.kind.wanted}, not {value!r:.80}.") from None


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


@cache
def declared(group: type) -> Mapping[str, Option]:
    """The options of a TypedDict whose fields are annotated with them."""
    return {key: hint.__metadata__[0] for key, hint in get_type_hints(group, include_extras=True).items()}
