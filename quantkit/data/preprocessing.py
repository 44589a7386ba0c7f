"""Preprocessing is the set of steps by which an image becomes a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import InputSpec
from quantkit.files.conformance import wrong_field
from quantkit.options.catalog import Color, Interpolation, Layout, PadSide, Resize
from quantkit.report.figures import shape_text


@dataclass(frozen=True)
class Preprocessing:
    """An image is resized, cropped or padded, and then normalised as (pixel * scale - mean) / std.

    Calibration files store these fields by name.
    """

    # This is the input's height and width.
    size: tuple[int, int] | None = None
    resize: Resize = "stretch"
    interpolation: Interpolation = "bilinear"
    scale: tuple[float, ...] = (1 / 255,)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: Layout = "nchw"
    color: Color = "rgb"
    # The "crop" resize keeps this share of the short side. The default is that of ImageNet's usual evaluation.
    crop_fraction: float = 224 / 256
    # Padding has this pixel value, which is YOLO's grey by default. None pads with zeros after normalisation.
    pad: float | None = 114
    pad_side: PadSide = "center"
    # The "stretch" resize goes to this many times the size, of which the centre is kept.
    zoom: float = 1.0
    # If this is given, there is no one size. Each image keeps its shape, with its short and long side at most these.
    edges: tuple[int, int] | None = None
    # If this is set, a resized side is rounded down, and not to the nearest.
    truncate: bool = False
    # With `edges`, both sides are rounded down to a multiple of this.
    multiple: int = 1

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        """Read the fields that a calibration file stores, and check their types."""
        wrong = wrong_field(dict(stored), cls)
        if wrong is not None:
            raise QuantkitError(
                f"The calibration file is damaged: its preprocessing has a wrong {wrong!r}. "
                "Run `quantkit calibrate` again."
            )
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        return cls(**fields)

    def describe(self) -> str:
        """Return the settings as one line for the user."""
        if self.edges:
            short_side, long_side = self.edges
            geometry = f"sides of at most {short_side} and {long_side}"
        else:
            geometry = f"{self.resize} to {shape_text(self.size)}"
        normalisation = f"scale {_listed(self.scale)}, mean {_listed(self.mean)}, std {_listed(self.std)}"
        return f"{geometry} ({self.interpolation}), {self.color}, {self.layout}, {normalisation}"


def _listed(numbers: Sequence[float]) -> str:
    return ",".join(f"{number:.4g}" for number in numbers)


PRESETS = {
    "imagenet": Preprocessing((224, 224), "crop", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "inception": Preprocessing((224, 224), "crop", mean=(0.5,), std=(0.5,)),
    "yolo": Preprocessing((640, 640), "letterbox"),
    "yolov3": Preprocessing((416, 416), "letterbox", "bicubic", pad=128, truncate=True),
}


def is_pixel_mask(spec: InputSpec) -> bool:
    """Return whether an input is a [batch, height, width] mask of the pixels that are not padding, as in DETR."""
    return "mask" in spec.name and spec.dtype.kind in "ib" and len(spec.shape or ()) == 3


def image_input(specs: Sequence[InputSpec]) -> InputSpec:
    """Return the input that takes the pixels. Any other must be a pixel mask, or take the image's size."""
    size_inputs = [spec for spec in specs if spec.shape and len(spec.shape) <= 2 and spec.shape[-1] == 2]
    candidates = [spec for spec in specs if spec not in size_inputs and not is_pixel_mask(spec)]
    if len(candidates) != 1 or (candidates[0].shape is not None and len(candidates[0].shape) not in (3, 4)):
        inputs = ", ".join(f"{spec.name} ({shape_text(spec.shape)})" for spec in specs)
        raise QuantkitError(f"Images cannot feed this model, whose inputs are {inputs}. Use .npz samples or --reader.")
    return candidates[0]


def pair(size: Any) -> tuple[int, int]:
    """Return a height and a width, from two numbers or from one that stands for both."""
    sides = np.broadcast_to(size, 2)
    return int(sides[0]), int(sides[1])
