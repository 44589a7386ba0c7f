"""Time each model that a program runs, and open a quantized file in the place of each known float one."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import layout
from .hooks import WEIGHTS_FOLDER, weights_folder
from .identity import digest_of
from .tallies import Tallies, Tally
from .wrapping import Wrappers


class KnownModel(NamedTuple):
    """This describes a float model. A run's folder lists them in the file `layout.KNOWN_MODELS`."""

    name: str
    path: str
    size: int
    digest: str
    # This file is opened in its place. It is None in a float run.
    replacement: str | None


class Swapper(Wrappers):
    """A float run has the same hooks as a quantized one, so that they cost both the same time."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._known = [KnownModel(*fields) for fields in json.loads((folder / layout.KNOWN_MODELS).read_bytes())]
        self._tallies = Tallies(folder)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._tallies.restart)

    def install(self, module: Any) -> None:
        self._wrap(module.InferenceSession, "__init__", self._on_open)
        for name in ("run", "run_with_ort_values", "run_with_ortvaluevector", "run_with_iobinding"):
            self._wrap(module.Session, name, self._on_run)
        self._wrap(module.Session, "run_async", self._on_run_async)

    def _on_open(self, session: Any, arguments: list[Any], proceed: Callable[[], Any]) -> None:
        source, options = arguments[:2]
        if isinstance(source, (str, os.PathLike)):
            source = Path(os.fsdecode(source))
        elif not isinstance(source, bytes):
            proceed()  # The runtime says what is wrong with it.
            return
        known = self._match(source, options)
        name = known.name if known else _name_of_other(source)
        session._quantkit_name = name
        replacement = known.replacement if known else None
        if replacement:
            arguments[0] = replacement
        with _adapted(options, replacement), self._counting_failure(name):
            start = time.perf_counter()
            proceed()
            self._tallies.add(name, Tally(sessions=1, load_seconds=time.perf_counter() - start))

    def _match(self, source: Path | bytes, options: Any) -> KnownModel | None:
        """Find the float model that has this content. Hashing takes the program's time, so it is the last resort."""
        with suppress(OSError, ValueError):  # The runtime reports a file that cannot be read.
            size = len(source) if isinstance(source, bytes) else source.stat().st_size
            candidates = [known for known in self._known if known.size == size]
            for known in candidates:
                if isinstance(source, Path) and _is_same_model(source, Path(known.path)):
                    return known
            if candidates:
                digest = digest_of(source, weights_folder(options))
                return next((known for known in candidates if known.digest == digest), None)
        return None

    @contextmanager
    def _counting_failure(self, name: str) -> Iterator[None]:
        """Count an error of the block, since the program may catch it and go on without the model."""
        try:
            yield
        except Exception:
            self._tallies.add(name, Tally(failures=1))
            raise

    def _on_run(self, session: Any, arguments: list[Any], proceed: Callable[[], Any]) -> Any:
        name = _name_of(session)
        with self._counting_failure(name):
            start = time.perf_counter()
            results = proceed()
            seconds = time.perf_counter() - start
        self._tallies.add(name, Tally(calls=1, seconds=seconds))
        return results

    def _on_run_async(self, session: Any, arguments: list[Any], proceed: Callable[[], Any]) -> Any:
        """Time a call that returns at once, up to the moment at which the runtime calls back."""
        name = _name_of(session)
        callback = arguments[2]
        start = time.perf_counter()

        def count_and_call_back(results: Any, user_data: Any, error: str) -> Any:
            seconds = time.perf_counter() - start
            self._tallies.add(name, Tally(failures=1) if error else Tally(calls=1, seconds=seconds))
            return callback(results, user_data, error)

        arguments[2] = count_and_call_back
        with self._counting_failure(name):
            return proceed()


def _is_same_model(path: Path, other: Path) -> bool:
    """Tell whether two paths name one file in one folder. Links elsewhere may lie beside other side files."""
    return path.samefile(other) and path.parent.samefile(other.parent)


def _name_of(session: Any) -> str:
    return str(vars(session).get("_quantkit_name", "a model of unknown origin"))


def _name_of_other(source: Path | bytes) -> str:
    """Name a model that is not a known one. An absolute path cannot be mistaken for the name of one that is."""
    return f"a model of {len(source):,} bytes" if isinstance(source, bytes) else str(source.absolute())


@contextmanager
def _adapted(options: Any, replacement: str | None) -> Iterator[None]:
    """Change the program's session options for the block, where they would be wrong for the replacement."""
    if options is None or replacement is None:
        yield
        return
    saved_model = options.optimized_model_filepath
    folder = weights_folder(options)
    # The runtime would write the quantized model to where the program keeps its optimised float one.
    options.optimized_model_filepath = ""
    if folder != Path():
        options.add_session_config_entry(WEIGHTS_FOLDER, str(Path(replacement).parent))
    try:
        yield
    finally:
        options.optimized_model_filepath = saved_model
        if folder != Path():
            options.add_session_config_entry(WEIGHTS_FOLDER, str(folder))
