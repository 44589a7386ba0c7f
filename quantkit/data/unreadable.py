"""Files that cannot be read are skipped with a warning, until more than a tenth of them have been."""

import threading
from pathlib import Path

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn


class Unreadable:
    """This collects the unreadable files of a dataset of `total` files. Several threads may report to it."""

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._lock = threading.Lock()
        self.total = 0
        self.files: set[Path] = set()

    def skip(self, path: Path, cause: str) -> None:
        """Warn that a file is skipped. Raise an error once so many are that the rest may not represent the data."""
        with self._lock:
            self.files.add(path)
            warn(f"{path}: skipped: {cause.rstrip('.')}.")
            if len(self.files) * 10 > self.total:
                raise QuantkitError(
                    f"More than a tenth of the {self.total} {self._noun}s cannot be read, among them {path}. "
                    "Convert, mend or remove them."
                )
