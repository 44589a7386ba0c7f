"""This module takes samples from Python: from an iterable of feeds, or one of ONNX Runtime's data readers."""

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
    """Yield the samples of the user's reader or iterable.

    Only the steps that run the user's code are wrapped, so that an error of the consumer is not blamed on the user.
    """
    running_user_code = partial(user_code, config.reader) if config.reader else watching_user_code
    source: Any = user_callable(config.reader)() if config.reader else config.data
    if hasattr(source, "get_next"):
        # ONNX Runtime's CalibrationDataReader returns None at its end.
        source = iter(source.get_next, None)
    if isinstance(source, Mapping | str | np.ndarray) or not isinstance(source, Iterable):
        raise QuantkitError(
            f"The data is a {type(source).__name__}. Pass a list or other iterable of dicts of input name to array."
        )
    with running_user_code():
        feeds = iter(source)
    while True:
        with running_user_code():
            given = list(islice(feeds, 1))
        if not given:
            return
        yield given[0]


def iterable_items(feeds: Iterable[Any], specs: Sequence[InputSpec], limit: int | None) -> list[Item]:
    """Return an item for each of the first `limit` feeds. An iterable can be read only once, so they are spooled."""
    spool = Spool()
    items = []
    for index, given in enumerate(islice(feeds, limit)):
        name = f"sample {index}"
        feed = with_batch_axes(as_feed(name, given, specs), specs)
        is_whole_batch = all(spec.fits(feed[spec.name].shape) for spec in specs)
        items.append(Item(name, spool.put(feed), is_row=not is_whole_batch))
    return items
