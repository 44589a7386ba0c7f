"""Beginning to record in a process that has not imported ONNX Runtime yet, and may never do so."""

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
    """It is also the finder that sees the runtime being imported."""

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
        if name != SESSIONS:
            return None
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
    """Python imports only the first sitecustomize on its path, so the one that ours hides is run from here."""
    sys.path[:] = [each for each in sys.path if each != own_folder]
    if layout.ENVIRONMENT in os.environ:
        folder, limit = json.loads(os.environ[layout.ENVIRONMENT])
        Recorder(Path(folder), limit)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])
