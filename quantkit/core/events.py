"""Warnings, notes and progress. Stages announce them; whoever listens decides what to show."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

T = TypeVar("T")
Level = Literal["warning", "note", "detail"]


class Listener:
    """Hears everything and does nothing."""

    def message(self, level: Level, text: str) -> None:
        pass

    def progress(self, label: str, done: int, total: int) -> None:
        pass


class Journal(Listener):
    """Keeps each distinct message for the report, and passes it on once."""

    def __init__(self) -> None:
        self._outer = _listener.get()
        self.messages: dict[Level, list[str]] = {"warning": [], "note": [], "detail": []}

    def message(self, level: Level, text: str) -> None:
        if text not in self.messages[level]:
            self.messages[level].append(text)
            self._outer.message(level, text)

    def progress(self, label: str, done: int, total: int) -> None:
        self._outer.progress(label, done, total)


_SILENCE = Listener()
_listener: ContextVar[Listener] = ContextVar("listener", default=_SILENCE)


@contextmanager
def listening(listener: Listener = _SILENCE) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def messages_so_far(level: Level) -> list[str]:
    listener = _listener.get()
    return list(listener.messages[level]) if isinstance(listener, Journal) else []


def warn(text: str) -> None:
    _listener.get().message("warning", text)


def note(text: str) -> None:
    _listener.get().message("note", text)


def detail(text: str) -> None:
    _listener.get().message("detail", text)


def track(items: Iterable[T], label: str, total: int) -> Iterator[T]:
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
