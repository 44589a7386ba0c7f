"""Keeping a bounded, evenly drawn and repeatable sample of a program's calls.

A call that is fed an earlier output joins that call's stretch. Whole stretches are kept or not.
"""

from __future__ import annotations

import itertools
import json
import os
import threading
import zlib
from collections import OrderedDict, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import layout

# Multiples of this, less their whole part, fill 0..1 evenly however many there are.
_GOLDEN = 0.6180339887498949
# The same holds for this number, which sets apart the processes that begin with the same data.
_SILVER = 0.4142135623730951
# Eviction looks at every file, so a process evicts only when it has added this share of a limit.
_SLACK = 1 / 16
# More outputs than any decoder's step has.
_REMEMBERED_OUTPUTS = 4096
# A larger array is known by this many of its values, so that a long cache costs no time.
_LARGEST_HASHED = 1 << 18
_HASHED_VALUES = 4099


class OpenStretch:
    def __init__(self, model: str, path: Path | None) -> None:
        self.model = model
        # None unless it is kept.
        self.path = path
        self.calls = 0
        self.size = 0
        # The values from other models that it holds already, each with its call and input.
        self.held: dict[object, tuple[int, str]] = {}


class Call:
    def __init__(self, model: str, stretch: OpenStretch, outputs: list[str]) -> None:
        self.model = model
        self.stretch = stretch
        self.outputs = outputs
        # Its place in each stretch that holds it.
        self.places: dict[OpenStretch, int] = {}
        self.content: tuple[dict[str, Any], list[bytes]] | None = None
        self.stands_alone = False


class Sampler:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self.restart()

    def restart(self) -> None:
        """Also for a forked child, which must not add to its parent's stretches."""
        self._lock = threading.Lock()
        self._outputs: OrderedDict[object, tuple[Call, str]] = OrderedDict()
        self._started: dict[str, int] = {}
        self._offsets: dict[str, float] = {}
        self._bars: dict[str, str] = {}
        # The share of each model's limits that may yet be added before the next eviction.
        self._room: dict[str, float] = defaultdict(float)
        self._latest: dict[str, Call] = {}
        self._faults: set[str] = set()

    def describe(self, model: str, facts: dict[str, Any]) -> None:
        folder = self._folder / model
        folder.mkdir(exist_ok=True)
        draft = folder / f".{os.getpid()}-{threading.get_ident()}"
        draft.write_text(json.dumps(facts), encoding="utf-8")
        draft.replace(folder / layout.DESCRIPTION)

    def fault(self, text: str) -> None:
        if text not in self._faults and len(self._faults) < 20:
            self._faults.add(text)
            with suppress(OSError), (self._folder / layout.FAULTS).open(
                "a", encoding="utf-8", errors="replace"
            ) as file:
                file.write(" ".join(text.split())[:300] + "\n")

    def before(self, model: str, feed: dict[str, Any], outputs: list[str]) -> Call:
        """The inputs are taken now, since a run may write its outputs over them."""
        marks = {name: _mark(array) for name, array in feed.items()}
        with self._lock:
            links = {name: self._outputs[mark] for name, mark in marks.items() if mark in self._outputs}
            call = Call(model, self._stretch_for(model, links, feed), outputs)
            call.stands_alone = not links
            if call.stretch.path:
                for maker, _ in links.values():
                    if maker.content and maker.stands_alone and call.stretch not in maker.places:
                        self._append(maker, call.stretch)
            # One that stands alone may yet turn out to feed a stretch that is kept.
            if call.stretch.path or (call.stands_alone and len(self._started) > 1):
                call.content = _encode(call, feed, links, marks)
            return call

    def after(self, call: Call, results: dict[str, Any]) -> None:
        marks = {name: _mark(array) for name, array in results.items()}
        with self._lock:
            self._append(call, call.stretch)
            earlier = self._latest.get(call.model)
            if earlier is not None:
                earlier.content = None
            self._latest[call.model] = call
            for name, mark in marks.items():
                if mark is not None:
                    self._outputs[mark] = call, name
                    self._outputs.move_to_end(mark)
            while len(self._outputs) > _REMEMBERED_OUTPUTS:
                self._outputs.popitem(last=False)

    def _stretch_for(self, model: str, links: dict[str, tuple[Call, str]], feed: dict[str, Any]) -> OpenStretch:
        # A model's own state counts before what another model gave it.
        makers = sorted((maker for maker, _ in links.values()), key=lambda maker: maker.model != model)
        if makers:
            stretch = makers[0].stretch
            if stretch.calls < layout.LONGEST_STRETCH and stretch.size < layout.LARGEST_STRETCH:
                return stretch
        if model not in self._started:
            self._offsets[model] = self._claim_offset(model, feed)
        number = self._started[model] = self._started.get(model, -1) + 1
        rank = (self._offsets[model] + number * _GOLDEN) % 1
        return OpenStretch(model, self._admit(model, f"{int(rank * 1e12):012d}-{number}"))

    def _claim_offset(self, model: str, feed: dict[str, Any]) -> float:
        """Seed this process's draw from its first input, so that a second run draws the same.

        Workers often begin with one and the same warm-up call, so each takes the next seed that is free.
        """
        checksum = zlib.crc32(b"".join(_some_bytes(feed[name]) for name in sorted(feed)))
        for turn in itertools.count():
            with suppress(FileExistsError):
                (self._folder / model / f"{layout.SEED_PREFIX}{checksum}-{turn}").touch(exist_ok=False)
                break
        return checksum / 2**32 + turn * _SILVER

    def _admit(self, model: str, name: str) -> Path | None:
        """The stretches of the lowest ranks are kept. All processes share the folder, and so the bound."""
        if name > self._bars.get(model, "~"):
            return None
        path = self._folder / model / (name + layout.STRETCH_SUFFIX)
        path.touch(exist_ok=False)
        self._use_room(model, 1 / self._limit)
        return path

    def _use_room(self, model: str, share: float) -> None:
        self._room[model] -= share
        if self._room[model] < 0:
            self._room[model] = _SLACK
            evicted = evict(self._folder / model, self._limit)
            self._bars[model] = min([self._bars.get(model, "~"), *evicted])

    def _append(self, call: Call, stretch: OpenStretch) -> None:
        call.places[stretch] = stretch.calls
        stretch.calls += 1
        if stretch.path is None or call.content is None:
            return
        facts, arrays = call.content
        text, data = json.dumps(facts).encode(), b"".join(arrays)
        path, stretch.path = stretch.path, None  # a write that fails ends the stretch
        with suppress(FileNotFoundError), path.open("r+b") as file:  # it may have been evicted
            file.seek(0, os.SEEK_END)
            file.write(layout.CALL_HEAD.pack(len(text), len(data), zlib.crc32(data, zlib.crc32(text))) + text + data)
            stretch.path = path
        for name, entry in facts["inputs"].items():
            if "mark" in entry:
                stretch.held[entry["mark"]] = call.places[stretch], name
        size = len(text) + len(data)
        stretch.size += size
        self._use_room(stretch.model, size / layout.BYTES_A_MODEL)


def evict(folder: Path, limit: int) -> list[str]:
    """Delete a model's stretches of the highest ranks until the rest fit its limits, and return their names."""
    evicted = []
    size = 0
    for index, path in enumerate(sorted(folder.glob("*" + layout.STRETCH_SUFFIX), key=str)):
        with suppress(FileNotFoundError):  # another process may be evicting too
            size += path.stat().st_size
            if index >= limit or (index and size > layout.BYTES_A_MODEL):
                evicted.append(path.name)
                path.unlink()
    return evicted


def _encode(
    call: Call, feed: dict[str, Any], links: dict[str, tuple[Call, str]], marks: dict[str, str | None]
) -> tuple[dict[str, Any], list[bytes]]:
    """State is left out, since the model makes it again. What another model made is stored once."""
    inputs: dict[str, dict[str, Any]] = {}
    arrays = []
    for name, array in feed.items():
        entry = inputs[name] = {"shape": list(array.shape), "dtype": array.dtype.str}
        maker, output = links.get(name, (None, ""))
        if maker is not None:
            entry.update(model=maker.model, output=output, call=maker.places.get(call.stretch))
        if maker is not None and maker.model == call.model and entry["call"] is not None:
            continue
        if marks[name] in call.stretch.held:
            entry["same"] = call.stretch.held[marks[name]]
        elif array.dtype.kind in "OSU":
            entry["texts"] = [
                each.decode() if isinstance(each, bytes) else str(each) for each in array.ravel().tolist()
            ]
        elif array.nbytes > layout.LARGEST_STRETCH:
            raise ValueError(f"the input {name!r} is larger than {layout.LARGEST_STRETCH >> 20} MiB")
        else:
            arrays.append(array.tobytes())
            entry["bytes"] = len(arrays[-1])
            if maker is not None:
                entry["mark"] = marks[name]
    return {"model": call.model, "inputs": inputs, "outputs": call.outputs}, arrays


def _some_bytes(array: Any) -> bytes:
    if array.dtype.kind == "O":
        return repr(array.tolist()).encode()
    some = array if array.size <= _LARGEST_HASHED else array.flat[:: array.size // _HASHED_VALUES | 1]
    return bytes(some.tobytes())


def _mark(array: Any) -> str | None:
    """What an output is known by when it comes back. None where chance could give the same: one number, or zeros."""
    if not hasattr(array, "dtype") or array.dtype.kind != "f" or array.size < 2:
        return None
    content, width = _some_bytes(array), array.dtype.itemsize
    if content[width:] == content[:-width]:
        return None
    return f"{array.size}-{zlib.crc32(content):x}-{zlib.adler32(content):x}"
