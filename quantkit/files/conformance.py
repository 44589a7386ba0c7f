"""This module checks that stored JSON has the types that a dataclass or a TypedDict declares."""

from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

# These bounds refuse NaN, and numbers far beyond what an array of float32 or int64 holds.
_FLOAT_BOUND = 1e39
_INT_BOUND = 2**62


def wrong_field(stored: dict[str, Any], declared: type) -> str | None:
    """Return the first key that is not declared, or whose value has another type."""
    hints = get_type_hints(declared)
    for key, value in stored.items():
        if key not in hints or not _conforms(value, hints[key]):
            return key
    return None


def _conforms(value: object, hint: Any) -> bool:
    """Tell whether a JSON value has the type of a hint. A list may stand for a tuple, and an int for a float."""
    origin = get_origin(hint)
    parts = get_args(hint)
    if origin in (Union, UnionType):
        return any(_conforms(value, member) for member in parts)
    if origin is Literal:
        return value in parts
    if is_typeddict(hint):
        return isinstance(value, dict) and wrong_field(value, hint) is None
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(item, parts[1]) for item in value.values())
    if origin in (list, tuple) and isinstance(value, list | tuple):
        kinds = parts[:1] * len(value) if origin is list or parts[-1] is ... else parts
        return len(value) == len(kinds) and all(map(_conforms, value, kinds))
    if hint in (int, float):
        if isinstance(value, bool) or not isinstance(value, int | hint):
            return False
        return bool(abs(value) < (_FLOAT_BOUND if hint is float else _INT_BOUND))
    return hint is Any or type(value) is hint
