"""This module renders answers for the page: drawn on their image, or as sound beside its spectrogram."""

import io
import wave
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from quantkit.evaluate.tasks.audio import Clip
from quantkit.evaluate.tasks.boxes import Boxes, unmatched
from quantkit.evaluate.tasks.classify import class_name
from quantkit.evaluate.tasks.segment import Mask, resized
from quantkit.report.page.content import Sound

# Pictures are embedded in the page, so they are kept to this many pixels.
_LONGEST_SIDE = 420
# Twelve clips of this length take about 10 MB of the page.
_LONGEST_SECONDS = 15
# A drawing is shown at half to two thirds of this size, which leaves its labels as large as the page's small print.
DRAWN_SIDE = 640
_FONT_SIZE = 22
_PADDING = 3
_RED = "#d81e1e"
_GREEN = "#4ade80"
BOX_LEGEND = "A red box is in one answer only, and a green one in both. A label that would hide another is left out."
MASK_LEGEND = "Each class but the background has a colour of its own."


class _Rectangle(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "_Rectangle") -> bool:
        shares_columns = self.left < other.right and other.left < self.right
        return shares_columns and self.top < other.bottom and other.top < self.bottom


def as_jpeg(picture: Image.Image, longest_side: int = _LONGEST_SIDE) -> bytes:
    """Return the picture as a JPEG file, scaled down to the size at which the page shows it."""
    small = picture.convert("RGB")
    content = io.BytesIO()
    small.thumbnail((longest_side, longest_side))
    small.save(content, "JPEG", quality=85)
    return content.getvalue()


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden angle keep neighbouring classes apart.
    return ImageColor.getrgb(f"hsl({label * 137 % 360}, 95%, 50%)")


def drawn_on(
    backdrop: Image.Image, answer: Boxes | Mask, other: Boxes | Mask, names: Sequence[str] = ()
) -> Image.Image:
    """Return the image with one model's mask or boxes drawn on it. `other` is the other model's answer."""
    picture = backdrop.convert("RGB")
    ratio = DRAWN_SIDE / max(picture.size)
    picture = picture.resize((max(1, round(picture.width * ratio)), max(1, round(picture.height * ratio))))
    if isinstance(answer, Mask):
        return _tinted(picture, answer)
    assert isinstance(other, Boxes)
    _draw_boxes(picture, answer.confident(), other.confident(), ratio, names)
    return picture


def _tinted(picture: Image.Image, mask: Mask) -> Image.Image:
    """Return the picture with each class but the background blended with a colour of its own."""
    classes = resized(mask.classes, picture.size[::-1])
    pixels = np.array(picture)
    for label in np.unique(classes[classes > 0]).tolist():
        pixels[classes == label] = 0.45 * pixels[classes == label] + 0.55 * np.array(_colour(label))
    return Image.fromarray(pixels)


def _draw_boxes(picture: Image.Image, boxes: Boxes, others: Boxes, ratio: float, names: Sequence[str]) -> None:
    """Draw the boxes, scaled by `ratio`. One that `others` lacks is red and thick, and the rest are green."""
    pen = ImageDraw.Draw(picture)
    is_changed = unmatched(boxes, others)
    colours = [_RED if changed else _GREEN for changed in is_changed]
    outlines = [_outline(boxes, index, ratio) for index in range(len(is_changed))]
    # The boxes that changed are drawn on top of the others, and have the first choice of a place for their labels.
    by_importance = np.lexsort((-boxes.scores, ~is_changed)).tolist()
    for index in reversed(by_importance):
        pen.line([*outlines[index], outlines[index][0]], colours[index], width=5 if is_changed[index] else 3)
    font = ImageFont.load_default(_FONT_SIZE)
    taken: list[_Rectangle] = []
    for index in by_importance:
        name = class_name(int(boxes.classes[index]), names)
        text = f"{' '.join(name.split())}: {boxes.scores[index]:.0%}"
        place = _free_place(outlines[index], font.getlength(text) + 2 * _PADDING, picture.size, taken)
        if place:
            taken.append(place)
            pen.rectangle(place, colours[index])
            pen.text((place.left + _PADDING, place.top), text, "white" if is_changed[index] else "black", font)


def _outline(boxes: Boxes, index: int, ratio: float) -> list[tuple[float, float]]:
    """Return the four corners of a box in the picture, turned by its angle if it has one."""
    corners = boxes.corners[index] * ratio
    angle = 0.0 if boxes.angles is None else boxes.angles[index]
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    centre = (corners[:2] + corners[2:]) / 2
    offsets = (corners[2:] - corners[:2]) / 2 * [[-1, -1], [1, -1], [1, 1], [-1, 1]]
    # A ruined model's boxes may lie anywhere, so keep the lines to a length that can be drawn.
    points = np.clip(np.nan_to_num(centre + offsets @ rotation), -999, 9999)
    return [(x, y) for x, y in points.tolist()]


def _free_place(
    outline: Sequence[tuple[float, float]], width: float, size: tuple[int, int], taken: Sequence[_Rectangle]
) -> _Rectangle | None:
    """Return a place for a label at the top or the bottom of its box, which is in the picture and hides no other."""
    height = _FONT_SIZE + 2 * _PADDING
    picture_width, picture_height = size
    # The label is tried above and then below each of the box's two left corners.
    for x, y in (outline[0], outline[-1]):
        for shift in (height, 0):
            left = max(min(x, picture_width - width), 0)
            top = max(min(y - shift, picture_height - height), 0)
            place = _Rectangle(left, top, left + width, top + height)
            if not any(map(place.overlaps, taken)):
                return place
    return None


def as_sound(clip: Clip, peak: float) -> Sound:
    """Return a clip as a WAV file with its spectrogram. A pair shares one `peak`, so a change of loudness is heard."""
    clip = Clip(np.nan_to_num(clip.sound[: _LONGEST_SECONDS * clip.rate]), clip.rate)
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        # The file has one channel of 16 bits, and the peak stays a little below full scale.
        file.setparams((1, 2, clip.rate, 0, "NONE", ""))
        file.writeframes((np.clip(clip.sound / max(peak, 1e-9), -1, 1) * 30000).astype("<i2").tobytes())
    levels = clip.levels.T[::-1]
    shades = Image.fromarray(np.uint8(255 * (levels - levels.min()) / max(np.ptp(levels), 1e-9)))
    picture = ImageOps.colorize(shades, "#10102a", "#fff3b0", "#c03a6a").resize((_LONGEST_SIDE, 130))
    return Sound(content.getvalue(), as_jpeg(picture))
