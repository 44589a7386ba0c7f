"""Small inputs with which a model that runs in one pass is looked at, before it is fused."""

import math
from collections.abc import Iterator, Sequence

from quantkit.core.types import Feed, InputSpec
from quantkit.data.generated import generated_feed, generated_shapes
from quantkit.graph.fusion.fuse import FusionTrial, Probes

# The batch and the free lengths of each run. All differ, so that no two can be taken for each other.
_SIZES = ((2, 5), (3, 7), (2, 37))
# A run of a larger input is worth saving.
_LARGE_INPUT = 100_000


def generated_probes(specs: Sequence[InputSpec]) -> Iterator[Probes]:
    if any(spec.shape is None for spec in specs):
        return
    if sum(map(math.prod, generated_shapes(specs).values())) > _LARGE_INPUT:
        yield Probes([_feed(specs, 2, None)], [FusionTrial(_feed(specs, 1, None))])
        return
    *small, longer = (_feed(specs, *sizes) for sizes in _SIZES)
    yield Probes(small, [FusionTrial(longer)])


def _feed(specs: Sequence[InputSpec], batch: int, length: int | None) -> Feed:
    feed = generated_feed(specs, sizes=(batch, length))
    for array in (array for array in feed.values() if array.dtype.kind in "ib" and array.ndim == 2):
        array[:, :1] = 1  # a text that is all padding has no right answer
    return feed
