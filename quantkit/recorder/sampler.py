"""Keep a bounded, evenly drawn and repeatable sample of a program's calls.

A call that is fed an earlier output joins that call's sequence. Each sequence gets a rank between 0 and 1, and those of
the lowest ranks are kept whole.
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
# This many recent outputs are recognised when they come back, which is more than any decoder's step has.
_REMEMBERED_OUTPUTS = 4096
# An array of up to this many values is hashed whole. A larger one is sampled, so that a long cache costs no time.
_LARGEST_HASHED = 1 << 18
# About this many of its values are then hashed. It is an estimate of enough to tell two arrays apart.
_HASHED_VALUES = 4099
# A fault may recur on every call, so the log of faults is bounded.
_MOST_FAULTS = 20
_LONGEST_FAULT = 300
# This sorts after the name of every sequence, and so admits them all.
_NO_CUTOFF = "~"


class OpenSequence:
    """An open sequence is a series of linked calls that may still grow."""

    def __init__(self, model: str, path: Path | None) -> None:
        self.model = model
        # The path is None unless the sequence is kept.
        self.path = path
        self.calls = 0
        self.size = 0
        # This maps the fingerprint of each stored value from another model to the call and the input that hold it.
        self.held: dict[object, tuple[int, str]] = {}


class Call:
    """A call is one run of one session."""

    def __init__(self, model: str, sequence: OpenSequence, outputs: list[str]) -> None:
        self.model = model
        self.sequence = sequence
        self.outputs = outputs
        # This is the call's index in each sequence that holds it.
        self.places: dict[OpenSequence, int] = {}
        # This is its JSON record and the bytes of its inputs, for as long as it may have to be written.
        self.content: tuple[dict[str, Any], list[bytes]] | None = None
        # This is true if none of its inputs is an earlier output.
        self.stands_alone = False


class Sampler:
    """The sampler links calls into sequences, and writes at most about `limit` sequences for each model."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self.restart()

    def restart(self) -> None:
        """Forget all calls. A forked child does this too, since it must not add to its parent's sequences."""
        self._lock = threading.Lock()
        # This maps the fingerprint of each recent output to its call and its name, the oldest first.
        self._outputs: OrderedDict[object, tuple[Call, str]] = OrderedDict()
        # For each model, these hold the number of its latest sequence and the rank of its first.
        self._started: dict[str, int] = {}
        self._offsets: dict[str, float] = {}
        # This holds the lowest name that was evicted for each model. A sequence that sorts after it is not kept.
        self._cutoffs: dict[str, str] = {}
        # This share of each model's limits may yet be added before the next eviction.
        self._room: dict[str, float] = defaultdict(float)
        self._latest: dict[str, Call] = {}
        self._faults: set[str] = set()

    def describe(self, model: str, facts: dict[str, Any]) -> None:
        """Write a model's description atomically, since other processes may be writing the same one."""
        folder = self._folder / model
        folder.mkdir(exist_ok=True)
        draft = folder / f".{os.getpid()}-{threading.get_ident()}"
        draft.write_text(json.dumps(facts), encoding="utf-8")
        description = folder / layout.DESCRIPTION
        try:
            draft.replace(description)
        except PermissionError:  # Windows refuses while another process is replacing the same file.
            if not description.exists():
                raise
            draft.unlink()

    def fault(self, text: str) -> None:
        """Add a line to the recording's log of faults, unless it is a repeat or the log is full."""
        if text in self._faults or len(self._faults) >= _MOST_FAULTS:
            return
        self._faults.add(text)
        line = " ".join(text.split())[:_LONGEST_FAULT]
        log = self._folder / layout.FAULTS
        with suppress(OSError), log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(line + "\n")

    def before(self, model: str, feed: dict[str, Any], outputs: list[str]) -> Call:
        """Start a call: find the earlier outputs among its inputs, and choose its sequence.

        The inputs are copied at this point, since the run may write its outputs over them.
        """
        fingerprints = {name: _fingerprint(array) for name, array in feed.items()}
        with self._lock:
            links = {
                name: self._outputs[fingerprint]
                for name, fingerprint in fingerprints.items()
                if fingerprint in self._outputs
            }
            call = Call(model, self._sequence_for(model, links, feed), outputs)
            call.stands_alone = not links
            if call.sequence.path:
                # A lone call that feeds this one, as an encoder's does, is copied into this sequence.
                for producer, _ in links.values():
                    if producer.content and producer.stands_alone and call.sequence not in producer.places:
                        self._append(producer, call.sequence)
            # One that stands alone may yet turn out to feed a sequence that is kept.
            if call.sequence.path or (call.stands_alone and len(self._started) > 1):
                call.content = _encode(call, feed, links, fingerprints)
            return call

    def after(self, call: Call, results: dict[str, Any]) -> None:
        """Finish a call: write it if its sequence is kept, and remember its outputs in case they come back."""
        fingerprints = {name: _fingerprint(array) for name, array in results.items()}
        with self._lock:
            self._append(call, call.sequence)
            # Only the latest call of each model keeps its inputs in memory.
            earlier = self._latest.get(call.model)
            if earlier is not None:
                earlier.content = None
            self._latest[call.model] = call
            for name, fingerprint in fingerprints.items():
                if fingerprint is not None:
                    self._outputs[fingerprint] = call, name
                    self._outputs.move_to_end(fingerprint)
            while len(self._outputs) > _REMEMBERED_OUTPUTS:
                self._outputs.popitem(last=False)

    def _sequence_for(self, model: str, links: dict[str, tuple[Call, str]], feed: dict[str, Any]) -> OpenSequence:
        """Return the sequence of the call that feeds this one, or start a new one if there is none or it is full."""
        # A model's own state counts before what another model gave it.
        producers = sorted((producer for producer, _ in links.values()), key=lambda producer: producer.model != model)
        if producers:
            sequence = producers[0].sequence
            if sequence.calls < layout.MOST_SEQUENCE_CALLS and sequence.size < layout.MOST_SEQUENCE_BYTES:
                return sequence
        if model not in self._started:
            self._offsets[model] = self._claim_offset(model, feed)
        number = self._started.get(model, -1) + 1
        self._started[model] = number
        rank = (self._offsets[model] + number * _GOLDEN) % 1
        # The names sort as the ranks do.
        name = f"{int(rank * 1e12):012d}-{number}"
        return OpenSequence(model, self._admit(model, name))

    def _claim_offset(self, model: str, feed: dict[str, Any]) -> float:
        """Seed this process's draw from its first input, so that a second run draws the same.

        Workers often begin with one and the same warm-up call, so each takes the next seed that is free.
        """
        checksum = zlib.crc32(b"".join(_sampled_bytes(feed[name]) for name in sorted(feed)))
        for turn in itertools.count():
            with suppress(FileExistsError):
                (self._folder / model / f"{layout.SEED_PREFIX}{checksum}-{turn}").touch(exist_ok=False)
                break
        return checksum / 2**32 + turn * _SILVER

    def _admit(self, model: str, name: str) -> Path | None:
        """Create the file of a new sequence and return its path, or return None if its rank is too high to keep.

        All processes share the folder, and so the bound.
        """
        if name > self._cutoffs.get(model, _NO_CUTOFF):
            return None
        path = self._folder / model / (name + layout.SEQUENCE_SUFFIX)
        path.touch(exist_ok=False)
        self._use_room(model, 1 / self._limit)
        return path

    def _use_room(self, model: str, share: float) -> None:
        """Count a share of a model's limits as used, and evict sequences once the slack is spent."""
        self._room[model] -= share
        if self._room[model] < 0:
            self._room[model] = _SLACK
            evicted = evict(self._folder / model, self._limit)
            self._cutoffs[model] = min([self._cutoffs.get(model, _NO_CUTOFF), *evicted])

    def _append(self, call: Call, sequence: OpenSequence) -> None:
        """Give a call the next index in a sequence, and write it to the sequence's file if that is kept."""
        call.places[sequence] = sequence.calls
        sequence.calls += 1
        if sequence.path is None or call.content is None:
            return
        facts, arrays = call.content
        text = json.dumps(facts).encode()
        data = b"".join(arrays)
        checksum = zlib.crc32(data, zlib.crc32(text))
        # The path is put back only after the write, so that a write that fails ends the sequence.
        path = sequence.path
        sequence.path = None
        with suppress(FileNotFoundError), path.open("r+b") as file:  # The file may have been evicted.
            file.seek(0, os.SEEK_END)
            file.write(layout.CALL_HEAD.pack(len(text), len(data), checksum) + text + data)
            sequence.path = path
        for name, entry in facts["inputs"].items():
            if "mark" in entry:
                sequence.held[entry["mark"]] = call.places[sequence], name
        size = len(text) + len(data)
        sequence.size += size
        self._use_room(sequence.model, size / layout.BYTES_A_MODEL)


def evict(folder: Path, limit: int) -> list[str]:
    """Delete a model's sequences of the highest ranks until the rest fit its limits, and return their names."""
    evicted = []
    size = 0
    for index, path in enumerate(sorted(folder.glob("*" + layout.SEQUENCE_SUFFIX), key=str)):
        # Another process may be evicting too. Windows keeps a file that is being written, until the take is sealed.
        with suppress(FileNotFoundError, PermissionError):
            size += path.stat().st_size
            # The first sequence is kept whatever its size.
            if index >= limit or (index > 0 and size > layout.BYTES_A_MODEL):
                evicted.append(path.name)
                path.unlink()
    return evicted


def _encode(
    call: Call, feed: dict[str, Any], links: dict[str, tuple[Call, str]], fingerprints: dict[str, str | None]
) -> tuple[dict[str, Any], list[bytes]]:
    """Return a call's JSON record, and the bytes of the inputs that have to be stored.

    A model's own state is left out, since a replay computes it again. What another model made is stored once in a
    sequence.
    """
    inputs: dict[str, dict[str, Any]] = {}
    arrays = []
    for name, array in feed.items():
        entry: dict[str, Any] = {"shape": list(array.shape), "dtype": array.dtype.str}
        inputs[name] = entry
        producer, output = links.get(name, (None, ""))
        if producer is not None:
            entry.update(model=producer.model, output=output, call=producer.places.get(call.sequence))
            is_own_state = producer.model == call.model and entry["call"] is not None
            if is_own_state:
                continue
        if fingerprints[name] in call.sequence.held:
            entry["same"] = call.sequence.held[fingerprints[name]]
        elif array.dtype.kind in "OSU":
            entry["texts"] = [
                text.decode() if isinstance(text, bytes) else str(text) for text in array.ravel().tolist()
            ]
        elif array.nbytes > layout.MOST_SEQUENCE_BYTES:
            raise ValueError(f"the input {name!r} is larger than {layout.MOST_SEQUENCE_BYTES >> 20} MiB")
        else:
            arrays.append(array.tobytes())
            entry["bytes"] = len(arrays[-1])
            if producer is not None:
                entry["mark"] = fingerprints[name]
    return {"model": call.model, "inputs": inputs, "outputs": call.outputs}, arrays


def _sampled_bytes(array: Any) -> bytes:
    """Return the bytes of an array for hashing, or those of evenly spaced values if it is large."""
    if array.dtype.kind == "O":
        return repr(array.tolist()).encode()
    if array.size <= _LARGEST_HASHED:
        return bytes(array.tobytes())
    # An odd stride does not fall in step with axes whose sizes are powers of two.
    stride = (array.size // _HASHED_VALUES) | 1
    return bytes(array.flat[::stride].tobytes())


def _fingerprint(array: Any) -> str | None:
    """Return a hash by which a float output is recognised when it comes back as an input.

    Return None where chance could give the same values: for integers, a single number, or a constant array.
    """
    if not hasattr(array, "dtype") or array.dtype.kind != "f" or array.size < 2:
        return None
    content = _sampled_bytes(array)
    width = array.dtype.itemsize
    is_constant = content[width:] == content[:-width]
    if is_constant:
        return None
    return f"{array.size}-{zlib.crc32(content):x}-{zlib.adler32(content):x}"
