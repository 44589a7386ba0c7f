"""These locks tell a live run's files from a dead one's, since the system releases them when their process ends.

POSIX locks the file or folder itself. Windows cannot lock a folder, so there a mutex is named after its path.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import hashlib
    import time
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateMutexW.argtypes = (wintypes.LPVOID, wintypes.BOOL, wintypes.LPCWSTR)
    _kernel.CreateMutexW.restype = wintypes.HANDLE
    _kernel.OpenMutexW.argtypes = (wintypes.DWORD, wintypes.BOOL, wintypes.LPCWSTR)
    _kernel.OpenMutexW.restype = wintypes.HANDLE
    _kernel.WaitForSingleObject.argtypes = (wintypes.HANDLE, wintypes.DWORD)
    _kernel.ReleaseMutex.argtypes = (wintypes.HANDLE,)
    _kernel.CloseHandle.argtypes = (wintypes.HANDLE,)
    _SYNCHRONIZE = 0x100000
    _WAIT_TIMEOUT = 0x102
    _ERROR_FILE_NOT_FOUND = 2
    _WAIT_MS = 100  # Ctrl-C is noticed only between two waits.
    _DAY = 86400  # A folder on a network share that is older than this is taken to be a dead run's.

    def _mutex_name(folder: Path) -> str:
        """Name a folder's mutex, for all the sessions of this computer and every spelling of its path."""
        real_path = os.path.normcase(folder.resolve())
        return f"Global\\quantkit-{hashlib.sha256(os.fsencode(real_path)).hexdigest()}"

    @contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Take turns with this user's other runs in this folder."""
        mutex = _kernel.CreateMutexW(None, False, _mutex_name(folder))
        if not mutex:  # It belongs to another user.
            yield
            return
        try:
            while _kernel.WaitForSingleObject(mutex, _WAIT_MS) == _WAIT_TIMEOUT:
                pass
            yield
        finally:
            _kernel.ReleaseMutex(mutex)
            _kernel.CloseHandle(mutex)

    def hold(descriptor: int) -> None:
        """Do nothing. Windows refuses to delete an open file, which protects it as a lock would."""

    def is_abandoned(path: Path) -> bool:
        """Tell whether no live run holds this folder. For a file, only an attempt to delete it can tell."""
        if not path.is_dir():
            return True
        # A run on another computer holds no mutex on this one.
        is_on_network = path.resolve().drive.startswith("\\\\")
        if is_on_network and time.time() - path.stat().st_mtime < _DAY:
            return False
        # A mutex exists only while some process has it open.
        mutex = _kernel.OpenMutexW(_SYNCHRONIZE, False, _mutex_name(path))
        if not mutex:
            return ctypes.get_last_error() == _ERROR_FILE_NOT_FOUND
        _kernel.CloseHandle(mutex)
        return False

else:
    import fcntl

    def _lock(descriptor: int, wait: bool) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            return False
        return True

    @contextmanager
    def locked(folder: Path) -> Iterator[None]:
        """Take turns with other runs in this folder, where the file system has locks."""
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except OSError:
            yield
            return
        try:
            hold(descriptor)
            yield
        finally:
            os.close(descriptor)

    def hold(descriptor: int) -> None:
        """Lock an open file until it is closed."""
        _lock(descriptor, wait=True)

    def is_abandoned(path: Path) -> bool:
        """Tell whether no live run holds the lock on this file or folder."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return _lock(descriptor, wait=False)
        finally:
            os.close(descriptor)


def is_locked(folder: Path) -> bool:
    """Tell whether a live run holds this folder with `locked`."""
    try:
        return not is_abandoned(folder)
    except OSError:
        return False
