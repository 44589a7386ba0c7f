"""Keep Python's cycle collector from walking large graphs while they are being built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Put off collecting cycles. A graph's many new objects would set off full collections that free next to nothing.

    Use it only around work that is done once for a model, since weights in its garbage stay in memory for longer.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
