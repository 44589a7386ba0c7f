"""The user's own operator libraries, which every session of one command loads."""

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
    for path in map(Path, libraries):
        if not path.is_file():
            raise QuantkitError(f"{path}: no such file. --custom-ops takes the path of a shared library.")
        note_input(path)
    # The loader would look for a bare name on its own path, and not in the working folder.
    token = _libraries.set(tuple(str(Path(each).absolute()) for each in libraries))
    try:
        yield
    finally:
        _libraries.reset(token)


def custom_op_libraries() -> tuple[str, ...]:
    return _libraries.get()


def register_custom_ops(options: Any) -> None:
    for library in _libraries.get():
        try:
            options.register_custom_ops_library(library)
        except Exception as error:  # the runtime's errors have no common type
            cause = one_line(error, 600).rpartition(" : ")[2][-160:]
            raise QuantkitError(
                f"{library}: is not an operator library that this onnxruntime can load ({cause}). "
                "Pass one that exports RegisterCustomOps, built for this machine."
            ) from error
