"""How an image becomes a model's input: from flags, a preset, or what came with the model. Never from a guess."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.core.options import Color, DataOptions, Interpolation, Layout, Resize
from quantkit.core.text import read_json
from quantkit.core.types import InputSpec, shape_text

_STEPS = ("size", "resize", "interpolation", "scale", "mean", "std", "layout", "color")


@dataclass(frozen=True)
class Recipe:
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
    pad: int = 114
    # Whether a letterboxed size is rounded down, not to the nearest.
    truncate: bool = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Recipe":
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        return cls(**fields)

    def describe(self) -> str:
        scale, mean, std = (",".join(f"{number:.4g}" for number in step) for step in (self.scale, self.mean, self.std))
        return (
            f"{self.resize} to {shape_text(self.size)} ({self.interpolation}), {self.color}, {self.layout}, "
            f"scale {scale}, mean {mean}, std {std}"
        )


PRESETS = {
    "imagenet": Recipe((224, 224), "crop", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "inception": Recipe((224, 224), "crop", mean=(0.5,), std=(0.5,)),
    "yolo": Recipe((640, 640), "letterbox"),
    "yolov3": Recipe((416, 416), "letterbox", "bicubic", pad=128, truncate=True),
}


def image_input(specs: Sequence[InputSpec]) -> InputSpec:
    """The input that takes pixels. Any other must be of two numbers, and gets the original height and width."""
    others = [spec for spec in specs if not (spec.shape and len(spec.shape) <= 2 and spec.shape[-1] == 2)]
    if len(others) != 1 or (others[0].shape is not None and len(others[0].shape) not in (3, 4)):
        inputs = ", ".join(f"{spec.name} ({shape_text(spec.shape)})" for spec in specs)
        raise QuantkitError(f"Images cannot feed this model, whose inputs are {inputs}. Use .npz samples or --reader.")
    return others[0]


def choose_recipe(
    options: DataOptions, spec: InputSpec, metadata: Mapping[str, str], folder: Path | None, recorded: Recipe | None
) -> Recipe:
    steps: dict[str, Any] = {key: value for key, value in options.items() if key in _STEPS}
    found = None if "preset" in options else _inherited(metadata, folder, recorded)
    if "preset" in options:
        base = PRESETS[options["preset"]]
    elif found:
        base = found[0]
    elif spec.dtype.kind in "iu" or steps.keys() & {"scale", "mean", "std"}:
        base = Recipe()
    else:
        raise UsageError(
            "The model does not say how its images are normalised, and a wrong guess would ruin it. "
            f"Pass --preset {'|'.join(PRESETS)}, or --scale, --mean and --std."
        )
    if spec.dtype.kind in "iu":
        base = replace(base, scale=(1.0,), mean=(0.0,), std=(1.0,))  # an integer input takes raw pixels
    recipe = _fitted(base, steps, spec)
    if found:
        note(f"Preprocessing from {found[1]}: {recipe.describe()}.")
    if max(recipe.mean) > 1 and recipe.scale == Recipe.scale and "scale" not in steps:
        warn("--mean is above 1, but pixels are scaled to 0..1 first. For a mean on 0..255 pixels, add --scale 1.")
    return recipe


def _fitted(base: Recipe, steps: dict[str, Any], spec: InputSpec) -> Recipe:
    shape = spec.shape[-3:] if spec.shape else (None, None, None)
    layout = steps.get("layout") or ("nhwc" if shape[2] in (1, 3) and shape[0] not in (1, 3) else "nchw")
    channels, height, width = shape if layout == "nchw" else (shape[2], shape[0], shape[1])
    color = steps.get("color") or ("gray" if channels == 1 else base.color)
    count = 1 if color == "gray" else 3
    asked = _pair(steps["size"]) if "size" in steps else None
    fallback = asked or base.size or (None, None)
    size = height or fallback[0], width or fallback[1]
    if size[0] is None or size[1] is None:
        raise UsageError(f"The input {spec.name!r} has a dynamic height or width. Say which to use with --size.")
    if channels not in (None, count) or asked not in (None, size):
        wanted = shape_text((count, *(asked or size)) if layout == "nchw" else (*(asked or size), count))
        raise QuantkitError(
            f"The input {spec.name!r} takes {shape_text(spec.shape)}, but the images would be {wanted}. "
            "Check --size, --color and --layout."
        )
    numbers = {}
    for key in ("scale", "mean", "std"):
        values = tuple(map(float, np.atleast_1d(steps.get(key, getattr(base, key)))))
        if key not in steps and color != base.color and len(values) == 3:
            values = (float(np.mean(values)),) if color == "gray" else values[::-1]
        if len(values) not in (1, count) or not np.isfinite(values).all() or (key != "mean" and 0 in values):
            raise UsageError(
                f"--{key} takes one finite number{'' if key == 'mean' else ' other than zero'}, "
                f"or one for each of the {count} channels."
            )
        numbers[key] = values
    return replace(base, **{**steps, **numbers, "size": size, "layout": layout, "color": color})


def _pair(size: Any) -> tuple[int, int]:
    sides = np.broadcast_to(size, 2)
    return int(sides[0]), int(sides[1])


def _inherited(metadata: Mapping[str, str], folder: Path | None, recorded: Recipe | None) -> tuple[Recipe, str] | None:
    if recorded:
        return recorded, "the calibration file"
    if ("stride" in metadata and "names" in metadata) or metadata.get("author") == "Ultralytics":
        return _from_ultralytics(metadata), "the model's Ultralytics metadata"
    # Hub repositories keep their exports in onnx/, one level below the configuration.
    for place in (folder, folder.parent if folder.name == "onnx" else folder) if folder else ():
        if (path := place / "preprocessor_config.json").is_file():
            try:
                return _from_hugging_face(read_json(path)), path.name
            except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError) as error:
                raise QuantkitError(
                    f"{path}: its image settings cannot be read ({error!r}). Pass --preset, or single steps."
                ) from error
    return None


def _from_ultralytics(metadata: Mapping[str, str]) -> Recipe:
    try:
        size = _pair(ast.literal_eval(metadata["imgsz"]))
    except (KeyError, ValueError, SyntaxError, TypeError):
        size = (640, 640)
    if metadata.get("task") == "classify":
        return Recipe(size, "crop", crop_fraction=1.0)
    return Recipe(size, "stretch" if "RTDETR" in metadata.get("head", "") else "letterbox")


def _from_hugging_face(config: dict[str, Any]) -> Recipe:
    def sides(size: Any) -> tuple[int, int] | None:
        if isinstance(size, dict):
            return (size["height"], size["width"]) if "height" in size else _pair(size["shortest_edge"])
        return None if size is None else _pair(size)

    size = sides(config.get("size"))
    filters: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 3: "bicubic"}
    recipe = Recipe(size, interpolation=filters.get(config.get("resample", 2), "bilinear"))
    if config.get("do_center_crop") and (crop := sides(config.get("crop_size"))):
        recipe = replace(recipe, size=crop, resize="crop", crop_fraction=min(1.0, crop[0] / (size or crop)[0]))
    elif config.get("crop_pct") and size and size[0] < 384:  # ConvNeXt's processor stretches from 384 up
        recipe = replace(recipe, resize="crop", crop_fraction=config["crop_pct"])
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    recipe = replace(recipe, scale=(float(scale),), color="bgr" if config.get("do_flip_channel_order") else "rgb")
    if config.get("do_normalize", "image_mean" in config):
        recipe = replace(
            recipe, mean=tuple(np.atleast_1d(config["image_mean"])), std=tuple(np.atleast_1d(config["image_std"]))
        )
    return recipe
