"""Whether stored JSON has the types that a dataclass or a TypedDict declares."""

from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict


def wrong_field(stored: dict[str, Any], declared: type) -> str | None:
    """The first key that is not declared, or whose value has another type."""
    hints = get_type_hints(declared)
    return next((key for key, value in stored.items() if key not in hints or not _conforms(value, hints[key])), None)


def _conforms(value: object, hint: Any) -> bool:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_conforms(value, each) for each in parts)
    if origin is Literal:
        return value in parts
    if is_typeddict(hint):
        return isinstance(value, dict) and wrong_field(value, hint) is None
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(each, parts[1]) for each in value.values())
    if origin in (list, tuple) and isinstance(value, list | tuple):
        kinds = parts[:1] * len(value) if origin is list or parts[-1] is ... else parts
        return len(value) == len(kinds) and all(map(_conforms, value, kinds))
    if hint in (int, float):
        # This also refuses NaN, and whole numbers that no array can hold.
        return (
            isinstance(value, int | hint)
            and not isinstance(value, bool)
            and abs(value) < (1e39 if hint is float else 2**62)
        )
    return hint is Any or type(value) is hint
