"""Samples from Python: an iterable of feeds, or one of ONNX Runtime's data readers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import InputSpec
from quantkit.data.arrays import with_batch_axes
from quantkit.data.config import DataConfig
from quantkit.data.samples import Item, as_feed
from quantkit.files.hooks import user_callable, user_code
from quantkit.files.ledger import watching_user_code
from quantkit.files.spool import Spool


def given_feeds(config: DataConfig) -> Iterator[Any]:
    """What a reader or an iterable yields. Only the user's own code runs under their name."""
    running = partial(user_code, config.reader) if config.reader else watching_user_code
    source: Any = user_callable(config.reader)() if config.reader else config.data
    if hasattr(source, "get_next"):
        source = iter(source.get_next, None)
    if isinstance(source, Mapping | str | np.ndarray) or not isinstance(source, Iterable):
        raise QuantkitError(
            f"The data is a {type(source).__name__}. Pass a list or other iterable of dicts of input name to array."
        )
    with running():
        feeds = iter(source)
    while True:
        with running():
            given = list(islice(feeds, 1))
        if not given:
            return
        yield given[0]


def iterable_items(feeds: Iterable[Any], specs: Sequence[InputSpec], limit: int | None) -> list[Item]:
    """An iterable can be read only once, so its feeds are spooled."""
    spool = Spool()
    items = []
    for index, given in enumerate(islice(feeds, limit)):
        name = f"sample {index}"
        feed = with_batch_axes(as_feed(name, given, specs), specs)
        whole = all(spec.fits(feed[spec.name].shape) for spec in specs)
        items.append(Item(name, spool.put(feed), is_row=not whole))
    return items
