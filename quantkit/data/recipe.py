"""How an image becomes a model's input."""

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
    """Calibration files store these fields by name."""

    size: tuple[int, int] | None = None
    resize: Resize = "stretch"
    interpolation: Interpolation = "bilinear"
    scale: tuple[float, ...] = (1 / 255,)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    layout: Layout = "nchw"
    color: Color = "rgb"
    crop_fraction: float = 224 / 256
    # A pixel value. None pads with zeros after normalisation.
    pad: float | None = 114
    pad_side: PadSide = "center"
    # A stretch is to this many times the size, of which the centre is kept.
    zoom: float = 1.0
    # In place of one size: each image keeps its shape, with its short and long side at most these.
    edges: tuple[int, int] | None = None
    # Whether a resized side is rounded down, not to the nearest.
    truncate: bool = False
    # With `edges`, both sides are rounded down to a multiple of this.
    multiple: int = 1

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        if (wrong := wrong_field(dict(stored), cls)) is not None:
            raise QuantkitError(
                f"The calibration file is damaged: its preprocessing has a wrong {wrong!r}. "
                "Run `quantkit calibrate` again."
            )
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        return cls(**fields)

    def describe(self) -> str:
        scale, mean, std = (",".join(f"{number:.4g}" for number in step) for step in (self.scale, self.mean, self.std))
        fit = (
            "sides of at most {} and {}".format(*self.edges)
            if self.edges
            else f"{self.resize} to {shape_text(self.size)}"
        )
        return f"{fit} ({self.interpolation}), {self.color}, {self.layout}, scale {scale}, mean {mean}, std {std}"


PRESETS = {
    "imagenet": Preprocessing((224, 224), "crop", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "inception": Preprocessing((224, 224), "crop", mean=(0.5,), std=(0.5,)),
    "yolo": Preprocessing((640, 640), "letterbox"),
    "yolov3": Preprocessing((416, 416), "letterbox", "bicubic", pad=128, truncate=True),
}


def is_pixel_mask(spec: InputSpec) -> bool:
    return "mask" in spec.name and spec.dtype.kind in "ib" and len(spec.shape or ()) == 3


def image_input(specs: Sequence[InputSpec]) -> InputSpec:
    """The input that takes pixels. Any other is a mask of ones, or gets the original height and width."""
    sizes = [spec for spec in specs if spec.shape and len(spec.shape) <= 2 and spec.shape[-1] == 2]
    others = [spec for spec in specs if spec not in sizes and not is_pixel_mask(spec)]
    if len(others) != 1 or (others[0].shape is not None and len(others[0].shape) not in (3, 4)):
        inputs = ", ".join(f"{spec.name} ({shape_text(spec.shape)})" for spec in specs)
        raise QuantkitError(f"Images cannot feed this model, whose inputs are {inputs}. Use .npz samples or --reader.")
    return others[0]


def pair(size: Any) -> tuple[int, int]:
    sides = np.broadcast_to(size, 2)
    return int(sides[0]), int(sides[1])
