"""This module renders answers for the page: drawn on their image, or as sound beside its spectrogram."""

import io
import wave
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageOps

from quantkit.evaluate.tasks.audio import Clip
from quantkit.evaluate.tasks.boxes import Boxes, unmatched
from quantkit.evaluate.tasks.segment import Mask, resized
from quantkit.report.page.content import Sound

# Pictures are embedded in the page, so they are kept to this many pixels.
_LONGEST_SIDE = 420
# Twelve clips of this length take about 10 MB of the page.
_LONGEST_SECONDS = 15


def as_jpeg(picture: Image.Image) -> bytes:
    """Return the picture as a JPEG file, scaled down to the size at which the page shows it."""
    small = picture.convert("RGB")
    content = io.BytesIO()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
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
    ratio = _LONGEST_SIDE / max(picture.size)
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
    for index, (corners, label) in enumerate(zip(boxes.corners * ratio, boxes.classes.tolist(), strict=True)):
        angle = 0.0 if boxes.angles is None else boxes.angles[index]
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        centre = (corners[:2] + corners[2:]) / 2
        offsets = (corners[2:] - corners[:2]) / 2 * [[-1, -1], [1, -1], [1, 1], [-1, 1]]
        # A ruined model's boxes may lie anywhere, so keep the lines to a length that can be drawn.
        points = [(x, y) for x, y in np.clip(centre + offsets @ rotation, -999, 9999).tolist()]
        if is_changed[index]:
            pen.line([*points, points[0]], "#ff2d2d", width=4)
        else:
            pen.line([*points, points[0]], "#2ecc71", width=2)
        name = names[label] if 0 <= label < len(names) else label
        pen.text(points[0], f"{name} {boxes.scores[index]:.2f}", "white", stroke_width=1, stroke_fill="black")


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
