"""Answers as the page shows them: drawn on their image, or as sound beside its spectrogram."""

import io
import wave
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageOps

from quantkit.evaluate.tasks.audio import Clip
from quantkit.evaluate.tasks.boxes import Boxes, unmatched
from quantkit.evaluate.tasks.segment import Mask, resized
from quantkit.report.page.content import Sound

_LONGEST_SIDE = 420
# Of a clip. Twelve of them then take about 10 MB of the page.
_LONGEST_SECONDS = 15


def as_jpeg(picture: Image.Image) -> bytes:
    small, content = picture.convert("RGB"), io.BytesIO()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    small.save(content, "JPEG", quality=85)
    return content.getvalue()


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden angle keep neighbouring classes apart.
    return ImageColor.getrgb(f"hsl({label * 137 % 360}, 95%, 50%)")


def drawn_on(
    backdrop: Image.Image, answer: Boxes | Mask, other: Boxes | Mask, names: Sequence[str] = ()
) -> Image.Image:
    """A box that the other answer lacks is red and thick, and the others are green."""
    picture = backdrop.convert("RGB")
    ratio = _LONGEST_SIDE / max(picture.size)
    picture = picture.resize((max(1, round(picture.width * ratio)), max(1, round(picture.height * ratio))))
    if isinstance(answer, Mask):
        classes, pixels = resized(answer.classes, picture.size[::-1]), np.array(picture)
        for label in np.unique(classes[classes > 0]).tolist():
            pixels[classes == label] = 0.45 * pixels[classes == label] + 0.55 * np.array(_colour(label))
        return Image.fromarray(pixels)
    pen, boxes = ImageDraw.Draw(picture), answer.confident()
    assert isinstance(other, Boxes)
    changed = unmatched(boxes, other.confident())
    for index, (corners, label) in enumerate(zip(boxes.corners * ratio, boxes.classes.tolist(), strict=True)):
        angle = 0.0 if boxes.angles is None else boxes.angles[index]
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        offsets = (corners[2:] - corners[:2]) / 2 * [[-1, -1], [1, -1], [1, 1], [-1, 1]]
        points = [(x, y) for x, y in np.clip((corners[:2] + corners[2:]) / 2 + offsets @ turn, -999, 9999).tolist()]
        pen.line([*points, points[0]], *(("#ff2d2d", 4) if changed[index] else ("#2ecc71", 2)))
        name = names[label] if 0 <= label < len(names) else label
        pen.text(points[0], f"{name} {boxes.scores[index]:.2f}", "white", stroke_width=1, stroke_fill="black")
    return picture


def as_sound(clip: Clip, peak: float) -> Sound:
    """Both clips of a pair get the same `peak`, so that a change of loudness is heard."""
    clip = Clip(np.nan_to_num(clip.sound[: _LONGEST_SECONDS * clip.rate]), clip.rate)
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, clip.rate, 0, "NONE", ""))
        file.writeframes((np.clip(clip.sound / max(peak, 1e-9), -1, 1) * 30000).astype("<i2").tobytes())
    levels = clip.levels.T[::-1]
    shades = Image.fromarray(np.uint8(255 * (levels - levels.min()) / max(np.ptp(levels), 1e-9)))
    picture = ImageOps.colorize(shades, "#10102a", "#fff3b0", "#c03a6a").resize((_LONGEST_SIDE, 130))
    return Sound(content.getvalue(), as_jpeg(picture))
