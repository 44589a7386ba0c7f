"""What differs between the operating systems on which the tests run."""

import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest

# This is SIGKILL. Windows has no such signal, and there os.kill ends a process with the number as its exit code.
KILL = 9
KILLED = KILL if sys.platform == "win32" else -KILL


@cache
def has_symlinks():
    """Windows makes symbolic links only for an administrator or in developer mode, and Wine only pretends to."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        try:
            link.symlink_to(folder)
        except OSError:
            return False
        return link.is_symlink()


needs_symlinks = pytest.mark.skipif(not has_symlinks(), reason="needs symbolic links")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="concerns only Windows")
