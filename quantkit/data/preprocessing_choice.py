"""Image preprocessing comes from flags, a preset, or what came with the model. It is never guessed."""

import ast
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError, one_line
from quantkit.core.events import note
from quantkit.core.types import InputSpec
from quantkit.data.config import ImageConfig
from quantkit.data.facts import ModelFacts
from quantkit.data.preprocessing import PRESETS, Preprocessing, image_input, pair
from quantkit.data.processor_config import hugging_face_preprocessing
from quantkit.report.figures import shape_text

# RT-DETR has a few hundred queries, while a YOLO head has thousands of anchors.
_MOST_QUERIES = 1000
# A list of detections after NMS has a box, a score and a class in each row.
_LISTED_COLUMNS = 6


class _Inherited(NamedTuple):
    preprocessing: Preprocessing
    # This tells the user where it was found.
    source: str


def choose_preprocessing(config: ImageConfig, model: ModelFacts, recorded: Preprocessing | None) -> Preprocessing:
    """Return the preprocessing for a model's images.

    It starts from the preset, or else from what the calibration file `recorded`, or else from what came with the model.
    Single flags then override its fields.
    """
    spec = image_input(model.specs)
    flags = replace(config, preset=None).given()
    if "pad_value" in flags:
        flags["pad"] = flags.pop("pad_value")
    inherited = None if config.preset else _inherited(model, recorded)
    if config.preset:
        base = PRESETS[config.preset]
    elif inherited:
        base = inherited.preprocessing
    elif spec.dtype.kind in "iu" or flags.keys() & {"scale", "mean", "std"}:
        base = Preprocessing()
    else:
        raise UsageError(
            "The model does not say how its images are normalised, and a wrong guess would ruin it. "
            f"Pass --preset {'|'.join(PRESETS)}, or --scale, --mean and --std."
        )
    if spec.dtype.kind in "iu":
        # An integer input takes raw pixels.
        base = replace(base, scale=(1.0,), mean=(0.0,), std=(1.0,))
    if _is_on_raw_pixels(base, flags):
        note("--mean is above 1, so the pixels stay in 0..255, as with --scale 1.")
        flags["scale"] = (1.0,)
    preprocessing = _fitted(base, flags, spec)
    if flags.keys() & {"pad", "pad_side"} and preprocessing.resize != "letterbox":
        raise UsageError(
            f"--pad-side and --pad-value have no effect on a {preprocessing.resize}. Add --resize letterbox."
        )
    if inherited:
        source = f"{inherited.source} and your flags" if flags else inherited.source
        note(f"Preprocessing from {source}: {preprocessing.describe()}.")
    return preprocessing


def _is_on_raw_pixels(base: Preprocessing, flags: dict[str, Any]) -> bool:
    """Return whether --mean is meant for pixels in 0..255. A mean above 1 cannot be that of pixels in 0..1."""
    if "scale" in flags or base.scale != Preprocessing.scale or np.max(flags.get("mean", 0)) <= 1:
        return False
    if "std" not in flags and set(base.std) != {1}:
        raise UsageError(
            "--mean is for pixels in 0..255, but the std of the preset or the model is for pixels in 0..1. "
            "Pass --std too, or divide the mean by 255."
        )
    return True


def _fitted(base: Preprocessing, flags: dict[str, Any], spec: InputSpec) -> Preprocessing:
    """Apply the flags to `base`, and fit its layout, colour and size to the shape that the input declares."""
    shape = spec.shape[-3:] if spec.shape else (None, None, None)
    is_channels_last = shape[2] in (1, 3) and shape[0] not in (1, 3)
    layout = flags.get("layout") or ("nhwc" if is_channels_last else "nchw")
    if layout == "nchw":
        channels, height, width = shape
    else:
        height, width, channels = shape
    color = flags.get("color") or ("gray" if channels == 1 else base.color)
    image_channels = 1 if color == "gray" else 3

    asked_size = pair(flags["size"]) if "size" in flags else None
    fallback_height, fallback_width = asked_size or base.size or (None, None)
    size = (height or fallback_height, width or fallback_width)
    if None in size:
        raise UsageError(f"The input {spec.name!r} has a dynamic height or width. Say which to use with --size.")
    if channels not in (None, image_channels) or asked_size not in (None, size):
        sides = asked_size or size
        image_shape = (image_channels, *sides) if layout == "nchw" else (*sides, image_channels)
        raise QuantkitError(
            f"The input {spec.name!r} takes {shape_text(spec.shape)}, but the images would be "
            f"{shape_text(image_shape)}. Check --size, --color and --layout."
        )

    normalisation = {key: _channel_values(key, base, flags, color) for key in ("scale", "mean", "std")}
    has_one_size = height or width or asked_size or "resize" in flags
    edges = None if has_one_size else base.edges
    if base.edges and not edges and base.resize == "letterbox" and not flags.keys() & {"pad", "pad_side"}:
        # Given one size, DETR's processor stretches. Padding that its mask does not mark halves the mAP.
        base = replace(base, resize="stretch")
    changes = {**flags, **normalisation, "size": size, "layout": layout, "color": color, "edges": edges}
    return replace(base, **changes)


def _channel_values(key: str, base: Preprocessing, flags: dict[str, Any], color: str) -> tuple[float, ...]:
    """Return the checked "scale", "mean" or "std", from its flag or else from `base`, for channels of this colour."""
    channels = 1 if color == "gray" else 3
    values = tuple(map(float, np.atleast_1d(flags.get(key, getattr(base, key)))))
    if key not in flags and color != base.color and len(values) == 3:
        # The base's values are for other channels, so they are averaged for grey, or swapped between RGB and BGR.
        values = (float(np.mean(values)),) if color == "gray" else values[::-1]
    may_be_zero = key == "mean"
    if len(values) not in (1, channels) or not np.isfinite(values).all() or (0 in values and not may_be_zero):
        number = "one finite number" if may_be_zero else "one finite number other than zero"
        raise UsageError(f"--{key} takes {number}, or one for each of the {channels} channels.")
    return values


def _inherited(model: ModelFacts, recorded: Preprocessing | None) -> _Inherited | None:
    """Return the preprocessing that the calibration file, the model's metadata or a file beside the model states."""
    metadata = model.metadata
    if recorded:
        return _Inherited(recorded, "the calibration file")
    if ("stride" in metadata and "names" in metadata) or metadata.get("author") == "Ultralytics":
        return _Inherited(_from_ultralytics(model), "the model's Ultralytics metadata")
    path, settings = model.processor()
    if path is None:
        return None
    try:
        return _Inherited(hugging_face_preprocessing(settings), path.name)
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise QuantkitError(
            f"{path}: its image settings cannot be followed: {one_line(error)}. "
            f"Pass --preset with single steps, or --reader."
        ) from error


def _from_ultralytics(model: ModelFacts) -> Preprocessing:
    """Return Ultralytics' preprocessing: a crop for a classifier, a plain resize for RT-DETR, or a letterbox."""
    metadata = model.metadata
    # YOLOv5's metadata names no task, but its classifiers put out one row a sample.
    classifies = metadata.get("task") == "classify" or ("task" not in metadata and len(model.output_shape) == 2)
    try:
        size = pair(ast.literal_eval(metadata["imgsz"]))
    except (KeyError, ValueError, SyntaxError, TypeError):
        size = (224, 224) if classifies else (640, 640)
    if classifies:
        # Only YOLOv5's classifiers normalise with ImageNet's mean and std.
        base = Preprocessing() if "task" in metadata else PRESETS["imagenet"]
        return replace(base, size=size, resize="crop", crop_fraction=1.0)
    # Older exports name no head. RT-DETR gives a row for each of a few hundred queries, and is no list after NMS.
    rows, columns = (*model.output_shape[1:], None, None)[:2]
    has_queries = rows and columns and _LISTED_COLUMNS < columns < rows <= _MOST_QUERIES
    is_detr = "RTDETR" in metadata.get("head", "") or (metadata.get("task") == "detect" and has_queries)
    return Preprocessing(size, "stretch" if is_detr else "letterbox")
