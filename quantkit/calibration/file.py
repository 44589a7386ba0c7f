"""A calibration file is a zip of one JSON document and four arrays. docs/formats.md describes it."""

import io
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from quantkit.calibration.manifest import check_contents
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import SUM_ROWS, Statistics, TensorStats, merge_into
from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.types import Array
from quantkit.core.version import VERSION
from quantkit.files.text import read_bytes
from quantkit.numerics.histogram import BINS, Histogram
from quantkit.numerics.responses import Response

FORMAT = "quantkit-calibration"
FORMAT_VERSION = 3
# Version 3 only adds parts, so the file of a single model is still one that the last release reads.
_WITHOUT_PARTS = 2
_MANIFEST = "calibration.json"
# This keeps a small damaged zip from filling the memory.
_LARGEST_UNPACKED = 8 << 30
# Reading a damaged zip, JSON document or array may raise any of these.
_DAMAGE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
    MemoryError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
# Shards of one run agree in these fields. Each goes by the words that an error uses for it.
_SHARED_BY_SHARDS = {
    "model": "fingerprint",
    "the model's opset": "semantics",
    "data": "data_id",
    "preprocessing": "preprocessing",
    "method": "method",
}


@dataclass(frozen=True)
class Calibration:
    """A calibration holds each tensor's statistics, and identifies the model and the data that gave them."""

    statistics: Statistics
    fingerprint: str
    method: RangeMethod
    samples: int
    # This identifies the whole run that a shard is part of.
    data_id: str
    real_data: bool
    preprocessing: dict[str, Any] | None
    input_shapes: dict[str, list[int]]
    # Only the normalised model has these tensors, so tables leave them out.
    internal: frozenset[str]
    # This is the shard's number, counted from one, and the number of shards.
    shard: tuple[int, int] = (1, 1)
    # This is the hash of opsets and types, which version 1 lacks.
    semantics: str | None = None
    version: int = _WITHOUT_PARTS
    # These are the model files of a folder that has several. Each tensor's name then starts with its part's.
    parts: tuple[str, ...] = ()

    def statistics_of(self, part: str) -> Statistics:
        """Return the statistics of one model file, under the tensor names that it uses itself."""
        prefix = tensor_name(part, "", self.parts) if self.parts else ""
        return {name.removeprefix(prefix): stats for name, stats in self.statistics.items() if name.startswith(prefix)}


def tensor_name(part: str, name: str, parts: Iterable[str]) -> str:
    """Return the name under which a calibration of several model files stores one file's tensor."""
    file_name = PurePosixPath(part).name
    # Models in different subfolders may have one file name, and then only their paths tell them apart.
    is_shared = sum(PurePosixPath(other).name == file_name for other in parts) > 1
    return f"{part if is_shared else file_name}:{name}"


def is_calibration_file(path: Path) -> bool:
    """Return whether the file starts as a zip whose first member is the manifest."""
    if not path.is_file():
        return False
    head = read_bytes(path, 64)
    return head.startswith(b"PK") and _MANIFEST.encode() in head


def encode(calibration: Calibration) -> bytes:
    """Return the bytes of a calibration file."""
    tensors = calibration.statistics
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION if calibration.parts else _WITHOUT_PARTS,
        **({"parts": calibration.parts} if calibration.parts else {}),
        "written_by": f"quantkit {VERSION}",
        "fingerprint": calibration.fingerprint,
        "semantics": calibration.semantics,
        "method": calibration.method.name,
        "percentile": calibration.method.percentile,
        "samples": calibration.samples,
        "data_id": calibration.data_id,
        "real_data": calibration.real_data,
        "shard": calibration.shard,
        "preprocessing": calibration.preprocessing,
        "input_shapes": calibration.input_shapes,
        "tensors": [_describe(name, stats, name in calibration.internal) for name, stats in tensors.items()],
    }
    lows = [stats.low for stats in tensors.values()]
    highs = [stats.high for stats in tensors.values()]
    sums = [stats.sums for stats in tensors.values() if stats.sums is not None]
    histograms = [stats.histogram.counts for stats in tensors.values() if stats.histogram]
    # The empty arrays give each result its type and shape when there are no tensors.
    arrays = {
        "low": np.concatenate([np.zeros(0, "<f4"), *lows]),
        "high": np.concatenate([np.zeros(0, "<f4"), *highs]),
        "sums": np.hstack([np.zeros((SUM_ROWS, 0)), *sums]),
        "histograms": np.array(histograms, "<i8").reshape(-1, BINS),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        # A bare ZipInfo has a fixed date, so the same statistics give the same bytes.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False), zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getbuffer(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return content.getvalue()


def _describe(name: str, stats: TensorStats, internal: bool) -> dict[str, Any]:
    """Return a tensor's entry in the manifest."""
    assert stats.histogram is not None
    response = stats.response
    # JSON has no infinity.
    bounds = [bound if math.isfinite(bound) else None for bound in (response.low, response.high)]
    return {
        "name": name,
        "internal": internal,
        "shape": stats.shape,
        "axis": stats.axis,
        "channels": len(stats.low),
        "count": stats.count,
        "runs": stats.runs,
        "finite": stats.finite,
        "exponent": stats.histogram.exponent,
        "zeros": stats.histogram.zeros,
        "response": [response.curve, *bounds],
    }


def label_of(source: Path | bytes) -> str:
    """Return what messages call this calibration."""
    return str(source) if isinstance(source, Path) else "the calibration"


def read_calibration(source: Path | bytes) -> Calibration:
    """Read a calibration from a file or from its bytes, and raise QuantkitError if it is damaged or too new."""
    path = label_of(source)
    try:
        with zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _LARGEST_UNPACKED:
                raise ValueError(f"it unpacks to more than {_LARGEST_UNPACKED >> 30} GiB")
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT:
                raise ValueError("it has another format's name")
            if manifest["version"] > FORMAT_VERSION:
                raise QuantkitError(
                    f"{path}: has format version {manifest['version']}, which is newer than this quantkit reads "
                    f"({FORMAT_VERSION}). Upgrade quantkit."
                )
            arrays = [_read_array(archive, name) for name in ("low", "high", "sums", "histograms")]
            return _decode(manifest, *arrays)
    except _DAMAGE_ERRORS as error:
        raise QuantkitError(
            f"{path}: is a damaged calibration file ({one_line(error, 100)}). Run `quantkit calibrate` again."
        ) from error


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    array: Array = np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
    return array


def _decode(manifest: dict[str, Any], low: Array, high: Array, sums: Array, histograms: Array) -> Calibration:
    """Check a file's contents, and cut its arrays into each tensor's statistics."""
    check_contents(manifest, low, high, sums, histograms)
    tensors = manifest["tensors"]
    statistics = {}
    start = 0
    for tensor, counts in zip(tensors, histograms, strict=True):
        channels = slice(start, start + tensor["channels"])
        start = channels.stop
        curve, floor, ceiling = tensor["response"]
        statistics[str(tensor["name"])] = TensorStats(
            low=low[channels],
            high=high[channels],
            sums=sums[:, channels],
            histogram=Histogram(tensor["exponent"], counts, tensor["zeros"]),
            count=tensor["count"],
            runs=tensor["runs"],
            shape=tuple(tensor["shape"]),
            axis=tensor["axis"],
            finite=tensor["finite"],
            response=Response(curve, -math.inf if floor is None else floor, math.inf if ceiling is None else ceiling),
        )
    index, total = manifest["shard"]
    return Calibration(
        statistics=statistics,
        fingerprint=manifest["fingerprint"],
        method=RangeMethod(manifest["method"], float(manifest["percentile"])),
        samples=manifest["samples"],
        data_id=manifest["data_id"],
        real_data=manifest["real_data"],
        preprocessing=manifest["preprocessing"],
        input_shapes=manifest["input_shapes"],
        internal=frozenset(tensor["name"] for tensor in tensors if tensor["internal"]),
        shard=(index, total),
        semantics=manifest.get("semantics"),
        version=manifest["version"],
        parts=tuple(manifest.get("parts", ())),
    )


def merge_shards(sources: Sequence[Path | bytes]) -> Calibration:
    """Merge all the shards of one run, given in any order, into the calibration of the whole run."""
    labelled = [(read_calibration(source), label_of(source)) for source in sources]
    labelled.sort(key=lambda pair: pair[0].shard)
    _check_shards(labelled)
    statistics: dict[str, TensorStats] = {}
    internal: frozenset[str] = frozenset()
    samples = 0
    for shard, _ in labelled:
        merge_into(statistics, shard.statistics)
        internal |= shard.internal
        samples += shard.samples
    first, _ = labelled[0]
    return replace(first, statistics=statistics, samples=samples, internal=internal, shard=(1, 1))


def _check_shards(labelled: Sequence[tuple[Calibration, str]]) -> None:
    """Raise QuantkitError unless these are all the shards of one run, each given once."""
    first, first_path = labelled[0]
    _, total = first.shard
    seen: dict[int, str] = {}
    for shard, path in labelled:
        index, own_total = shard.shard
        if shard.version != first.version:
            raise QuantkitError(
                f"{path} and {first_path} were written in formats {shard.version} and {first.version}. "
                "Calibrate every shard with the same version of quantkit."
            )
        differences = [words for words, key in _SHARED_BY_SHARDS.items() if getattr(shard, key) != getattr(first, key)]
        if own_total != total:
            differences.append("shard count")
        if differences:
            raise QuantkitError(
                f"{path} and {first_path} are not shards of one run: they differ in {differences[0]}. "
                "Calibrate every shard with the same command."
            )
        if index in seen:
            raise QuantkitError(
                f"{path} and {seen[index]} are both shard {index}/{total}: it is repeated. Pass each once."
            )
        seen[index] = path
    missing = [f"{index}/{total}" for index in range(1, total + 1) if index not in seen]
    if missing:
        raise QuantkitError(
            f"Missing calibration shard {', '.join(missing[:8])}. Pass all {total} files, or their folder."
        )
