"""This module reads samples from .npy and .npz files and ONNX's test_data_set folders. It never unpickles."""

import math
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import onnx

from quantkit.core.errors import QuantkitError, full_temporary_folder, one_line
from quantkit.core.types import Array, Feed, InputSpec, optional_specs
from quantkit.data.samples import Item, as_feed, match_names, mismatch
from quantkit.files.text import read_bytes

ARRAY_SUFFIXES = (".npy", ".npz")
# A small archive can unpack to enough to fill the disk or the memory.
LARGEST_UNPACKED = 32 << 30


@dataclass(frozen=True)
class _Header:
    """The header of a .npy file describes its array, whose bytes begin at the offset `start`."""

    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _ArrayFile:
    """This reads the arrays of one file, whole or a row at a time. A .npy file's one array has the key ""."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.headers: dict[str, _Header] = {}
        self._unpacked: dict[str, IO[bytes]] = {}
        self._lock = threading.Lock()
        with self._reading():
            if path.suffix.lower() == ".npy":
                sizes = {"": path.stat().st_size}
            else:
                with zipfile.ZipFile(path) as archive:
                    members = archive.infolist()
                arrays = [member for member in members if member.filename.endswith(".npy")]
                sizes = {member.filename.removesuffix(".npy"): member.file_size for member in arrays}
            for key, size in sizes.items():
                with self._open(key) as file:
                    header = _read_header(file)
                self.headers[key] = header
                if header.dtype.hasobject:
                    raise QuantkitError(f"{path}: holds pickled objects, which are never loaded. Save plain arrays.")
                if max(sum(sizes.values()), header.nbytes) > LARGEST_UNPACKED:
                    raise QuantkitError(
                        f"{path}: unpacks to more than the limit of {LARGEST_UNPACKED >> 30} GiB. Split it."
                    )
                if header.start + header.nbytes > size:
                    raise ValueError("it is shorter than its header says")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Report any error from a damaged file as one that names the file."""
        try:
            yield
        except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise QuantkitError(
                f"{self.path}: is not a readable array file ({one_line(error, 100)}). Save it again with numpy."
            ) from error

    @contextmanager
    def _open(self, key: str) -> Iterator[IO[bytes]]:
        if self.path.suffix.lower() == ".npy":
            with self.path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as member:
                yield member

    def whole(self, key: str) -> Array:
        with self._reading(), self._open(key) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def row(self, key: str, index: int) -> Array:
        """Return one entry along an array's first axis, without reading the others."""
        header = self.headers[key]
        order: Literal["F", "C"] = "F" if header.is_fortran_order else "C"
        with self._reading():
            source = self.path if self.path.suffix.lower() == ".npy" else self._unpack(key)
            with self._lock:
                # The mapping is dropped with each row, so that memory does not grow with the file.
                mapped = np.memmap(source, header.dtype, "r", header.start, header.shape, order)
            return np.array(mapped[index])

    def _unpack(self, key: str) -> IO[bytes]:
        """Return a temporary copy of an archive's member, made on first use. A compressed one cannot be mapped."""
        with self._lock:
            if key not in self._unpacked:
                copy = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, copy.close)
                with self._open(key) as member:
                    for chunk in iter(partial(member.read, 1 << 20), b""):
                        try:
                            copy.write(chunk)
                            copy.flush()
                        except OSError as error:
                            raise full_temporary_folder(error) from error
                self._unpacked[key] = copy
            return self._unpacked[key]


def _read_header(file: IO[bytes]) -> _Header:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    return _Header(*read(file), file.tell())


def array_items(path: Path, name: str, specs: Sequence[InputSpec], alone: bool) -> list[Item]:
    """Return the samples in one file, which holds a whole batch, a single row, or a stack of samples.

    The shapes say which. Under a dynamic batch axis a stack looks like one large batch. It is then taken as a stack
    only if the file is `alone`, the only one that was given.
    """
    file = _ArrayFile(path)
    if "" in file.headers and len(specs) > 1:
        wanted = ", ".join(spec.name for spec in specs)
        raise QuantkitError(
            f"{path}: holds one array, but the model has the inputs {wanted}. Use .npz files with those keys."
        )
    keys = match_names(str(path), list(file.headers), specs)
    shapes = {spec: file.headers[keys[spec.name]].shape for spec in specs}
    first_axes = {shape[:1] for shape in shapes.values()}
    share_first_axis = len(first_axes) == 1 and first_axes != {()}
    may_be_stack = share_first_axis and all(_takes(spec, shape[1:]) for spec, shape in shapes.items())
    load = partial(_load, file, keys, specs)

    if all(spec.fits(shape) for spec, shape in shapes.items()):
        has_dynamic_batch = all(spec.shape and spec.shape[0] is None for spec in specs)
        if not (alone and may_be_stack and has_dynamic_batch):
            return [Item(name, partial(load, None), is_row=False)]
    elif all(_takes(spec, shape) for spec, shape in shapes.items()):
        return [Item(name, partial(load, None), is_row=True)]
    if not may_be_stack:
        raise _shape_error(path, shapes)
    is_row = not all(spec.fits(shape[1:]) for spec, shape in shapes.items())
    [count] = first_axes.pop()
    return [Item(f"{name}[{row}]", partial(load, row), is_row) for row in range(count)]


def _shape_error(path: Path, shapes: Mapping[InputSpec, tuple[int, ...]]) -> QuantkitError:
    """Return the error that says why a file's arrays are neither one sample nor a stack of them."""
    for spec, shape in shapes.items():
        if not _takes(spec, shape) and not _takes(spec, shape[1:]):
            return mismatch(str(path), spec, shape)
    lengths = ", ".join(f"{spec.name} {shape[0] if shape else 1}" for spec, shape in shapes.items())
    return QuantkitError(
        f"{path}: its arrays hold different numbers of samples ({lengths}). Stack the same number in each."
    )


def array_names(path: Path) -> set[str]:
    """Return the names of the arrays in an .npz file or a test_data_set folder. Other files name none."""
    if path.is_dir():
        return {_read_tensor(file)[0] for file in path.glob("input_*.pb")}
    return set(_ArrayFile(path).headers) if path.suffix.lower() == ".npz" else set()


def _takes(spec: InputSpec, shape: tuple[int, ...]) -> bool:
    """Return whether an input takes this shape: as it is, or as one row, without a batch axis or with one of 1."""
    return (
        spec.fits(shape)
        or spec.fits((spec.batch, *shape))
        or (shape[:1] == (1,) and spec.fits((spec.batch, *shape[1:])))
    )


def with_batch_axes(feed: Feed, specs: Sequence[InputSpec]) -> Feed:
    """Add a batch axis of 1 to each array that has one axis fewer than its input."""
    given = (*specs, *optional_specs(specs, feed))
    lacking = {spec.name for spec in given if spec.shape and feed[spec.name].ndim == len(spec.shape) - 1}
    return {name: array[None] if name in lacking else array for name, array in feed.items()}


def _load(file: _ArrayFile, keys: dict[str, str], specs: Sequence[InputSpec], row: int | None) -> Feed:
    """Load one row of each stacked array, or the whole arrays if `row` is None."""
    if row is None:
        return with_batch_axes({name: file.whole(key) for name, key in keys.items()}, specs)
    # Beside a stack of samples, an optional input may be given once for them all.
    count = file.headers[keys[specs[0].name]].shape[0]
    shapes = {spec: file.headers[spec.name].shape for spec in optional_specs(specs, keys)}
    shared = {spec.name for spec, shape in shapes.items() if not _is_stack_of(spec, shape, count)}
    feed = {name: file.whole(key) if name in shared else file.row(key, row) for name, key in keys.items()}
    return with_batch_axes(feed, specs)


def _is_stack_of(spec: InputSpec, shape: tuple[int, ...], count: int) -> bool:
    """Return whether an array of this shape holds a value of the input for each of `count` samples."""
    return shape[:1] == (count,) and shape != spec.shape and _takes(spec, shape[1:])


def onnx_test_item(folder: Path, name: str, specs: Sequence[InputSpec]) -> Item:
    """Return the sample in a folder of input_0.pb, input_1.pb and so on.

    The tensors are matched to the inputs by name if they have all the inputs' names, and otherwise by order.
    """

    def load() -> Feed:
        count = max(len(specs), len(list(folder.glob("input_*.pb"))))
        tensors = [_read_tensor(folder / f"input_{index}.pb") for index in range(count)]
        feed = dict(tensors)
        if not all(spec.name in feed for spec in specs):
            feed = {spec.name: array for spec, (_, array) in zip(specs, tensors, strict=False)}
        return as_feed(name, feed, specs)

    return Item(name, load, is_row=False)


def _read_tensor(path: Path) -> tuple[str, Array]:
    """Return the name and the values of a serialized TensorProto."""
    content = read_bytes(path)
    try:
        tensor = onnx.load_tensor_from_string(content)
        return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))
    except Exception as error:  # The errors of protobuf and numpy have no common type.
        raise QuantkitError(f"{path}: is not an ONNX tensor ({one_line(error, 100)}).") from error
