"""Watching ONNX Runtime's Python sessions. Whatever goes wrong here is noted, and never reaches the program."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .identity import digest_of
from .sampler import Call, Sampler

SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_TYPES = {"float": "float32", "double": "float64", "string": "object"}
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class Hooks:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._originals: list[tuple[type, str, Any]] = []
        self._described: set[str] = set()

    def install(self, module: Any) -> None:
        with self._guarded():
            self._wrap(module.InferenceSession, "__init__", self._opened)
            for name in ("run", "run_with_ort_values", "run_async"):
                self._wrap(module.Session, name, self._run)
            self._wrap(module.Session, "run_with_ortvaluevector", self._run_vectors)
            self._wrap(module.Session, "run_with_iobinding", self._run_bound)
            for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_input", "clear_binding_inputs"):
                self._wrap(module.IOBinding, name, functools.partial(self._bind, "_quantkit_inputs"))
            for name in ("bind_output", "bind_ortvalue_output", "clear_binding_outputs"):
                self._wrap(module.IOBinding, name, functools.partial(self._bind, "_quantkit_outputs"))

    def remove(self) -> None:
        for owner, name, original in self._originals:
            setattr(owner, name, original)

    def _wrap(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name, None)
        if original is None:  # older runtimes lack some
            return
        names = original.__code__.co_varnames[1 : original.__code__.co_argcount]

        @functools.wraps(original)
        def wrapper(own: Any, *args: Any, **kwargs: Any) -> Any:
            given = [*args, *(kwargs.get(each) for each in names[len(args) :])]
            return around(own, given, lambda: original(own, *args, **kwargs))

        self._originals.append((owner, name, original))
        setattr(owner, name, wrapper)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._sampler.fault(f"{type(error).__name__}: {error}")

    def _opened(self, session: Any, given: list[Any], proceed: Callable[[], Any]) -> None:
        proceed()
        with self._guarded():
            self._model_of(session)  # now, since its file may be a temporary one

    def _model_of(self, session: Any) -> str:
        if "_quantkit_model" not in vars(session):
            path = session._model_path and Path(os.fsdecode(session._model_path))
            digest = digest_of(path) if path else digest_of(bytes(session._model_bytes), _weights_folder(session))
            session._quantkit_model = digest, path and path.name
        model, name = session._quantkit_model
        if model not in self._described:
            self._sampler.describe(model, {"name": name})
            self._described.add(model)
        return str(model)

    def _before(self, session: Any, inputs: dict[str, Any], outputs: list[str]) -> Call:
        types = _input_types(session)
        feed = {name: _as_array(value, types[name]) for name, value in inputs.items() if name in types}
        return self._sampler.before(self._model_of(session), feed, outputs)

    def _after(self, call: Call | None, results: Callable[[], Iterable[Any]]) -> None:
        if call is not None:
            with self._guarded():
                self._sampler.after(call, dict(zip(call.outputs, map(_result, results()))))

    def _run(self, session: Any, given: list[Any], proceed: Callable[[], Any]) -> Any:
        call = None
        with self._guarded():
            call = self._before(session, given[1], list(given[0] or (each.name for each in session.get_outputs())))
        results = proceed()
        # run_async gives none, so what it puts out is not followed.
        self._after(call, lambda: results or ())
        return results

    def _run_vectors(self, session: Any, given: list[Any], proceed: Callable[[], Any]) -> Any:
        call = None
        with self._guarded():
            _, feed_names, feeds, fetch_names, fetches = given[:5]
            call = self._before(session, dict(zip(feed_names, feeds)), list(fetch_names))
        results = proceed()
        self._after(call, lambda: fetches)
        return results

    def _bind(self, side: str, binding: Any, given: list[Any], proceed: Callable[[], Any]) -> None:
        proceed()
        with self._guarded():
            bound = vars(binding).setdefault(side, {})
            if given:
                bound[given[0]] = given[1:]
            else:
                bound.clear()

    def _run_bound(self, session: Any, given: list[Any], proceed: Callable[[], Any]) -> Any:
        call, binding = None, given[0]
        with self._guarded():
            types = _input_types(session)
            inputs = vars(binding).get("_quantkit_inputs", {})
            if {each.name for each in session.get_inputs()} - inputs.keys():
                raise ValueError("some inputs were bound before the recording began")
            feed = {name: _bound_array(inputs[name], kind) for name, kind in types.items() if name in inputs}
            call = self._sampler.before(self._model_of(session), feed, list(binding._quantkit_outputs))
        results = proceed()
        self._after(call, binding.get_outputs)
        return results


def _input_types(session: Any) -> dict[str, str]:
    """Return the type of each input, which includes those that have a default value."""
    return {each.name: each.type for each in (*session.get_inputs(), *session.get_overridable_initializers())}


def _weights_folder(session: Any) -> Path:
    """Return where the runtime looks for the side files of a model that it was given as bytes."""
    with suppress(RuntimeError):  # the entry is not set
        return Path(session.get_session_options().get_session_config_entry(_WEIGHTS_FOLDER))
    return Path()


def _dtype(kind: str) -> str:
    if not kind.startswith("tensor("):
        raise ValueError(f"an input of the type {kind} cannot be recorded; feed it from a --reader")
    return _TYPES.get(kind[7:-1], kind[7:-1])


def _as_array(value: Any, kind: str) -> Any:
    return sys.modules["numpy"].asarray(value.numpy() if hasattr(value, "numpy") else value, _dtype(kind))


def _bound_array(binding: list[Any], kind: str) -> Any:
    if len(binding) == 1:
        return _as_array(binding[0], kind)
    device, _, _, shape, address = binding
    if device != "cpu":
        raise ValueError(f"an input that is bound by its address on {device} cannot be read; record a run on the CPU")
    array = sys.modules["numpy"].empty(shape, _dtype(kind))
    ctypes.memmove(array.ctypes.data, address, array.nbytes)
    return array


def _result(value: Any) -> Any:
    return value.numpy() if hasattr(value, "is_tensor") and value.is_tensor() else value
