"""These functions prepare the start of a user's Python program, with quantkit's hooks inside it."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.files.atomic import scratch_folder
from quantkit.recorder import layout

NO_SESSION = (
    "The program opened no session through the Python package onnxruntime. It may call the runtime from C++ "
    "(as sherpa-onnx and onnxruntime-genai do), run in a container, or be started with python -I, -E or -S."
)
_PACKAGE = "_quantkit_recorder"
_SITECUSTOMIZE = f"""import os
from {_PACKAGE}.start import as_sitecustomize
as_sitecustomize(os.path.dirname(__file__))
"""


def find_program(name: str) -> str:
    """Return the executable that a command's first word names.

    Windows itself would look beside the base interpreter before PATH, and so miss the python of a virtual environment.
    """
    executable = shutil.which(name)
    if not executable and sys.platform == "win32":
        # Before Python 3.12, `which` adds no suffix to a path such as .venv\Scripts\python.
        executable = shutil.which(f"{name}.exe")
    if not executable:
        raise QuantkitError(f"{name}: no such program. Give a whole command, as in `-- python app.py`.")
    return executable


def require_no_hooks() -> None:
    """Refuse to hook a program from inside one that is hooked already."""
    if layout.ENVIRONMENT in os.environ:
        raise UsageError("This program is being recorded already. Record it only once.")
    if layout.SWAP_ENVIRONMENT in os.environ:
        raise UsageError("This program is being run by `quantkit compare`, so it cannot record or compare another.")


@contextmanager
def hooked_python_path() -> Iterator[str]:
    """Yield a PYTHONPATH with a `sitecustomize` that installs the hooks which the environment asks for."""
    with scratch_folder() as site:
        shutil.copytree(Path(layout.__file__).parent, site / _PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
        (site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        yield os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
