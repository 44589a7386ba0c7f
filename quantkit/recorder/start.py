"""Install hooks in a process that may not have imported ONNX Runtime yet, and may never do so."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from . import layout
from .hooks import Hooks
from .sampler import Sampler
from .swap import Swapper
from .wrapping import SESSIONS, Wrappers


class Installer:
    """An installer hooks the runtime's sessions. Until the runtime is imported, it waits as an import finder."""

    def __init__(self, hooks: Wrappers) -> None:
        self._hooks = hooks
        if SESSIONS in sys.modules:
            self._hooks.install(sys.modules[SESSIONS])
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        self._hooks.remove()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Arrange for the hooks to be installed once the runtime's module has run. Other imports are left alone."""
        if name != SESSIONS:
            return None
        # The search below would otherwise come back to this finder.
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute(module)
                if module.__name__ == SESSIONS:
                    self._hooks.install(module)

            spec.loader.exec_module = execute_and_watch
        return spec


def start_recording(folder: Path, limit: int) -> Installer:
    sampler = Sampler(folder, limit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=sampler.restart)
    return Installer(Hooks(sampler))


def as_sitecustomize(own_folder: str) -> None:
    """Install the hooks that the environment asks for, and then run the program's own sitecustomize.

    Python imports only the first sitecustomize on its path, and the one in `own_folder` hides any other.
    """
    sys.path[:] = [entry for entry in sys.path if entry != own_folder]
    if layout.ENVIRONMENT in os.environ:
        folder, limit = json.loads(os.environ[layout.ENVIRONMENT])
        start_recording(Path(folder), limit)
    elif layout.SWAP_ENVIRONMENT in os.environ:
        Installer(Swapper(Path(os.environ[layout.SWAP_ENVIRONMENT])))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])
