"""Decoding images as they are found, and preparing them by a recipe."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError, features

from quantkit.core.errors import UsageError, one_line
from quantkit.core.types import Array, Feed, InputSpec
from quantkit.data.recipe import Preprocessing, image_input, is_pixel_mask
from quantkit.data.unreadable import Unreadable

# Formats that are not decoded. Such a photo counts as unreadable, so that it is not passed over unseen.
_UNREAD_SUFFIXES = (
    ".heic", ".heif", ".hif", ".jxl", ".jp2", ".exr", ".tga", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf",
    ".raf", ".rw2",
)  # fmt: skip
# A file in one of these formats is often kept beside its copy in a common one.
RARE_IMAGE_SUFFIXES = (".avif", ".pbm", ".pnm", *_UNREAD_SUFFIXES)
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm",
    *RARE_IMAGE_SUFFIXES,
)  # fmt: skip
MOST_PIXELS = 150_000_000
_FORMATS = (
    "JPEG",
    "PNG",
    "BMP",
    "WEBP",
    "TIFF",
    "GIF",
    "PPM",
    *(["AVIF"] if "avif" in features.get_supported_modules() else []),
)
_ORIENTATION = 0x0112

# Our own limit takes the place of Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Frame:
    """Where an image lands in the model's input. Left and top are negative where it is cropped."""

    width: int
    height: int
    left: int
    top: int


def canvas_of(recipe: Preprocessing, width: int, height: int) -> tuple[int, int]:
    """The height and width of the model's input, for an image of this size."""
    if recipe.edges is None:
        assert recipe.size is not None
        return recipe.size
    ratio = min(recipe.edges[0] / min(width, height), recipe.edges[1] / max(width, height))
    rows, columns = (max(1, int(side * ratio + 1e-6) // recipe.multiple) for side in (height, width))
    return rows * recipe.multiple, columns * recipe.multiple


def frame_of(recipe: Preprocessing, width: int, height: int) -> Frame:
    rows, columns = canvas_of(recipe, width, height)
    if recipe.resize == "stretch" or recipe.edges:
        width, height = round(columns * recipe.zoom), round(rows * recipe.zoom)
        return Frame(width, height, -((width - columns) // 2), -((height - rows) // 2))
    if recipe.resize == "crop":
        whole = (lambda size: int(size + 1e-6)) if recipe.truncate else round
        ratio = max(whole(rows / recipe.crop_fraction) / height, whole(columns / recipe.crop_fraction) / width)
        width, height = whole(width * ratio), whole(height * ratio)
        return Frame(width, height, -((width - columns) // 2), -((height - rows) // 2))
    ratio = min(rows / height, columns / width)
    width, height = (max(1, int(side * ratio) if recipe.truncate else round(side * ratio)) for side in (width, height))
    if recipe.pad_side == "bottom-right":
        return Frame(width, height, 0, 0)
    return Frame(width, height, (columns - width) // 2, (rows - height) // 2)


def upright_size(path: Path) -> tuple[int, int]:
    with Image.open(path, formats=_FORMATS) as image:
        width, height = image.size
        return (height, width) if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else (width, height)


def decode(path: Path, mode: str) -> Image.Image:
    with Image.open(path, formats=_FORMATS) as opened:
        if opened.width * opened.height > MOST_PIXELS:
            raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels")
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them
        image = Image.fromarray(np.clip(np.rint(np.asarray(image) / 257), 0, 255).astype(np.uint8))
    elif image.mode == "F":
        pixels = np.nan_to_num(np.asarray(image))
        image = Image.fromarray(np.clip(np.rint(pixels * (255 if pixels.max() <= 1 else 1)), 0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def to_array(image: Image.Image, recipe: Preprocessing) -> Array:
    rows, columns = canvas_of(recipe, *image.size)
    place, method = frame_of(recipe, *image.size), Image.Resampling[recipe.interpolation.upper()]
    if place.width * place.height > 64 * rows * columns:
        # Of a very long image, only the part that survives the crop is resized.
        across, down = image.width / place.width, image.height / place.height
        right, bottom = min((columns - place.left) * across, image.width), min((rows - place.top) * down, image.height)
        canvas = image.resize((columns, rows), method, (-place.left * across, -place.top * down, right, bottom))
    else:
        canvas = Image.new(image.mode, (columns, rows))
        canvas.paste(image.resize((place.width, place.height), method), (place.left, place.top))
    bands = canvas.split()[:: -1 if recipe.color == "bgr" else 1]
    planes = np.stack([np.asarray(band) for band in bands]).astype(np.float32)
    padding = np.ones((rows, columns), bool)
    padding[max(place.top, 0) : place.top + place.height, max(place.left, 0) : place.left + place.width] = False
    if recipe.pad and padding.any():
        np.copyto(planes, recipe.pad, where=padding)
    for apply, numbers in ((np.multiply, recipe.scale), (np.subtract, recipe.mean), (np.divide, recipe.std)):
        apply(planes, np.array(numbers, np.float32).reshape(-1, 1, 1), out=planes)
    if recipe.pad is None:
        np.copyto(planes, 0, where=padding)
    return planes if recipe.layout == "nchw" else planes.transpose(1, 2, 0)


def to_picture(array: Array, recipe: Preprocessing) -> Image.Image:
    """One input as a picture again, with its normalisation undone."""
    pixels = array.transpose(1, 2, 0) if recipe.layout == "nchw" else array
    pixels = (pixels * np.array(recipe.std) + np.array(recipe.mean)) / np.array(recipe.scale)
    pixels = np.clip(np.rint(pixels), 0, 255).astype(np.uint8)[..., :: -1 if recipe.color == "bgr" else 1]
    return Image.fromarray(pixels[..., 0] if recipe.color == "gray" else pixels)


class ImageReader:
    def __init__(self, recipe: Preprocessing, specs: Sequence[InputSpec], scales_boxes: bool = False) -> None:
        if recipe.size and recipe.size[0] * recipe.size[1] > MOST_PIXELS:
            raise UsageError(
                f"A size of {recipe.size[0]}x{recipe.size[1]} is more than the limit of {MOST_PIXELS:,} pixels. "
                "Give a smaller --size."
            )
        self._scales_boxes = scales_boxes
        self._recipe, self._specs, self._image = recipe, specs, image_input(specs)
        self.unreadable = Unreadable("image")

    def read(self, path: Path) -> Feed | None:
        try:
            if path.suffix.lower() in _UNREAD_SUFFIXES:
                raise ValueError(f"quantkit reads no {path.suffix.lower()} files, so convert it to JPEG or PNG")
            image = decode(path, "L" if self._recipe.color == "gray" else "RGB")
        except Exception as error:  # decoders raise all kinds on damaged files
            unknown = isinstance(error, UnidentifiedImageError)
            self.unreadable.skip(path, "it is not an image of a known format" if unknown else one_line(error, 100))
            return None
        pixels = to_array(image, self._recipe)
        # Boxes are judged in the input's pixels.
        size = canvas_of(self._recipe, *image.size)[::-1] if self._scales_boxes else (image.height, image.width)
        feed = {spec.name: np.array(size) for spec in self._specs}
        for spec in filter(is_pixel_mask, self._specs):
            sides = zip((spec.shape or ())[1:], canvas_of(self._recipe, *image.size), strict=True)
            feed[spec.name] = np.ones([fixed or own for fixed, own in sides], spec.dtype)
        feed[self._image.name] = np.rint(pixels) if self._image.dtype.kind in "iu" else pixels
        unbatched = {spec.name for spec in self._specs if spec.shape and len(spec.shape) == feed[spec.name].ndim}
        return {name: array if name in unbatched else array[None] for name, array in feed.items()}
