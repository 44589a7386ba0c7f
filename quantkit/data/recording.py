"""This module reads the model calls that `quantkit record` saved, and checks every length and reference in them."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.types import Array
from quantkit.files.text import read_bytes, read_lines
from quantkit.recorder import layout

# This is several times what the recorder lets the file of a call sequence grow to.
_LARGEST_FILE = 4 << 30


@dataclass(frozen=True)
class Link:
    """A link says that an input was this output of an earlier call, as a key-value cache is."""

    model: str
    output: str
    # This is that call's index in the call sequence, or None if it came before the sequence.
    call: int | None


@dataclass(frozen=True)
class RecordedInput:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    link: Link | None
    # This is None for state, which a replay computes again, and where the arrays were not loaded.
    array: Array | None


@dataclass(frozen=True)
class RecordedCall:
    """A call is one run of a model, which is identified by its digest."""

    model: str
    inputs: Mapping[str, RecordedInput]
    # These are the outputs that the program asked for.
    outputs: Sequence[str]

    def renamed(self, digests: Mapping[str, str]) -> "RecordedCall":
        """Return the call with its model's digest, and those in its links, replaced as `digests` maps them."""
        inputs = dict(self.inputs)
        for name, recorded in self.inputs.items():
            if recorded.link and recorded.link.model in digests:
                link = replace(recorded.link, model=digests[recorded.link.model])
                inputs[name] = replace(recorded, link=link)
        return RecordedCall(digests.get(self.model, self.model), inputs, self.outputs)


@dataclass(frozen=True)
class CallSequence:
    """A call sequence is a run of calls that may pass state to each other. It is stored in one file."""

    path: Path
    # These calls lack their arrays, which stay on disk until `load` is called.
    calls: Sequence[RecordedCall]
    # This maps a digest in the file to the one that the model goes by, where they differ.
    digests: Mapping[str, str] = field(default_factory=dict)

    def load(self) -> list[RecordedCall]:
        """Read the calls again, with their arrays."""
        calls = _read_calls(self.path, with_arrays=True)[: len(self.calls)]
        return [call.renamed(self.digests) for call in calls] if self.digests else calls


@dataclass(frozen=True)
class Recording:
    """A recording holds the call sequences that a user's program made, and the names of their models."""

    path: Path
    version: int
    limit: int
    # This is true if the program came to its end, and did not fail.
    is_complete: bool
    # This maps the digest of each model that was opened to its file name. One that was given as bytes has none.
    names: Mapping[str, str | None]
    sequences: Sequence[CallSequence]
    faults: Sequence[str]

    def calls_of(self, model: str) -> list[RecordedCall]:
        """Return every call of the model that has this digest, without the arrays."""
        calls = []
        for sequence in self.sequences:
            calls += [call for call in sequence.calls if call.model == model]
        return calls

    def name_of(self, model: str) -> str:
        """Return what messages call the model that has this digest."""
        return self.names.get(model) or f"a model from bytes ({model[:8]})"

    def attributed(self, owners: Mapping[str, Sequence[str]]) -> "Recording":
        """Return a recording in which each model's calls belong to the digests that `owners` lists for it.

        Where a model has several owners, its call sequences are repeated, once for each owner.
        """
        sequences = []
        for sequence in self.sequences:
            owned_models = {call.model for call in sequence.calls} & owners.keys()
            copies = max((len(owners[model]) for model in owned_models), default=1)
            for copy in range(copies):
                digests = {model: choices[copy % len(choices)] for model, choices in owners.items()}
                calls = [call.renamed(digests) for call in sequence.calls]
                sequences.append(CallSequence(sequence.path, calls, digests))
        names = {}
        for model, name in self.names.items():
            for digest in owners.get(model, [model]):
                names[digest] = name
        return replace(self, names=names, sequences=sequences)


def is_recording(path: Path | None) -> bool:
    return path is not None and (path / layout.MANIFEST).is_file()


def sequence_files(folder: Path) -> list[Path]:
    """Return the files of the call sequences, by model, and then in the order in which the program began them."""

    def sort_key(path: Path) -> tuple[str, str, str]:
        # Zeros in front make the serial numbers sort as numbers.
        serial_number = path.stem.partition("-")[2].zfill(12)
        return path.parent.name, serial_number, path.name

    return sorted(current_take(folder).glob(f"[!.]*/*{layout.SEQUENCE_SUFFIX}"), key=sort_key)


def current_take(folder: Path) -> Path:
    """Return the folder that holds a recording's calls.

    Each run of the recorder writes a subfolder, its take, which the manifest names. In format version 1, and within
    a take, the manifest names none, and the calls are in the folder itself.
    """
    manifest = read_manifest(folder)
    if "take" not in manifest:
        return folder
    with _reporting_damage(folder / layout.MANIFEST):
        if not re.fullmatch(layout.TAKE, manifest["take"]) or not is_recording(folder / manifest["take"]):
            raise ValueError("its take is missing")
        return current_take(folder / manifest["take"])


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a recording's manifest, after checking its format and version."""
    with _reporting_damage(folder / layout.MANIFEST):
        manifest: dict[str, Any] = json.loads(read_bytes(folder / layout.MANIFEST))
        if manifest["format"] != layout.FORMAT:
            raise ValueError("it has another format's name")
        if manifest["version"] > layout.VERSION:
            raise QuantkitError(
                f"{folder}: has format version {manifest['version']}, which is newer than this quantkit reads "
                f"({layout.VERSION}). Upgrade quantkit."
            )
    return manifest


def read_recording(given: Path) -> Recording:
    """Read a recording and check that it is whole. The calls' arrays are left on disk."""
    folder = current_take(given)
    manifest = read_manifest(folder)
    with _reporting_damage(folder / layout.MANIFEST):
        # Version 1 has only the sizes to show that its program ended.
        is_complete = bool(manifest.get("complete", "files" in manifest))
        sizes = {folder / name: int(size) for name, size in manifest.get("files", {}).items()}
        limit = int(manifest["limit"])
    for path, size in sizes.items():
        with _reporting_damage(path):
            if path.stat().st_size < size:
                raise ValueError("it is shorter than it was")
    names = {}
    for path in sorted(folder.glob(f"[!.]*/{layout.DESCRIPTION}")):
        with _reporting_damage(path):
            name = json.loads(read_bytes(path))["name"]
            names[path.parent.name] = name and str(name)
    sequences = []
    for path in sequence_files(folder):
        calls = _read_calls(path, with_arrays=False)
        if calls:
            sequences.append(CallSequence(path, calls))
    faults_file = folder / layout.FAULTS
    faults = [line for _, line in read_lines(faults_file)] if faults_file.exists() else []
    distinct_faults = list(dict.fromkeys(faults))
    return Recording(given, manifest["version"], limit, is_complete, names, sequences, distinct_faults)


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """Report any error that malformed content causes in the block as damage to this file."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        cause = error.strerror if isinstance(error, OSError) else one_line(error, 80)
        raise QuantkitError(f"{path}: the recording is damaged ({cause}). Copy it or record it again.") from error


def _read_calls(path: Path, with_arrays: bool) -> list[RecordedCall]:
    """Read the calls in one file. Each is a head with two sizes and a checksum, then JSON, then its arrays' bytes."""
    calls: list[RecordedCall] = []
    with _reporting_damage(path):
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {_LARGEST_FILE >> 30} GiB")
        content = memoryview(read_bytes(path))
        start = 0
        while start + layout.CALL_HEAD.size <= len(content):
            json_size, data_size, checksum = layout.CALL_HEAD.unpack_from(content, start)
            start += layout.CALL_HEAD.size
            body_size = json_size + data_size
            if start + body_size > len(content):
                # A killed program leaves its last call cut short. That call is dropped, if it begins as one should.
                first_byte = bytes(content[start : start + 1])
                if body_size > _LARGEST_FILE or first_byte not in (b"", b"{"):
                    raise ValueError("it holds no calls")
                break
            body = content[start : start + body_size]
            if zlib.crc32(body) != checksum:
                raise ValueError("a checksum is wrong")
            description = json.loads(bytes(body[:json_size]))
            calls.append(_decode_call(description, body[json_size:], calls, with_arrays))
            start += body_size
    return calls


def _decode_call(
    description: Any, data: memoryview, earlier: Sequence[RecordedCall], with_arrays: bool
) -> RecordedCall:
    """Build a call from its JSON description and its arrays' bytes.

    An input's values are strings in the JSON, the same as an earlier call's input, or the next bytes of `data`.
    An input with none of these is state, and must link to an earlier call's output.
    """
    inputs = {}
    start = 0
    for name, entry in description["inputs"].items():
        shape = tuple(map(int, entry["shape"]))
        dtype = np.dtype(object if "texts" in entry else entry["dtype"])
        link = Link(str(entry["model"]), str(entry["output"]), entry["call"]) if "output" in entry else None
        if link and link.call is not None and (link.call < 0 or earlier[link.call].model != link.model):
            raise ValueError("a state comes from no earlier call")
        array: Array | None = None
        if "texts" in entry:
            array = np.array(list(map(str, entry["texts"])), object).reshape(shape)
        elif dtype.kind not in "biuf":
            raise ValueError(f"it has an array of the type {dtype}")
        elif "same" in entry:
            earlier_call = earlier[entry["same"][0]]
            array = earlier_call.inputs[entry["same"][1]].array
            array = None if array is None else array.reshape(shape)
        elif "bytes" in entry:
            array = np.frombuffer(data[start : start + entry["bytes"]], dtype).reshape(shape)
            start += entry["bytes"]
        elif link is None or link.call is None:
            raise ValueError("an input has no values")
        inputs[name] = RecordedInput(shape, dtype, link, array if with_arrays else None)
    return RecordedCall(str(description["model"]), inputs, list(map(str, description["outputs"])))
