"""This module decodes image files and preprocesses them into a model's input."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError, features

from quantkit.core.errors import UsageError, one_line
from quantkit.core.types import Array, Feed, InputSpec
from quantkit.data.preprocessing import Preprocessing, image_input, is_pixel_mask
from quantkit.data.unreadable import Unreadable

# These formats are not decoded. Such a photo counts as unreadable, so that it is not passed over unseen.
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
# A small file can declare a huge image, which would exhaust the memory when it is decoded.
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
# This is EXIF's orientation tag. These four of its values swap the width and the height.
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
# A side that should be a whole number must not be rounded down because of a floating-point error.
_ROUNDING_SLACK = 1e-6
# If the resized image would have this many times the input's pixels, resizing all of it wastes time and memory.
_LARGEST_OVERHANG = 64

# Our own limit takes the place of Pillow's warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Frame:
    """A frame is where a resized image lies in the model's input. Left and top are negative where it is cropped."""

    width: int
    height: int
    left: int
    top: int


def canvas_of(preprocessing: Preprocessing, width: int, height: int) -> tuple[int, int]:
    """Return the height and the width of the model's input, for an image of this size."""
    if preprocessing.edges is None:
        assert preprocessing.size is not None
        return preprocessing.size
    short_limit, long_limit = preprocessing.edges
    ratio = min(short_limit / min(width, height), long_limit / max(width, height))
    multiple = preprocessing.multiple
    rows = max(1, _round_down(height * ratio) // multiple) * multiple
    columns = max(1, _round_down(width * ratio) // multiple) * multiple
    return rows, columns


def _round_down(side: float) -> int:
    return int(side + _ROUNDING_SLACK)


def frame_of(preprocessing: Preprocessing, width: int, height: int) -> Frame:
    """Return the size to which an image of this size is resized, and where it then lies in the model's input."""
    rows, columns = canvas_of(preprocessing, width, height)
    to_pixels: Callable[[float], int]
    if preprocessing.resize == "stretch" or preprocessing.edges:
        return _centre_crop(round(columns * preprocessing.zoom), round(rows * preprocessing.zoom), columns, rows)
    if preprocessing.resize == "crop":
        # The image keeps its shape, and just covers the input enlarged by the margin that the crop removes.
        to_pixels = _round_down if preprocessing.truncate else round
        rows_to_cover = to_pixels(rows / preprocessing.crop_fraction)
        columns_to_cover = to_pixels(columns / preprocessing.crop_fraction)
        ratio = max(rows_to_cover / height, columns_to_cover / width)
        return _centre_crop(to_pixels(width * ratio), to_pixels(height * ratio), columns, rows)
    # In a letterbox, the image keeps its shape and just fits inside the input.
    to_pixels = int if preprocessing.truncate else round
    ratio = min(rows / height, columns / width)
    width = max(1, to_pixels(width * ratio))
    height = max(1, to_pixels(height * ratio))
    if preprocessing.pad_side == "bottom-right":
        return Frame(width, height, 0, 0)
    return Frame(width, height, (columns - width) // 2, (rows - height) // 2)


def _centre_crop(width: int, height: int, columns: int, rows: int) -> Frame:
    """Return the frame of a resized image of which the central `columns` x `rows` pixels are kept."""
    return Frame(width, height, left=-((width - columns) // 2), top=-((height - rows) // 2))


def upright_size(path: Path) -> tuple[int, int]:
    """Return an image's width and height after its EXIF rotation, without decoding its pixels."""
    with Image.open(path, formats=_FORMATS) as image:
        width, height = image.size
        return (height, width) if image.getexif().get(_ORIENTATION) in _QUARTER_TURNS else (width, height)


def decode(path: Path, mode: str) -> Image.Image:
    """Return the image upright, with 8 bits a channel, in the given Pillow mode."""
    with Image.open(path, formats=_FORMATS) as opened:
        if opened.width * opened.height > MOST_PIXELS:
            raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels")
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits to 8, and not scale them. 65535 / 257 is 255.
        image = Image.fromarray(np.clip(np.rint(np.asarray(image) / 257), 0, 255).astype(np.uint8))
    elif image.mode == "F":
        pixels = np.nan_to_num(np.asarray(image))
        # A float image may be in 0..1 or in 0..255.
        scale = 255 if pixels.max() <= 1 else 1
        image = Image.fromarray(np.clip(np.rint(pixels * scale), 0, 255).astype(np.uint8))
    elif image.mode == "P":
        # A palette may hold transparency, which Pillow warns of in a direct conversion.
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def to_array(image: Image.Image, preprocessing: Preprocessing) -> Array:
    """Resize, crop or pad, and normalise an image. Return it as float32 in the model's layout, with no batch axis."""
    rows, columns = canvas_of(preprocessing, *image.size)
    frame = frame_of(preprocessing, *image.size)
    method = Image.Resampling[preprocessing.interpolation.upper()]
    bands = _draw_on_canvas(image, frame, rows, columns, method).split()
    if preprocessing.color == "bgr":
        bands = bands[::-1]
    planes = np.stack([np.asarray(band) for band in bands]).astype(np.float32)

    is_padding = np.ones((rows, columns), bool)
    covered_rows = slice(max(frame.top, 0), frame.top + frame.height)
    covered_columns = slice(max(frame.left, 0), frame.left + frame.width)
    is_padding[covered_rows, covered_columns] = False
    if preprocessing.pad and is_padding.any():
        np.copyto(planes, preprocessing.pad, where=is_padding)
    planes *= _per_channel(preprocessing.scale)
    planes -= _per_channel(preprocessing.mean)
    planes /= _per_channel(preprocessing.std)
    if preprocessing.pad is None:
        np.copyto(planes, 0, where=is_padding)
    return planes if preprocessing.layout == "nchw" else planes.transpose(1, 2, 0)


def _draw_on_canvas(image: Image.Image, frame: Frame, rows: int, columns: int, method: Image.Resampling) -> Image.Image:
    """Return a picture of the input's size, with the image resized into its frame and black around it."""
    if frame.width * frame.height > _LARGEST_OVERHANG * rows * columns:
        # Of a very long image, only the part that survives the crop is resized.
        x_scale = image.width / frame.width
        y_scale = image.height / frame.height
        left = -frame.left * x_scale
        top = -frame.top * y_scale
        right = min((columns - frame.left) * x_scale, image.width)
        bottom = min((rows - frame.top) * y_scale, image.height)
        return image.resize((columns, rows), method, (left, top, right, bottom))
    canvas = Image.new(image.mode, (columns, rows))
    canvas.paste(image.resize((frame.width, frame.height), method), (frame.left, frame.top))
    return canvas


def _per_channel(numbers: Sequence[float]) -> Array:
    return np.array(numbers, np.float32).reshape(-1, 1, 1)


def to_picture(array: Array, preprocessing: Preprocessing) -> Image.Image:
    """Turn one preprocessed input back into a picture, by undoing its normalisation."""
    pixels = array.transpose(1, 2, 0) if preprocessing.layout == "nchw" else array
    pixels = (pixels * np.array(preprocessing.std) + np.array(preprocessing.mean)) / np.array(preprocessing.scale)
    pixels = np.clip(np.rint(pixels), 0, 255).astype(np.uint8)
    if preprocessing.color == "bgr":
        pixels = pixels[..., ::-1]
    return Image.fromarray(pixels[..., 0] if preprocessing.color == "gray" else pixels)


class ImageReader:
    """The reader turns image files into feeds.

    `scales_boxes` says that the model multiplies its boxes by an input that holds a width and a height.
    """

    def __init__(self, preprocessing: Preprocessing, specs: Sequence[InputSpec], scales_boxes: bool = False) -> None:
        rows, columns = preprocessing.size or (0, 0)
        if rows * columns > MOST_PIXELS:
            raise UsageError(
                f"A size of {rows}x{columns} is more than the limit of {MOST_PIXELS:,} pixels. Give a smaller --size."
            )
        self._scales_boxes = scales_boxes
        self._preprocessing = preprocessing
        self._specs = specs
        self._image_spec = image_input(specs)
        self.unreadable = Unreadable("image")

    def read(self, path: Path) -> Feed | None:
        """Return the feed for an image file. If it is unreadable, warn and return None."""
        try:
            if path.suffix.lower() in _UNREAD_SUFFIXES:
                raise ValueError(f"quantkit reads no {path.suffix.lower()} files, so convert it to JPEG or PNG")
            image = decode(path, "L" if self._preprocessing.color == "gray" else "RGB")
        except UnidentifiedImageError:
            self.unreadable.skip(path, "it is not an image of a known format")
            return None
        except Exception as error:  # Decoders raise all kinds of errors on damaged files.
            self.unreadable.skip(path, one_line(error, 100))
            return None
        return self._feed(image)

    def _feed(self, image: Image.Image) -> Feed:
        """Give the image input the pixels, each pixel mask ones, and every other input the image's size."""
        pixels = to_array(image, self._preprocessing)
        rows, columns = canvas_of(self._preprocessing, *image.size)
        # Boxes are judged in the input's pixels, so a model that scales them is given the input's size.
        size = (columns, rows) if self._scales_boxes else (image.height, image.width)
        feed = {}
        for spec in self._specs:
            if spec.name == self._image_spec.name:
                array = np.rint(pixels) if spec.dtype.kind in "iu" else pixels
            elif is_pixel_mask(spec):
                _, fixed_rows, fixed_columns = spec.shape or ()
                array = np.ones((fixed_rows or rows, fixed_columns or columns), spec.dtype)
            else:
                array = np.array(size)
            takes_no_batch = spec.shape and len(spec.shape) == array.ndim
            feed[spec.name] = array if takes_no_batch else array[None]
        return feed
