"""This is the one place where results become JSON values."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

# This marks a field whose own fields stand beside its parent's in the JSON.
INLINE = {"inline": True}
# This marks a field that is left out of the JSON.
UNLISTED = {"unlisted": True}


def to_json(value: Any) -> Any:
    """Convert a result to what strict JSON holds. Numpy values become plain ones, and NaN and infinity None."""
    if is_dataclass(value):
        flat: dict[str, Any] = {}
        for field in fields(value):
            if field.metadata == UNLISTED:
                continue
            content = to_json(getattr(value, field.name))
            if field.metadata.get("inline"):
                flat |= content or {}
            else:
                flat[field.name] = content
        return flat
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if hasattr(value, "tolist"):
        return to_json(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
