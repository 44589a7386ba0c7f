"""Keep track of the user's own operator libraries, which every session of one command loads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError, one_line
from quantkit.files.ledger import note_input
from quantkit.options.catalog import StrPath

_libraries: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())


@contextmanager
def using_custom_ops(libraries: Sequence[StrPath]) -> Iterator[None]:
    """Make every session that is opened within the block load these operator libraries."""
    for path in map(Path, libraries):
        if not path.is_file():
            raise QuantkitError(f"{path}: no such file. --custom-ops takes the path of a shared library.")
        note_input(path)
    # The loader would look for a bare name on its own path, and not in the working folder.
    token = _libraries.set(tuple(str(Path(library).absolute()) for library in libraries))
    try:
        yield
    finally:
        _libraries.reset(token)


def custom_op_libraries() -> tuple[str, ...]:
    return _libraries.get()


def register_custom_ops(options: Any) -> None:
    """Load the current operator libraries into a session's options."""
    for library in _libraries.get():
        try:
            options.register_custom_ops_library(library)
        except Exception as error:  # The runtime's errors have no common type.
            # The cause comes last, after the runtime's error code and the library's path.
            cause = one_line(error, 600).rpartition(" : ")[2][-160:]
            raise QuantkitError(
                f"{library}: is not an operator library that this onnxruntime can load ({cause}). "
                "Pass one that exports RegisterCustomOps, built for this machine."
            ) from error
