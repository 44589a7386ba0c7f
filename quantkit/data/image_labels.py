"""Ground truth that lies in a file for each image, moved to where the image lands in the model's input."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.types import Array
from quantkit.data.dataset import Dataset
from quantkit.data.images import canvas_of, frame_of, upright_size
from quantkit.data.recipe import Preprocessing
from quantkit.files.ledger import note_input
from quantkit.files.text import read_lines

# The label of a pixel that the image does not cover.
IGNORED = -1


def label_files(folder: Path, dataset: Dataset, suffixes: Sequence[str]) -> dict[str, Path | None]:
    if not folder.is_dir() or dataset.recipe is None:
        raise QuantkitError(
            f"{folder}: this task needs images as --data, and as --labels a folder with a {suffixes[0]} file for each."
        )

    def find(name: str) -> Path | None:
        choices = (
            folder / each.with_suffix(suffix) for each in (Path(name), Path(Path(name).name)) for suffix in suffixes
        )
        return next((path for path in choices if path.is_file()), None)

    files = {name: find(name) for name in dataset.names}
    if not any(files.values()):
        example = Path(dataset.names[0]).with_suffix(suffixes[0]).name
        raise QuantkitError(f"{folder}: has no label file for any image, such as {example}. Check the folder.")
    return files


def read_outlines(file: Path | None, image: Path, recipe: Preprocessing, keypoints: bool) -> list[tuple[int, Array]]:
    """From YOLO's text: each object's class, and its points as rows of x and y. No file means no objects."""
    place = frame_of(recipe, *upright_size(image))
    objects = [_outline(file, number, line, keypoints) for number, line in read_lines(file)] if file else []
    return [(label, points * [place.width, place.height] + [place.left, place.top]) for label, points in objects]


def _outline(file: Path, number: int, line: str, keypoints: bool) -> tuple[int, Array]:
    decimal_commas = re.search(r"[\s;]", line) and "." not in line
    try:
        label, *numbers = map(float, re.split(r"[\s,;]+", line.replace(",", ".") if decimal_commas else line))
    except ValueError:
        label, numbers = -1, []
    # A box may be followed by keypoints, each with a visibility of 0, 1 or 2.
    visibilities = len(numbers) % 3 == 1 and set(numbers[6::3]) <= {0, 1, 2}
    is_box = len(numbers) == 4 or (len(numbers) > 4 and (keypoints or visibilities))
    numbers = numbers[:4] if is_box else numbers
    if (
        label < 0
        or not (is_box or (len(numbers) >= 6 and len(numbers) % 2 == 0))
        or not all(-0.01 <= each <= 1.01 for each in numbers)
    ):
        raise QuantkitError(f"{file}, line {number}: is not `class x y width height` with four numbers from 0 to 1.")
    points = np.reshape(numbers, (-1, 2))
    return int(label), points[0] + points[1] * [
        [-0.5, -0.5],
        [0.5, -0.5],
        [0.5, 0.5],
        [-0.5, 0.5],
    ] if is_box else points


def read_mask(file: Path, recipe: Preprocessing) -> Array:
    """Each pixel's class is its grey level, or its index in the palette."""
    note_input(file)
    try:
        with Image.open(file) as image:
            pixels = np.asarray(image).astype(np.int32)
    except Exception as error:  # decoders raise all kinds on damaged files
        raise QuantkitError(f"{file}: is not a readable mask ({one_line(error, 100)}). Save it as PNG.") from error
    if pixels.ndim == 3 and pixels.shape[2] >= 3 and np.ptp(pixels[..., :3], axis=2).any():
        raise QuantkitError(
            f"{file}: has colours, which name no class. Save it with a palette, or the class as its grey level."
        )
    classes = Image.fromarray(pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., 0]))
    place, canvas = frame_of(recipe, *classes.size), Image.new("I", canvas_of(recipe, *classes.size)[::-1], IGNORED)
    canvas.paste(classes.resize((place.width, place.height), Image.Resampling.NEAREST), (place.left, place.top))
    return np.asarray(canvas)
