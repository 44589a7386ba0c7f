"""The calibration file: a zip of one JSON document and four arrays. docs/formats.md describes it."""

import io
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from quantkit.calibration.manifest import check_contents
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics, TensorStats, merge_into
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
_LARGEST_UNPACKED = 8 << 30


@dataclass(frozen=True)
class Calibration:
    statistics: Statistics
    fingerprint: str
    method: RangeMethod
    samples: int
    # Identifies the whole run that a shard is part of.
    data_id: str
    real_data: bool
    preprocessing: dict[str, Any] | None
    input_shapes: dict[str, list[int]]
    # Tensors that only the normalised model has, which tables leave out.
    internal: frozenset[str]
    shard: tuple[int, int] = (1, 1)
    # The hash of opsets and types, which version 1 lacks.
    semantics: str | None = None
    version: int = _WITHOUT_PARTS
    # The files of a folder with several. Each tensor's name then starts with its part's.
    parts: tuple[str, ...] = ()

    def statistics_of(self, part: str) -> Statistics:
        prefix = tensor_name(part, "") if self.parts else ""
        return {name.removeprefix(prefix): each for name, each in self.statistics.items() if name.startswith(prefix)}


def tensor_name(part: str, name: str) -> str:
    return f"{PurePosixPath(part).name}:{name}"


def is_calibration_file(path: Path) -> bool:
    return path.is_file() and (head := read_bytes(path, 64)).startswith(b"PK") and _MANIFEST.encode() in head


def encode(calibration: Calibration) -> bytes:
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
    arrays = {
        "low": np.concatenate([np.zeros(0, "<f4"), *(stats.low for stats in tensors.values())]),
        "high": np.concatenate([np.zeros(0, "<f4"), *(stats.high for stats in tensors.values())]),
        "sums": np.hstack([np.zeros((6, 0)), *(stats.sums for stats in tensors.values() if stats.sums is not None)]),
        "histograms": np.array(
            [stats.histogram.counts for stats in tensors.values() if stats.histogram], "<i8"
        ).reshape(-1, BINS),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        # A bare ZipInfo has a fixed date, so the same statistics give the same bytes.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False), zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getbuffer(), zipfile.ZIP_DEFLATED, 1)
    return content.getvalue()


def _describe(name: str, stats: TensorStats, internal: bool) -> dict[str, Any]:
    assert stats.histogram is not None
    response = stats.response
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
        "response": [
            response.curve,
            *(bound if math.isfinite(bound) else None for bound in (response.low, response.high)),
        ],
    }


def label_of(source: Path | bytes) -> str:
    return str(source) if isinstance(source, Path) else "the calibration"


def read_calibration(source: Path | bytes) -> Calibration:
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
            names = ("low", "high", "sums", "histograms")
            return _decode(
                manifest, *(np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False) for name in names)
            )
    except (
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
    ) as error:
        raise QuantkitError(
            f"{path}: is a damaged calibration file ({one_line(error, 100)}). Run `quantkit calibrate` again."
        ) from error


def _decode(manifest: dict[str, Any], low: Array, high: Array, sums: Array, histograms: Array) -> Calibration:
    check_contents(manifest, low, high, sums, histograms)
    tensors, statistics, start = manifest["tensors"], {}, 0
    for tensor, counts in zip(tensors, histograms, strict=True):
        own = slice(start, start := start + tensor["channels"])
        curve, floor, ceiling = tensor["response"]
        statistics[str(tensor["name"])] = TensorStats(
            low[own],
            high[own],
            sums[:, own],
            Histogram(tensor["exponent"], counts, tensor["zeros"]),
            tensor["count"],
            tensor["runs"],
            tuple(tensor["shape"]),
            tensor["axis"],
            tensor["finite"],
            Response(curve, -math.inf if floor is None else floor, math.inf if ceiling is None else ceiling),
        )
    index, total = manifest["shard"]
    return Calibration(
        statistics,
        manifest["fingerprint"],
        RangeMethod(manifest["method"], float(manifest["percentile"])),
        manifest["samples"],
        manifest["data_id"],
        manifest["real_data"],
        manifest["preprocessing"],
        manifest["input_shapes"],
        frozenset(tensor["name"] for tensor in tensors if tensor["internal"]),
        (index, total),
        manifest.get("semantics"),
        manifest["version"],
        tuple(manifest.get("parts", ())),
    )


def merge_shards(sources: Sequence[Path | bytes]) -> Calibration:
    """All the shards of one run, in any order, as that run."""
    shards = sorted(
        ((read_calibration(source), label_of(source)) for source in sources), key=lambda pair: pair[0].shard
    )
    first, first_path = shards[0]
    seen: dict[int, str] = {}
    for shard, path in shards:
        facts = {
            "model": "fingerprint",
            "the model's opset": "semantics",
            "data": "data_id",
            "preprocessing": "preprocessing",
            "method": "method",
        }
        if shard.version != first.version:
            raise QuantkitError(
                f"{path} and {first_path} were written in formats {shard.version} and {first.version}. "
                "Calibrate every shard with the same version of quantkit."
            )
        differing = [word for word, key in facts.items() if getattr(shard, key) != getattr(first, key)]
        if differing or shard.shard[1] != first.shard[1]:
            raise QuantkitError(
                f"{path} and {first_path} are not shards of one run: "
                f"they differ in {(differing or ['shard count'])[0]}. "
                "Calibrate every shard with the same command."
            )
        if shard.shard[0] in seen:
            raise QuantkitError(
                f"{path} and {seen[shard.shard[0]]} are both shard {shard.shard[0]}/{shard.shard[1]}: it is repeated. "
                "Pass each once."
            )
        seen[shard.shard[0]] = path
    total = first.shard[1]
    if missing := [f"{index}/{total}" for index in range(1, total + 1) if index not in seen]:
        raise QuantkitError(
            f"Missing calibration shard {', '.join(missing[:8])}. Pass all {total} files, or their folder."
        )
    statistics: dict[str, TensorStats] = {}
    for shard, _ in shards:
        merge_into(statistics, shard.statistics)
    internal = frozenset().union(*(shard.internal for shard, _ in shards))
    return replace(
        first, statistics=statistics, samples=sum(shard.samples for shard, _ in shards), internal=internal, shard=(1, 1)
    )
