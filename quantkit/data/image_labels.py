"""This module reads a label file for each image, and moves its contents to the model input's coordinates."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.types import Array
from quantkit.data.dataset import Dataset
from quantkit.data.images import canvas_of, frame_of, upright_size
from quantkit.data.preprocessing import Preprocessing
from quantkit.files.ledger import note_input
from quantkit.files.text import read_lines

# A pixel that the image does not cover gets this label.
IGNORED = -1
# A box's corners lie this many widths and heights from its centre, clockwise from the top left.
_CORNER_OFFSETS = ((-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5))


def label_files(folder: Path, dataset: Dataset, suffixes: Sequence[str]) -> dict[str, Path | None]:
    """Return each image's label file, or None for an image that has none.

    The file has the image's name with another suffix. It lies in the same subfolder, or directly in `folder`.
    """
    if not folder.is_dir() or dataset.preprocessing is None:
        raise QuantkitError(
            f"{folder}: this task needs images as --data, and as --labels a folder with a {suffixes[0]} file for each."
        )

    def find(name: str) -> Path | None:
        for image in (Path(name), Path(Path(name).name)):
            for suffix in suffixes:
                path = folder / image.with_suffix(suffix)
                if path.is_file():
                    return path
        return None

    files = {name: find(name) for name in dataset.names}
    if not any(files.values()):
        example = Path(dataset.names[0]).with_suffix(suffixes[0]).name
        raise QuantkitError(f"{folder}: has no label file for any image, such as {example}. Check the folder.")
    return files


def read_outlines(
    file: Path | None, image: Path, preprocessing: Preprocessing, keypoints: bool
) -> list[tuple[int, Array]]:
    """Read a YOLO label file. Return each object's class, and its outline as rows of x and y in the input's pixels.

    An image without a file has no objects. `keypoints` says that each box is followed by keypoints.
    """
    frame = frame_of(preprocessing, *upright_size(image))
    if file is None:
        return []
    objects = []
    for number, line in read_lines(file):
        label, points = _parse_outline(file, number, line, keypoints)
        objects.append((label, points * [frame.width, frame.height] + [frame.left, frame.top]))
    return objects


def _parse_outline(file: Path, number: int, line: str, keypoints: bool) -> tuple[int, Array]:
    """Return a line's class, and its polygon or its box's corners, as shares of the image's width and height."""
    has_decimal_commas = re.search(r"[\s;]", line) and "." not in line
    if has_decimal_commas:
        line = line.replace(",", ".")
    try:
        label, *numbers = map(float, re.split(r"[\s,;]+", line))
    except ValueError:
        # The check below reports this.
        label = -1
        numbers = []
    # A box may be followed by keypoints, each with a visibility of 0, 1 or 2.
    has_visibilities = len(numbers) % 3 == 1 and set(numbers[6::3]) <= {0, 1, 2}
    is_box = len(numbers) == 4 or (len(numbers) > 4 and (keypoints or has_visibilities))
    if is_box:
        numbers = numbers[:4]
    is_polygon = len(numbers) >= 6 and len(numbers) % 2 == 0
    # Labelling tools round, so a coordinate may lie a little outside the image.
    is_in_image = all(-0.01 <= coordinate <= 1.01 for coordinate in numbers)
    if label < 0 or not (is_box or is_polygon) or not is_in_image:
        raise QuantkitError(f"{file}, line {number}: is not `class x y width height` with four numbers from 0 to 1.")
    points = np.reshape(numbers, (-1, 2))
    if is_box:
        centre, size = points
        points = centre + size * _CORNER_OFFSETS
    return int(label), points


def read_mask(file: Path, preprocessing: Preprocessing) -> Array:
    """Return a segmentation mask's class for each pixel of the model's input.

    A pixel's class is its grey level, or its index in the palette. Padding gets `IGNORED`.
    """
    note_input(file)
    try:
        with Image.open(file) as image:
            pixels = np.asarray(image).astype(np.int32)
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        raise QuantkitError(f"{file}: is not a readable mask ({one_line(error, 100)}). Save it as PNG.") from error
    if pixels.ndim == 3 and pixels.shape[2] >= 3 and np.ptp(pixels[..., :3], axis=2).any():
        raise QuantkitError(
            f"{file}: has colours, which name no class. Save it with a palette, or the class as its grey level."
        )
    classes = Image.fromarray(pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., 0]))
    frame = frame_of(preprocessing, *classes.size)
    rows, columns = canvas_of(preprocessing, *classes.size)
    canvas = Image.new("I", (columns, rows), IGNORED)
    canvas.paste(classes.resize((frame.width, frame.height), Image.Resampling.NEAREST), (frame.left, frame.top))
    return np.asarray(canvas)
