"""Start recording in a process that may not have imported ONNX Runtime yet, and may never do so."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from . import layout
from .hooks import SESSIONS, Hooks
from .sampler import Sampler


class Recorder:
    """A recorder hooks the runtime's sessions. Until the runtime is imported, it waits for that as an import finder."""

    def __init__(self, folder: Path, limit: int) -> None:
        sampler = Sampler(folder, limit)
        self._hooks = Hooks(sampler)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=sampler.restart)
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


def as_sitecustomize(own_folder: str) -> None:
    """Start recording if the environment asks for it, and then run the program's own sitecustomize.

    Python imports only the first sitecustomize on its path, and the one in `own_folder` hides any other.
    """
    sys.path[:] = [entry for entry in sys.path if entry != own_folder]
    if layout.ENVIRONMENT in os.environ:
        folder, limit = json.loads(os.environ[layout.ENVIRONMENT])
        Recorder(Path(folder), limit)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])
