"""Answers drawn on the image that they are about."""

import io

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from quantkit.evaluate.tasks.boxes import Boxes
from quantkit.evaluate.tasks.segment import Mask, resized

_LONGEST_SIDE = 420


def as_jpeg(picture: Image.Image) -> bytes:
    small, content = picture.convert("RGB"), io.BytesIO()
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    small.save(content, "JPEG", quality=85)
    return content.getvalue()


def _colour(label: int) -> tuple[int, ...]:
    # Steps of the golden angle keep neighbouring classes apart.
    return ImageColor.getrgb(f"hsl({label * 137 % 360}, 95%, 50%)")


def drawn_on(backdrop: Image.Image, answer: Boxes | Mask) -> Image.Image:
    picture = backdrop.convert("RGB")
    ratio = _LONGEST_SIDE / max(picture.size)
    picture = picture.resize((max(1, round(picture.width * ratio)), max(1, round(picture.height * ratio))))
    if isinstance(answer, Mask):
        classes, pixels = resized(answer.classes, picture.size[::-1]), np.array(picture)
        for label in np.unique(classes[classes > 0]).tolist():
            pixels[classes == label] = 0.45 * pixels[classes == label] + 0.55 * np.array(_colour(label))
        return Image.fromarray(pixels)
    pen, boxes = ImageDraw.Draw(picture), answer.confident()
    for index, (corners, label) in enumerate(zip(boxes.corners * ratio, boxes.classes.tolist(), strict=True)):
        angle = 0.0 if boxes.angles is None else boxes.angles[index]
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        offsets = (corners[2:] - corners[:2]) / 2 * [[-1, -1], [1, -1], [1, 1], [-1, 1]]
        points = [(x, y) for x, y in np.clip((corners[:2] + corners[2:]) / 2 + offsets @ turn, -999, 9999).tolist()]
        pen.line([*points, points[0]], _colour(label), 2)
        pen.text(points[0], f"{label}: {boxes.scores[index]:.2f}", "white", stroke_width=1, stroke_fill="black")
    return picture
