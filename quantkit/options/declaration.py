"""An option is declared once, for the command line, config files and Python alike."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, TypeVar, cast, get_type_hints

from quantkit.core.errors import UsageError
from quantkit.core.events import detail, warn
from quantkit.options.kinds import Kind

T = TypeVar("T")
_shared_keys: ContextVar[Collection[str]] = ContextVar("shared_keys", default=())


@dataclass(frozen=True)
class Option:
    # The section of --help that lists it.
    heading: str
    kind: Kind
    help: str
    # The flag that switches it off, where it is on by default.
    opposite: str | None = None

    def checked(self, key: str, value: Any) -> Any:
        """Return the value in its normal form, or raise a UsageError that says what the option takes."""
        try:
            return self.kind.check(value)
        except (ValueError, TypeError, OverflowError):
            raise UsageError(f"{flag_of(key)} must be {self.kind.wanted}, not {value!r:.80}.") from None


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


@cache
def declared(group: type) -> Mapping[str, Option]:
    """Return the options of a TypedDict whose fields are annotated with them."""
    return {key: hint.__metadata__[0] for key, hint in get_type_hints(group, include_extras=True).items()}


def picked(config: type[T], options: Mapping[str, Any], **more: Any) -> T:
    """Build a config dataclass from `more`, and from the options that have the names of its fields."""
    names = {field.name for field in fields(cast(Any, config))}
    return config(**{key: value for key, value in options.items() if key in names} | more)


@contextmanager
def sharing(keys: Collection[str]) -> Iterator[None]:
    """Mark these options as set for all commands at once, so that only --verbose says if this one cannot use them."""
    token = _shared_keys.set(keys)
    try:
        yield
    finally:
        _shared_keys.reset(token)


def warn_of_no_effect(keys: Iterable[str], why: str) -> None:
    """Warn that these options cannot act on this run. A key may carry its value, as `skip smooth` does."""
    asked: list[str] = []
    shared: list[str] = []
    for key in keys:
        group = shared if key.split()[0] in _shared_keys.get() else asked
        group.append(flag_of(key))
    for announce, flags in ((warn, asked), (detail, shared)):
        if flags:
            announce(f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect: {why}.")
