"""Random inputs, for smoke tests, timing and `--random`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed, InputSpec, Sample, as_record
from quantkit.report.figures import shape_text

_IMAGE_SIDE = 224
_SEQUENCE_LENGTH = 32
# A model's activations take many times its input's memory, so a larger input is a slip of the keyboard.
_LARGEST_INPUT = 2 << 30
# What a free batch gets, and a free length.
FreeSizes = tuple[int, int | None]


def generated_shapes(specs: Sequence[InputSpec], free: FreeSizes = (1, None)) -> dict[str, tuple[int, ...]]:
    """A named dimension gets one size in all inputs, and a name such as `past + length` the sum of its parts'."""
    sizes = {
        name: size
        for spec in specs
        for name, size in zip(spec.dimensions, spec.shape or (), strict=False)
        if name and size
    }

    def size_of(name: str | None, default: int) -> int:
        parts = [part.strip() for part in name.split("+")] if name and name not in sizes else [name]
        return sum(
            default if not part else int(part) if part.isdecimal() else sizes.setdefault(part, default)
            for part in parts
        )

    return {
        spec.name: tuple(
            size if fixed is not None else size_of(name, size)
            for size, fixed, name in zip_longest(
                _shape_alone(spec, *free), spec.shape or (), spec.dimensions[: len(spec.shape or ())]
            )
        )
        for spec in specs
    }


def _shape_alone(spec: InputSpec, batch: int, length: int | None) -> tuple[int, ...]:
    if spec.shape is None:
        raise QuantkitError(
            f"The input {spec.name!r} has no declared shape. Give one with --input-shape {spec.name}=1x3x224x224."
        )
    image = len(spec.shape) == 4 and (spec.shape[3] in (1, 3) or (spec.shape[1] in (1, 3) and not is_cache(spec.name)))
    free = _IMAGE_SIDE if image else length or _SEQUENCE_LENGTH
    return tuple(size if size is not None else free if axis else batch for axis, size in enumerate(spec.shape))


def require_affordable(specs: Sequence[InputSpec], shapes: Mapping[str, Sequence[int]]) -> None:
    """Refuse shapes whose arrays would exhaust the memory."""
    for spec in specs:
        shape = tuple(shapes.get(spec.name, ()))
        if math.prod(shape) * spec.dtype.itemsize > _LARGEST_INPUT:
            raise QuantkitError(
                f"The input {spec.name!r} would be {shape_text(shape)}, which is more than the limit of "
                f"{_LARGEST_INPUT >> 30} GiB for one input. Give it a smaller shape or batch."
            )


def generated_samples(specs: Sequence[InputSpec], count: int, seed: int = 0) -> list[Sample]:
    return [Sample(index, (f"random {index}",), partial(generated_feed, specs, seed, index)) for index in range(count)]


def generated_feed(specs: Sequence[InputSpec], seed: int = 0, index: int = 0, sizes: FreeSizes = (1, None)) -> Feed:
    generator = np.random.default_rng([seed, index])
    shapes = generated_shapes([spec.entry or spec for spec in specs], sizes)
    require_affordable(specs, shapes)
    return {spec.name: _values(generator, spec, shapes[spec.name]) for spec in specs}


def is_cache(name: str) -> bool:
    return name.startswith("past")


def _values(generator: np.random.Generator, spec: InputSpec, shape: tuple[int, ...]) -> Array:
    if spec.entry:
        return as_record([_values(generator, spec.entry, shape) for _ in range(2)])
    if spec.dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape, np.float32), spec.dtype)
    if spec.dtype == np.uint8:
        return np.asarray(generator.integers(0, 256, shape), np.uint8)
    # Zero and one are valid as ids, masks and counts alike; a leading one keeps a mask from being empty.
    values = np.asarray(generator.integers(0, 2, shape))
    values.reshape(-1)[:1] = 1
    return values.astype(str).astype(object) if spec.dtype.kind == "O" else values.astype(spec.dtype)
