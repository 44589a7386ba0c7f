"""This module chooses among single items, and joins them into the batches that a model takes."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError, suggestion
from quantkit.core.types import Array, Feed, InputSpec, Sample, as_record, optional_specs
from quantkit.report.figures import shape_text


@dataclass(frozen=True)
class Item:
    """An item is one named piece of data, not yet batched. `load` returns None if it cannot be read."""

    name: str
    load: Callable[[], Feed | None]
    # A row has a batch axis of 1, and is joined with others where the model's batch is larger.
    is_row: bool = True


def limited(items: Sequence[Item], limit: int | None, seed: int) -> Sequence[Item]:
    """Return a seeded choice of at most `limit` items, in their original order.

    It takes from each folder in turn, so that a data set with a folder for each class keeps all its classes.
    """
    if limit is None or limit >= len(items):
        return items
    shuffled = list(range(len(items)))
    random.Random(seed).shuffle(shuffled)
    by_folder: dict[str, list[int]] = defaultdict(list)
    for index in shuffled:
        folder = items[index].name.rpartition("/")[0]
        by_folder[folder].append(index)
    interleaved: list[int] = []
    for one_from_each in zip_longest(*by_folder.values()):
        interleaved += [index for index in one_from_each if index is not None]
    return [items[index] for index in sorted(interleaved[:limit])]


def batched(items: Sequence[Item], specs: Sequence[InputSpec]) -> list[Sample]:
    """Group rows into batches of the model's fixed size. If any item is a whole batch already, none is grouped."""
    size = 1
    if all(item.is_row for item in items):
        size = max((spec.batch for spec in specs), default=1)
    samples = []
    for index, start in enumerate(range(0, len(items), size)):
        group = items[start : start + size]
        names = tuple(item.name for item in group)
        is_short = len(group) < size
        samples.append(Sample(index, names, partial(_load_batch, group, size, specs), is_short))
    return samples


def _load_batch(items: Sequence[Item], size: int, specs: Sequence[InputSpec]) -> Feed | None:
    """Load the items, and join them into one checked feed of the inputs' types. Return None if none is readable."""
    feeds = [item.load() for item in items]
    usable = [(item.name, feed) for item, feed in zip(items, feeds, strict=True) if feed is not None]
    if not usable:
        return None
    # A short batch, or the place of an unreadable item, is filled with its other rows.
    rows = [feed or usable[0][1] for feed in feeds]
    rows += [usable[index % len(usable)][1] for index in range(size - len(rows))]
    for name, feed in usable:
        _require_no_nan(name, feed, specs)
    batch = {}
    for spec in (*specs, *_shared_optional_inputs(items[0].name, rows, specs)):
        # An optional input that fits as it is holds one value for the whole batch.
        is_whole = size == 1 or (spec not in specs and spec.fits(rows[0][spec.name].shape))
        row_count = 1 if is_whole else spec.batch
        parts = [row[spec.name] for row in rows[:row_count]]
        if len({part.shape for part in parts}) > 1:
            raise QuantkitError(
                f"{items[0].name}: its batch of {size} holds different shapes for {spec.name!r}. Pad them to one."
            )
        array = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if not spec.fits(array.shape):
            raise mismatch(items[0].name, spec, array.shape)
        batch[spec.name] = _cast(items[0].name, spec, array)
    return batch


def _shared_optional_inputs(name: str, rows: Sequence[Feed], specs: Sequence[InputSpec]) -> list[InputSpec]:
    """Return the inputs with a default value that the rows of one batch give."""
    given = optional_specs(specs, {key for row in rows for key in row})
    for spec in given:
        if not all(spec.name in row for row in rows):
            raise QuantkitError(f"{name}: only some samples of its batch give {spec.name!r}. Give it in all or none.")
    return given


def mismatch(name: str, spec: InputSpec, shape: Sequence[int]) -> QuantkitError:
    """Return the error for data whose shape does not fit an input."""
    return QuantkitError(
        f"{name}: the input {spec.name!r} takes {shape_text(spec.shape)}, but the data is {shape_text(shape)}. "
        "Check the data's layout and size."
    )


def match_names(name: str, keys: Sequence[str], specs: Sequence[InputSpec]) -> dict[str, str]:
    """Return the key that feeds each input. A lone array needs no name, and keys that name no input are ignored."""
    optional = {spec.name: spec.name for spec in optional_specs(specs, keys)}
    others = [key for key in keys if key not in optional]
    if len(others) == len(specs) == 1:
        return {specs[0].name: others[0]} | optional
    for spec in specs:
        if spec.name not in keys:
            raise QuantkitError(f"{name}: has no array for the input {spec.name!r}. {suggestion(spec.name, keys)}")
    return {spec.name: spec.name for spec in specs} | optional


def as_feed(name: str, given: Any, specs: Sequence[InputSpec]) -> Feed:
    """Convert a user's mapping to a feed, with an array for each input of the model."""
    if not isinstance(given, Mapping):
        raise QuantkitError(f"{name}: is a {type(given).__name__}. Each sample must be a dict of input name to array.")
    keys = match_names(name, list(given), specs)
    feed = {}
    for spec in (*specs, *optional_specs(specs, keys)):
        value = given[keys[spec.name]]
        if spec.entry and isinstance(value, Mapping | list | tuple):
            # The input is an ONNX sequence or map, which a feed holds as a structured array.
            feed[spec.name] = as_record(value)
        else:
            feed[spec.name] = np.asarray(value)
    for input_name, array in feed.items():
        if array.dtype.hasobject:
            raise QuantkitError(f"{name}: {input_name!r} holds Python objects. Pass an array of numbers.")
    return feed


def _require_no_nan(name: str, feed: Feed, specs: Sequence[InputSpec]) -> None:
    for spec in specs:
        array = feed[spec.name]
        if array.dtype.kind == "f" and not spec.may_hold_nan and np.isnan(array).any():
            raise QuantkitError(
                f"{name}: the data for {spec.name!r} holds NaN, which the model does not replace. "
                "Mend or remove this sample."
            )


def _cast(name: str, spec: InputSpec, array: Array) -> Array:
    """Return the array in the input's type. Refuse a cast that changes values, beyond a float's rounding."""
    if spec.entry:
        if array.dtype.names is None and not array.ndim:
            raise QuantkitError(f"{name}: the input {spec.name!r} takes a sequence or a map. Pass a list or a dict.")
        return as_record(list(array)) if array.dtype.names is None else array.reshape(())
    if array.dtype == spec.dtype or (spec.dtype.kind == "O" and array.dtype.kind in "SU"):
        return array.astype(spec.dtype, order="C", copy=False)
    problem = f"{name}: the input {spec.name!r} takes {spec.dtype}, but the data is {array.dtype}"
    if array.dtype == np.uint8 and spec.dtype.kind == "f" and array.ndim >= 3 and array.max(initial=0) > 1:
        raise QuantkitError(f"{problem}, which looks like raw pixels. Save it normalised, as the model expects it.")
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(spec.dtype, order="C")
        if spec.dtype.kind == "f":
            # A float may be rounded, but must not overflow.
            is_faithful = np.array_equal(np.isinf(cast), np.isinf(array))
        else:
            is_faithful = np.array_equal(cast, array)
        if is_faithful:
            return cast
    raise QuantkitError(f"{problem}, with values that a cast would change. Save it as {spec.dtype}.")
