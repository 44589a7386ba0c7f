"""Stages announce warnings, notes and progress here, and whoever listens decides what to show."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

T = TypeVar("T")
Level = Literal["warning", "note", "detail"]


class Listener:
    """A listener receives messages and progress. This base class ignores them."""

    def message(self, level: Level, text: str) -> None:
        pass

    def progress(self, label: str, done: int, total: int) -> None:
        pass

    def step(self, label: str | None) -> None:
        """Take note that a step of unknown length has begun, or with None that the latest one has ended."""


class Journal(Listener):
    """A journal keeps each distinct message for the report, and passes it on once to the listener before it."""

    def __init__(self) -> None:
        self._outer = _listener.get()
        self.messages: dict[Level, list[str]] = {"warning": [], "note": [], "detail": []}

    def message(self, level: Level, text: str) -> None:
        if text not in self.messages[level]:
            self.messages[level].append(text)
            self._outer.message(level, text)

    def progress(self, label: str, done: int, total: int) -> None:
        self._outer.progress(label, done, total)

    def step(self, label: str | None) -> None:
        self._outer.step(label)


class Postponed(Listener):
    """This listener passes progress on, and holds messages back until they are delivered, which may be never."""

    def __init__(self, earlier: "Postponed | None" = None) -> None:
        self._outer = _listener.get()
        self._messages: list[tuple[Level, str]] = list(earlier._messages) if earlier else []

    def message(self, level: Level, text: str) -> None:
        self._messages.append((level, text))

    def progress(self, label: str, done: int, total: int) -> None:
        self._outer.progress(label, done, total)

    def step(self, label: str | None) -> None:
        self._outer.step(label)

    def deliver(self) -> None:
        for level, text in self._messages:
            self._outer.message(level, text)


_SILENCE = Listener()
_listener: ContextVar[Listener] = ContextVar("listener", default=_SILENCE)


@contextmanager
def listening(listener: Listener = _SILENCE) -> Iterator[None]:
    """Send the block's events to this listener. With no listener, silence them."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def messages_so_far(level: Level) -> list[str]:
    """Return the messages of one level that the current journal has kept."""
    listener = _listener.get()
    return list(listener.messages[level]) if isinstance(listener, Journal) else []


def warn(text: str) -> None:
    _listener.get().message("warning", text)


def note(text: str) -> None:
    _listener.get().message("note", text)


def detail(text: str) -> None:
    """Announce something that only --verbose shows."""
    _listener.get().message("detail", text)


@contextmanager
def working_on(label: str | None) -> Iterator[None]:
    """Announce the block as a step, if it has a label. Other steps and `track` may run inside it."""
    if not label:
        yield
        return
    listener = _listener.get()
    listener.step(label)
    try:
        yield
    finally:
        listener.step(None)


def track(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield the items, and report progress after each. The task is marked as done even if the loop ends early."""
    listener = _listener.get()
    listener.progress(label, 0, total)
    done = 0
    try:
        for done, item in enumerate(items, 1):
            yield item
            listener.progress(label, done, total)
    finally:
        if done < total:
            listener.progress(label, total, total)
