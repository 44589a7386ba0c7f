"""Watch ONNX Runtime's Python sessions. Whatever goes wrong here is noted, and never reaches the program."""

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
from .wrapping import Wrappers

# NumPy has other names than the runtime for these element types.
_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": "object"}
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class Hooks(Wrappers):
    """The hooks wrap the methods of the runtime's sessions, and report each call to a sampler."""

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self._sampler = sampler
        self._described: set[str] = set()

    def install(self, module: Any) -> None:
        """Wrap the methods in the runtime's module that open a session, run it, or bind its inputs and outputs."""
        with self._guarded():
            self._wrap(module.InferenceSession, "__init__", self._on_open)
            for name in ("run", "run_with_ort_values", "run_async"):
                self._wrap(module.Session, name, self._on_run)
            self._wrap(module.Session, "run_with_ortvaluevector", self._on_run_with_vectors)
            self._wrap(module.Session, "run_with_iobinding", self._on_run_with_binding)
            for name in ("bind_cpu_input", "bind_ortvalue_input", "bind_input", "clear_binding_inputs"):
                self._wrap(module.IOBinding, name, functools.partial(self._on_bind, "_quantkit_inputs"))
            for name in ("bind_output", "bind_ortvalue_output", "clear_binding_outputs"):
                self._wrap(module.IOBinding, name, functools.partial(self._on_bind, "_quantkit_outputs"))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Note any error of the block in the recording, and let the program go on."""
        try:
            yield
        except Exception as error:
            self._sampler.fault(f"{type(error).__name__}: {error}")

    def _on_open(self, session: Any, arguments: list[Any], proceed: Callable[[], Any]) -> None:
        proceed()
        with self._guarded():
            # The model is hashed at once, since its file may be a temporary one.
            self._model_of(session)

    def _model_of(self, session: Any) -> str:
        """Return the digest of a session's model. It is computed once, and the model is described on first sight."""
        if "_quantkit_model" not in vars(session):
            session._quantkit_model = _identify(session)
        model, name = session._quantkit_model
        if model not in self._described:
            self._sampler.describe(model, {"name": name})
            self._described.add(model)
        return str(model)

    def _before(self, session: Any, inputs: dict[str, Any], outputs: list[str]) -> Call:
        """Convert a run's inputs to arrays, and report the start of the call to the sampler."""
        types = _input_types(session)
        feed = {name: _as_array(value, types[name]) for name, value in inputs.items() if name in types}
        return self._sampler.before(self._model_of(session), feed, outputs)

    def _after(self, call: Call | None, results: Callable[[], Iterable[Any]]) -> None:
        """Report a call's outputs to the sampler. `call` is None if its start could not be recorded."""
        if call is not None:
            with self._guarded():
                self._sampler.after(call, dict(zip(call.outputs, map(_as_output, results()))))

    def _on_run(self, session: Any, arguments: list[Any], proceed: Callable[[], Any]) -> Any:
        """Record a call of `run`, or of a method with the same first arguments."""
        call = None
        with self._guarded():
            output_names, inputs = arguments[:2]
            if not output_names:
                output_names = [output.name for output in session.get_outputs()]
            call = self._before(session, inputs, list(output_names))
        results = proceed()
        # run_async returns no results, so its outputs are not followed.
        self._after(call, lambda: results or ())
        return results

    def _on_run_with_vectors(self, session: Any, arguments: list[Any], proceed: Callable[[], Any]) -> Any:
        """Record a call of `run_with_ortvaluevector`, which puts its outputs into one of its arguments."""
        call = None
        with self._guarded():
            _, feed_names, feeds, fetch_names, fetches = arguments[:5]
            call = self._before(session, dict(zip(feed_names, feeds)), list(fetch_names))
        results = proceed()
        self._after(call, lambda: fetches)
        return results

    def _on_bind(self, side: str, binding: Any, arguments: list[Any], proceed: Callable[[], Any]) -> None:
        """Remember what is bound to each name, in the binding's attribute `side`.

        A call with no arguments clears it.
        """
        proceed()
        with self._guarded():
            bound = vars(binding).setdefault(side, {})
            if arguments:
                bound[arguments[0]] = arguments[1:]
            else:
                bound.clear()

    def _on_run_with_binding(self, session: Any, arguments: list[Any], proceed: Callable[[], Any]) -> Any:
        """Record a call of `run_with_iobinding`, whose inputs and outputs were bound earlier."""
        call = None
        binding = arguments[0]
        with self._guarded():
            types = _input_types(session)
            inputs = vars(binding).get("_quantkit_inputs", {})
            if {spec.name for spec in session.get_inputs()} - inputs.keys():
                raise ValueError("some inputs were bound before the recording began")
            feed = {name: _bound_array(inputs[name], onnx_type) for name, onnx_type in types.items() if name in inputs}
            call = self._sampler.before(self._model_of(session), feed, list(binding._quantkit_outputs))
        results = proceed()
        self._after(call, binding.get_outputs)
        return results


def _identify(session: Any) -> tuple[str, str | None]:
    """Return the digest of a session's model, and the name of its file if it was loaded from one."""
    if not session._model_path:
        return digest_of(bytes(session._model_bytes), weights_folder(session.get_session_options())), None
    path = Path(os.fsdecode(session._model_path))
    return digest_of(path), path.name


def _input_types(session: Any) -> dict[str, str]:
    """Return the type of each input, which includes those that have a default value."""
    return {spec.name: spec.type for spec in (*session.get_inputs(), *session.get_overridable_initializers())}


def weights_folder(options: Any) -> Path:
    """Return where, under these session options, the runtime looks for the side files of a model given as bytes."""
    if options is not None:
        with suppress(RuntimeError):  # The runtime raises this if the entry is not set.
            return Path(options.get_session_config_entry(WEIGHTS_FOLDER))
    return Path()


def _numpy_dtype(onnx_type: str) -> str:
    """Translate a type such as `tensor(float)` to NumPy's name for its elements."""
    if not onnx_type.startswith("tensor("):
        raise ValueError(f"an input of the type {onnx_type} cannot be recorded; feed it from a --reader")
    element = onnx_type[len("tensor(") : -1]
    return _NUMPY_TYPES.get(element, element)


def _as_array(value: Any, onnx_type: str) -> Any:
    """Convert an array, a list or an OrtValue to an array of this type, with the program's own NumPy."""
    return sys.modules["numpy"].asarray(value.numpy() if hasattr(value, "numpy") else value, _numpy_dtype(onnx_type))


def _bound_array(binding: list[Any], onnx_type: str) -> Any:
    """Read a bound input, which is either one value or the device, shape and address of a buffer."""
    if len(binding) == 1:
        return _as_array(binding[0], onnx_type)
    device, _, _, shape, address = binding
    if device != "cpu":
        raise ValueError(f"an input that is bound by its address on {device} cannot be read; record a run on the CPU")
    array = sys.modules["numpy"].empty(shape, _numpy_dtype(onnx_type))
    ctypes.memmove(array.ctypes.data, address, array.nbytes)
    return array


def _as_output(value: Any) -> Any:
    """Convert an OrtValue that holds a tensor to an array, and return any other output unchanged."""
    return value.numpy() if hasattr(value, "is_tensor") and value.is_tensor() else value
