"""Identify a model by the content of its .onnx file and of its side files of weights, wherever they lie."""

from __future__ import annotations

import functools
import hashlib
import mmap
import os
import re
from pathlib import Path

# A digest keeps this many hex digits of each hash. It names a folder of a recording, so these are part of the format.
_GRAPH_DIGITS = 32
_WEIGHT_DIGITS = 16
# A recorded program may lack the onnx package, so side files are found by how protobuf spells their entry: field 13
# of a tensor, with the key "location", up to the length of the value.
_LOCATION_KEY = b"\x0a\x08location\x12"
_ENTRY_START = re.compile(rb"\x6a[\x80-\xff]?[\x00-\x7f]\Z")


def digest_of(source: Path | bytes, folder: Path | None = None) -> str:
    """Hash a model's file, and after a dash its side files, if it has any.

    They are looked for beside the file, or in `folder` for a model that is given as bytes.
    """
    if isinstance(source, bytes):
        graph = hashlib.sha256(source).hexdigest()
        locations = _locations_in(source)
    else:
        graph = hash_of_file(source)
        locations = side_locations(source)
        folder = source.parent
    side_files = [folder / location for location in locations] if folder else []
    hashes = [hash_of_file(file) for file in side_files if file.is_file()]
    if not hashes:
        return graph[:_GRAPH_DIGITS]
    weights = hashlib.sha256("".join(hashes).encode()).hexdigest()
    return f"{graph[:_GRAPH_DIGITS]}-{weights[:_WEIGHT_DIGITS]}"


def graph_of(digest: str) -> str:
    """Return the part of a digest that covers the .onnx file alone."""
    return digest.partition("-")[0]


def hash_of_file(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(functools.partial(file.read, 1 << 20), b""):
            digest.update(chunk)
    return digest.hexdigest()


def side_locations(model: Path) -> list[str]:
    """List the side files that a model names, as paths from its folder."""
    if not model.stat().st_size:
        return []
    with model.open("rb") as file:
        try:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:  # Some file systems cannot map a file.
            return _locations_in(file.read())
        with mapped:
            return _locations_in(mapped)


def _locations_in(content: bytes | mmap.mmap) -> list[str]:
    """Scan a serialised model for the paths of its side files, and return them sorted."""
    locations = set()
    key = content.find(_LOCATION_KEY, 0)
    while key >= 0:
        start = key + len(_LOCATION_KEY)
        head = content[start : start + 2]
        if len(head) == 2 and _ENTRY_START.search(content[max(key - 3, 0) : key]):
            # A length has seven bits in each byte, and two bytes are enough for any path.
            if head[0] < 0x80:
                length = head[0]
                start += 1
            else:
                length = head[0] - 0x80 + (head[1] << 7)
                start += 2
            locations.add(os.fsdecode(content[start : start + length]))
        key = content.find(_LOCATION_KEY, start)
    return sorted(locations)
