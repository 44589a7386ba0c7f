"""This module makes random inputs, for smoke tests, timing and `--random`."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed, InputSpec, Sample, as_record
from quantkit.report.figures import shape_text

# A dynamic dimension gets ImageNet's side if the input looks like an image, and otherwise a short text's length.
_IMAGE_SIDE = 224
_SEQUENCE_LENGTH = 32
# A model's activations take many times its input's memory, so a larger input is a slip of the keyboard.
_LARGEST_INPUT = 2 << 30
# These are the sizes for a dynamic batch and for a dynamic length. A length of None takes the default.
FreeSizes = tuple[int, int | None]


def generated_shapes(specs: Sequence[InputSpec], free: FreeSizes = (1, None)) -> dict[str, tuple[int, ...]]:
    """Choose a concrete shape for each input.

    A named dimension gets one size in all inputs, and a name such as `past + length` gets the sum of its parts' sizes.
    """
    named_sizes: dict[str, int] = {}
    for spec in specs:
        for name, size in zip(spec.dimensions, spec.shape or (), strict=False):
            if name and size:
                named_sizes[name] = size

    shapes = {}
    for spec in specs:
        shape = list(_default_shape(spec, *free))
        for axis, (name, declared) in enumerate(zip(spec.dimensions, spec.shape or (), strict=False)):
            if name and declared is None:
                shape[axis] = _size_of_dimension(name, shape[axis], named_sizes)
        shapes[spec.name] = tuple(shape)
    return shapes


def _size_of_dimension(name: str, default: int, named_sizes: dict[str, int]) -> int:
    """Return the size of a name or of a sum of names. A new name gets `default`, and is entered in `named_sizes`."""
    if name in named_sizes:
        return int(name) if name.isdecimal() else named_sizes[name]
    total = 0
    for term in map(str.strip, name.split("+")):
        if not term:
            total += default
        elif term.isdecimal():
            total += int(term)
        else:
            total += named_sizes.setdefault(term, default)
    return total


def _default_shape(spec: InputSpec, batch: int, length: int | None) -> tuple[int, ...]:
    """Fill in an input's dynamic dimensions, without regard to their names or to the other inputs."""
    if spec.shape is None:
        raise QuantkitError(
            f"The input {spec.name!r} has no declared shape. Give one with --input-shape {spec.name}=1x3x224x224."
        )
    # A key-value cache with one head or three has the shape of an image.
    is_image = len(spec.shape) == 4 and (
        spec.shape[3] in (1, 3) or (spec.shape[1] in (1, 3) and not is_cache(spec.name))
    )
    side = _IMAGE_SIDE if is_image else length or _SEQUENCE_LENGTH
    shape = []
    for axis, size in enumerate(spec.shape):
        default = batch if axis == 0 else side
        shape.append(default if size is None else size)
    return tuple(shape)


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
    """Return `count` random samples, each of which is generated when it is loaded."""
    return [Sample(index, (f"random {index}",), partial(generated_feed, specs, seed, index)) for index in range(count)]


def generated_feed(specs: Sequence[InputSpec], seed: int = 0, index: int = 0, sizes: FreeSizes = (1, None)) -> Feed:
    """Return random values for every input. The same seed and index give the same values."""
    generator = np.random.default_rng([seed, index])
    shapes = generated_shapes([spec.entry or spec for spec in specs], sizes)
    require_affordable(specs, shapes)
    return {spec.name: _random_values(generator, spec, shapes[spec.name]) for spec in specs}


def is_cache(name: str) -> bool:
    """Return whether an input's name is that of a decoder's key-value cache."""
    return name.startswith("past")


def _random_values(generator: np.random.Generator, spec: InputSpec, shape: tuple[int, ...]) -> Array:
    """Return random values of the input's type. An ONNX sequence or map gets two entries."""
    if spec.entry:
        return as_record([_random_values(generator, spec.entry, shape) for _ in range(2)])
    if spec.dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape, np.float32), spec.dtype)
    if spec.dtype == np.uint8:
        return np.asarray(generator.integers(0, 256, shape), np.uint8)
    # Zero and one are valid as ids, masks and counts alike; a leading one keeps a mask from being empty.
    values = np.asarray(generator.integers(0, 2, shape))
    values.reshape(-1)[:1] = 1
    return values.astype(str).astype(object) if spec.dtype.kind == "O" else values.astype(spec.dtype)
