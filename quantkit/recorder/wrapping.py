"""Wrap the methods of the runtime's classes, whichever way a program passes their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

# This module of the runtime defines its session classes.
SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"


class Wrappers:
    """A subclass says in `install` which methods it wraps. This class keeps the originals."""

    def __init__(self) -> None:
        self._originals: list[tuple[type, str, Any]] = []

    def install(self, module: Any) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        """Put the runtime's own methods back."""
        for owner, name, original in self._originals:
            setattr(owner, name, original)

    def _wrap(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        """Replace a method by a call of `around(instance, arguments, proceed)`.

        `arguments` has the method's arguments by position, however they were passed. `proceed` calls the original,
        with any argument that was replaced in that list.
        """
        original = getattr(owner, name, None)
        if original is None:  # Older runtimes lack some of the methods.
            return
        parameters = original.__code__.co_varnames[1 : original.__code__.co_argcount]

        @functools.wraps(original)
        def wrapper(instance: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = list(args)
            for parameter in parameters[len(args) :]:
                arguments.append(kwargs.get(parameter))

            def proceed() -> Any:
                named = {key: value for key, value in zip(parameters, arguments) if key in kwargs}
                return original(instance, *arguments[: len(args)], **{**kwargs, **named})

            return around(instance, arguments, proceed)

        self._originals.append((owner, name, original))
        setattr(owner, name, wrapper)
