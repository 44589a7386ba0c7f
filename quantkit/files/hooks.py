"""This module loads and runs the user's own code, which is named as FILE.py:FUNCTION."""

import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError, UsageError, one_line
from quantkit.files.ledger import note_input, watching_user_code


def user_callable(spec: str) -> Callable[..., Any]:
    """Load the function that FILE.py:FUNCTION names, wrapped so that its errors are reported as the user's."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise UsageError(f"{spec!r} is not of the form FILE.py:FUNCTION.")
    if not Path(file).is_file():
        raise QuantkitError(f"{file}: no such file. Check the path.")
    note_input(Path(file))
    with user_code(spec):
        function = runpy.run_path(file).get(name)
    if not callable(function):
        raise QuantkitError(f"{file}: defines no function {name!r}. Check the name after the colon.")
    guarded: Callable[..., Any] = user_code(spec)(function)
    return guarded


@contextmanager
def user_code(spec: str) -> Iterator[None]:
    """Report what the block raises as an error in the user's code, and not as a bug in quantkit."""
    folder = str(Path(spec.rpartition(":")[0]).resolve().parent)
    sys.path.insert(0, folder)  # The file can then import its neighbours, as it can when it is run.
    try:
        with watching_user_code():
            yield
    except QuantkitError:
        raise
    except (Exception, SystemExit) as error:
        raise QuantkitError(
            f"{spec} raised {type(error).__name__}: {one_line(error)}. Run with --verbose for the traceback."
        ) from error
    finally:
        sys.path.remove(folder)
