"""Samples from Python: an iterable of feeds, or one of ONNX Runtime's data readers."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.spool import Spool
from quantkit.core.types import InputSpec
from quantkit.data.arrays import with_batch_axes
from quantkit.data.samples import Item, as_feed


def iterable_items(source: Any, specs: Sequence[InputSpec], limit: int | None) -> list[Item]:
    """An iterable can be read only once, so its feeds are spooled."""
    if hasattr(source, "get_next"):
        source = iter(source.get_next, None)
    if isinstance(source, Mapping | str | np.ndarray) or not isinstance(source, Iterable):
        raise QuantkitError(
            f"The data is a {type(source).__name__}. Pass a list or other iterable of dicts of input name to array."
        )
    spool, items = Spool(), []
    for index, given in enumerate(islice(source, limit)):
        name = f"sample {index}"
        feed = with_batch_axes(as_feed(name, given, specs), specs)
        whole = all(spec.fits(feed[spec.name].shape) for spec in specs)
        items.append(Item(name, spool.put(feed), is_row=not whole))
    return items
