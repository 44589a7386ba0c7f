"""Files that cannot be read are skipped with a warning, until a tenth of them have been."""

import threading
from pathlib import Path

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn


class Unreadable:
    def __init__(self, noun: str) -> None:
        self._noun, self._lock = noun, threading.Lock()
        self.total = 0
        self.files: set[Path] = set()

    def skip(self, path: Path, cause: str) -> None:
        with self._lock:
            self.files.add(path)
            warn(f"{path}: skipped: {cause.rstrip('.')}.")
            if len(self.files) * 10 > self.total:
                raise QuantkitError(
                    f"More than a tenth of the {self.total} {self._noun}s cannot be read, among them {path}. "
                    "Convert, mend or remove them."
                )
