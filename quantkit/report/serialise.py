"""The one place where results become JSON values."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

# Marks a field whose own fields stand beside its parent's.
INLINE = {"inline": True}
# Marks a field that only guides how a result is shown.
UNLISTED = {"unlisted": True}


def to_json(value: Any) -> Any:
    """Only what strict JSON holds: no numpy value, and no NaN."""
    if is_dataclass(value):
        flat: dict[str, Any] = {}
        for each in (each for each in fields(value) if each.metadata != UNLISTED):
            content = to_json(getattr(value, each.name))
            flat |= (content or {}) if each.metadata.get("inline") else {each.name: content}
        return flat
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): to_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(each) for each in value]
    if hasattr(value, "tolist"):
        return to_json(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
