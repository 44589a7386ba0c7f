"""Generate awkward inputs that test a rewrite of a single-pass model against the original."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Feed, InputSpec
from quantkit.data.generated import generated_feed, generated_shapes
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import input_specs
from quantkit.graph.operators import Family
from quantkit.passes.fusion.trials import Trial

# These primes differ from the batch sizes, so that no two sizes of a trial can be taken for each other.
_SHORT_LENGTHS = (5, 7, 11, 13, 17, 19)
# Each is just under a limit that models commonly have, but for the first, which is past a window of 1,024.
_LONG_LENGTHS = (1100, 500, 250, 120, 70)
# A long trial may take this many multiply-accumulates, which is about half a second on one core.
_MOST_MULTIPLICATIONS = 1.2e10
# A picture or a clip with more numbers than this takes so long that it gets one trial.
_LARGE_INPUT = 100_000
# An input with several free lengths grows with their product.
_LARGEST_LONG_INPUT = 4_000_000


def generated_trials(model: ir.Model) -> Iterator[Trial]:
    """Yield trials of ordinary, shortest, unequal, padded and long inputs.

    A trial uses the first of its feeds that the model takes. An input of unknown rank allows no trials.
    """
    specs = input_specs(model)
    if any(spec.shape is None for spec in specs):
        return
    if _input_size(specs, None) > _LARGE_INPUT:
        yield Trial("random inputs", (generated_feed(specs, sizes=(batch, None)) for batch in (2, 1)))
        return
    yield Trial("random inputs", (generated_feed(specs, sizes=(2, length)) for length in (37, None)))
    yield Trial("inputs of length 1", [generated_feed(specs, sizes=(1, 1))])
    # Either of two lengths may be the longer one.
    for order in (_SHORT_LENGTHS, _SHORT_LENGTHS[::-1]):
        yield Trial("inputs of unequal lengths", [generated_feed(_with_lengths(specs, order), sizes=(3, None))])
    for description, padded_share in (("a left-padded input", 0.5), ("an input that is all padding", 1.0)):
        yield Trial(description, [_padded(generated_feed(specs, sizes=(2, 12)), padded_share)], is_padded=True)
    lengths = [length for length in affordable_lengths(model) if _input_size(specs, length) <= _LARGEST_LONG_INPUT]
    yield Trial("a long input", (generated_feed(specs, sizes=(1, length)) for length in lengths))


def _input_size(specs: Sequence[InputSpec], length: int | None) -> int:
    """Count the numbers in all the inputs, for a batch of one with this length on each free axis."""
    return sum(map(math.prod, generated_shapes(specs, (1, length)).values()))


def affordable_lengths(model: ir.Model) -> list[int]:
    """Return the long sequence lengths that a model gets through quickly, the longest first."""
    layers = [layer for layer in find_layers(model).values() if layer.family is not Family.TABLE]
    weight_count = sum(math.prod(layer.weight.shape) for layer in layers)
    return [length for length in _LONG_LENGTHS if length * weight_count <= _MOST_MULTIPLICATIONS]


def _with_lengths(specs: Sequence[InputSpec], lengths: Iterable[int]) -> list[InputSpec]:
    """Give each free length another size, unless it shares its name with one that has a size already."""
    unused = itertools.cycle(lengths)
    by_name: dict[object, int] = {}
    sized = []
    for spec in specs:
        shape = list(spec.shape or ())
        for axis, name in enumerate(spec.dimensions[: len(shape)]):
            is_free_length = axis > 0 and shape[axis] is None
            # A length that is named as a sum gets the sum of its parts later.
            if not is_free_length or "+" in (name or ""):
                continue
            key = name or (spec.name, axis)
            if key not in by_name:
                by_name[key] = next(unused)
            shape[axis] = by_name[key]
        sized.append(replace(spec, shape=tuple(shape)))
    return sized


def _padded(feed: Feed, share: float) -> Feed:
    """Fill each input that could be a mask with ones, and then zero the first `share` of its last batch row."""
    padded = dict(feed)
    for name, array in feed.items():
        may_be_integer_mask = array.dtype.kind in "ib" and array.ndim >= 2
        may_be_float_mask = array.dtype.kind == "f" and array.ndim == 2
        if may_be_integer_mask or may_be_float_mask:
            padded[name] = np.ones_like(array)
            padded[name][-1, ..., : round(share * array.shape[-1])] = 0
    return padded
