"""Random inputs, for smoke tests, timing and `--random`."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed, InputSpec, Sample

_IMAGE_SIDE = 224
_SEQUENCE_LENGTH = 32


def generated_shape(spec: InputSpec) -> tuple[int, ...]:
    if spec.shape is None:
        raise QuantkitError(
            f"The input {spec.name!r} has no declared shape. Give one with --input-shape {spec.name}=1x3x224x224."
        )
    image = len(spec.shape) == 4 and bool({spec.shape[1], spec.shape[3]} & {1, 3})
    free = _IMAGE_SIDE if image else _SEQUENCE_LENGTH
    return tuple(size if size is not None else free if axis else 1 for axis, size in enumerate(spec.shape))


def generated_samples(specs: Sequence[InputSpec], count: int, seed: int = 0) -> list[Sample]:
    return [Sample(index, (f"random {index}",), partial(generated_feed, specs, seed, index)) for index in range(count)]


def generated_feed(specs: Sequence[InputSpec], seed: int = 0, index: int = 0) -> Feed:
    generator = np.random.default_rng([seed, index])
    return {spec.name: _values(generator, spec) for spec in specs}


def _values(generator: np.random.Generator, spec: InputSpec) -> Array:
    shape = generated_shape(spec)
    if spec.dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape, np.float32), spec.dtype)
    if spec.dtype == np.uint8:
        return np.asarray(generator.integers(0, 256, shape), np.uint8)
    # Zero and one are valid as ids, masks and counts alike; a leading one keeps a mask from being empty.
    values = np.asarray(generator.integers(0, 2, shape))
    values.reshape(-1)[:1] = 1
    return values.astype(str).astype(object) if spec.dtype.kind == "O" else values.astype(spec.dtype)
