"""Reading a recording. Every length and every reference in it is checked before it is believed."""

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

# Several times what a stretch can grow to.
_LARGEST_FILE = 4 << 30


@dataclass(frozen=True)
class Link:
    """An input that was an earlier output."""

    model: str
    output: str
    # That call's place in the stretch, or None if it came before the stretch.
    call: int | None


@dataclass(frozen=True)
class RecordedInput:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    link: Link | None
    # None for state, which the model makes again.
    array: Array | None


@dataclass(frozen=True)
class RecordedCall:
    model: str
    inputs: Mapping[str, RecordedInput]
    # Those that the program asked for.
    outputs: Sequence[str]

    def renamed(self, digests: Mapping[str, str]) -> "RecordedCall":
        inputs = dict(self.inputs)
        for name, each in self.inputs.items():
            if each.link and each.link.model in digests:
                inputs[name] = replace(each, link=replace(each.link, model=digests[each.link.model]))
        return RecordedCall(digests.get(self.model, self.model), inputs, self.outputs)


@dataclass(frozen=True)
class CallSequence:
    path: Path
    # Without their arrays.
    calls: Sequence[RecordedCall]
    # The models that go by another digest than the one in the file.
    digests: Mapping[str, str] = field(default_factory=dict)

    def load(self) -> list[RecordedCall]:
        calls = _read_calls(self.path, with_arrays=True)[: len(self.calls)]
        return [call.renamed(self.digests) for call in calls] if self.digests else calls


@dataclass(frozen=True)
class Recording:
    path: Path
    version: int
    limit: int
    # Whether the program came to its end, and did not fail.
    is_complete: bool
    # The file name of each model that was opened, by its hash. One that was given as bytes has none.
    names: Mapping[str, str | None]
    stretches: Sequence[CallSequence]
    faults: Sequence[str]

    def calls_of(self, model: str) -> list[RecordedCall]:
        return [call for stretch in self.stretches for call in stretch.calls if call.model == model]

    def name_of(self, model: str) -> str:
        return self.names.get(model) or f"a model from bytes ({model[:8]})"

    def attributed(self, owners: Mapping[str, Sequence[str]]) -> "Recording":
        """Give the calls of each model in `owners` to every one of the digests that are listed for it."""
        stretches = []
        for stretch in self.stretches:
            models = {call.model for call in stretch.calls} & owners.keys()
            for turn in range(max((len(owners[model]) for model in models), default=1)):
                digests = {model: each[turn % len(each)] for model, each in owners.items()}
                stretches.append(CallSequence(stretch.path, [call.renamed(digests) for call in stretch.calls], digests))
        names = {digest: name for model, name in self.names.items() for digest in owners.get(model, [model])}
        return replace(self, names=names, stretches=stretches)


def is_recording(path: Path | None) -> bool:
    return path is not None and (path / layout.MANIFEST).is_file()


def stretch_files(folder: Path) -> list[Path]:
    """In the order in which the program began them."""
    paths = current_take(folder).glob(f"[!.]*/*{layout.STRETCH_SUFFIX}")
    return sorted(paths, key=lambda path: (path.parent.name, path.stem.partition("-")[2].zfill(12), path.name))


def current_take(folder: Path) -> Path:
    """Return the folder that holds a recording's calls. In version 1, and in a take, that is the folder itself."""
    manifest = read_manifest(folder)
    if "take" not in manifest:
        return folder
    with _blaming(folder / layout.MANIFEST):
        if not re.fullmatch(layout.TAKE, manifest["take"]) or not is_recording(folder / manifest["take"]):
            raise ValueError("its take is missing")
        return current_take(folder / manifest["take"])


def read_manifest(folder: Path) -> dict[str, Any]:
    with _blaming(folder / layout.MANIFEST):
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
    folder = current_take(given)
    manifest = read_manifest(folder)
    with _blaming(folder / layout.MANIFEST):
        # Version 1 has only the sizes to show that its program ended.
        is_complete = bool(manifest.get("complete", "files" in manifest))
        sizes = {folder / name: int(size) for name, size in manifest.get("files", {}).items()}
        limit = int(manifest["limit"])
    for path, size in sizes.items():
        with _blaming(path):
            if path.stat().st_size < size:
                raise ValueError("it is shorter than it was")
    names = {}
    for path in sorted(folder.glob(f"[!.]*/{layout.DESCRIPTION}")):
        with _blaming(path):
            name = json.loads(read_bytes(path))["name"]
            names[path.parent.name] = name and str(name)
    stretches = [CallSequence(path, calls) for path in stretch_files(folder) if (calls := _read_calls(path, False))]
    faults = [line for _, line in read_lines(folder / layout.FAULTS)] if (folder / layout.FAULTS).exists() else []
    return Recording(given, manifest["version"], limit, is_complete, names, stretches, list(dict.fromkeys(faults)))


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        cause = error.strerror if isinstance(error, OSError) else one_line(error, 80)
        raise QuantkitError(f"{path}: the recording is damaged ({cause}). Copy it or record it again.") from error


def _read_calls(path: Path, with_arrays: bool) -> list[RecordedCall]:
    """A last call that is cut short is one that a killed program was writing."""
    calls: list[RecordedCall] = []
    with _blaming(path):
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is larger than the limit of {_LARGEST_FILE >> 30} GiB")
        content, start = memoryview(read_bytes(path)), 0
        while start + layout.CALL_HEAD.size <= len(content):
            text_size, data_size, checksum = layout.CALL_HEAD.unpack_from(content, start)
            start += layout.CALL_HEAD.size
            if start + text_size + data_size > len(content):
                if text_size + data_size > _LARGEST_FILE or (content[start : start + 1] or b"{") != b"{":
                    raise ValueError("it holds no calls")
                break
            body = content[start : start + text_size + data_size]
            if zlib.crc32(body) != checksum:
                raise ValueError("a checksum is wrong")
            calls.append(_decode(json.loads(bytes(body[:text_size])), body[text_size:], calls, with_arrays))
            start += len(body)
    return calls


def _decode(facts: Any, data: memoryview, earlier: Sequence[RecordedCall], with_arrays: bool) -> RecordedCall:
    inputs, start = {}, 0
    for name, entry in facts["inputs"].items():
        shape, dtype = tuple(map(int, entry["shape"])), np.dtype(object if "texts" in entry else entry["dtype"])
        link = Link(str(entry["model"]), str(entry["output"]), entry["call"]) if "output" in entry else None
        if link and link.call is not None and (link.call < 0 or earlier[link.call].model != link.model):
            raise ValueError("a state comes from no earlier call")
        array: Array | None = None
        if "texts" in entry:
            array = np.array(list(map(str, entry["texts"])), object).reshape(shape)
        elif dtype.kind not in "biuf":
            raise ValueError(f"it has an array of the type {dtype}")
        elif "same" in entry:
            array = earlier[entry["same"][0]].inputs[entry["same"][1]].array
            array = None if array is None else array.reshape(shape)
        elif "bytes" in entry:
            array = np.frombuffer(data[start : start + entry["bytes"]], dtype).reshape(shape)
            start += entry["bytes"]
        elif link is None or link.call is None:
            raise ValueError("an input has no values")
        inputs[name] = RecordedInput(shape, dtype, link, array if with_arrays else None)
    return RecordedCall(str(facts["model"]), inputs, list(map(str, facts["outputs"])))
