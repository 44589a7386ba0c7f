"""Where a recipe comes from: flags, a preset, or what came with the model. Never a guess."""

import ast
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError, one_line
from quantkit.core.events import note
from quantkit.core.types import InputSpec
from quantkit.data.config import ImageConfig
from quantkit.data.facts import ModelFacts
from quantkit.data.processor_config import hugging_face_recipe
from quantkit.data.recipe import PRESETS, Preprocessing, image_input, pair
from quantkit.report.figures import shape_text

_MOST_QUERIES, _LISTED_COLUMNS = 1000, 6


def choose_recipe(config: ImageConfig, model: ModelFacts, recorded: Preprocessing | None) -> Preprocessing:
    spec = image_input(model.specs)
    steps = replace(config, preset=None).given()
    if "pad_value" in steps:
        steps["pad"] = steps.pop("pad_value")
    found = None if config.preset else _inherited(model, recorded)
    if config.preset:
        base = PRESETS[config.preset]
    elif found:
        base = found[0]
    elif spec.dtype.kind in "iu" or steps.keys() & {"scale", "mean", "std"}:
        base = Preprocessing()
    else:
        raise UsageError(
            "The model does not say how its images are normalised, and a wrong guess would ruin it. "
            f"Pass --preset {'|'.join(PRESETS)}, or --scale, --mean and --std."
        )
    if spec.dtype.kind in "iu":
        base = replace(base, scale=(1.0,), mean=(0.0,), std=(1.0,))  # an integer input takes raw pixels
    if _is_on_raw_pixels(base, steps):
        note("--mean is above 1, so the pixels stay in 0..255, as with --scale 1.")
        steps["scale"] = (1.0,)
    recipe = _fitted(base, steps, spec)
    if steps.keys() & {"pad", "pad_side"} and recipe.resize != "letterbox":
        raise UsageError(f"--pad-side and --pad-value have no effect on a {recipe.resize}. Add --resize letterbox.")
    if found:
        note(f"Preprocessing from {found[1]}{' and your flags' if steps else ''}: {recipe.describe()}.")
    return recipe


def _is_on_raw_pixels(base: Preprocessing, steps: dict[str, Any]) -> bool:
    """A mean above 1 cannot be that of pixels in 0..1, so the flags speak of pixels in 0..255."""
    if "scale" in steps or base.scale != Preprocessing.scale or np.max(steps.get("mean", 0)) <= 1:
        return False
    if "std" not in steps and set(base.std) != {1}:
        raise UsageError(
            "--mean is for pixels in 0..255, but the std of the preset or the model is for pixels in 0..1. "
            "Pass --std too, or divide the mean by 255."
        )
    return True


def _fitted(base: Preprocessing, steps: dict[str, Any], spec: InputSpec) -> Preprocessing:
    shape = spec.shape[-3:] if spec.shape else (None, None, None)
    layout = steps.get("layout") or ("nhwc" if shape[2] in (1, 3) and shape[0] not in (1, 3) else "nchw")
    channels, height, width = shape if layout == "nchw" else (shape[2], shape[0], shape[1])
    color = steps.get("color") or ("gray" if channels == 1 else base.color)
    count = 1 if color == "gray" else 3
    asked = pair(steps["size"]) if "size" in steps else None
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
    edges = None if height or width or asked or "resize" in steps else base.edges
    if base.edges and not edges and base.resize == "letterbox" and not steps.keys() & {"pad", "pad_side"}:
        # Given one size, DETR's processor stretches. Padding that its mask does not mark halves the mAP.
        base = replace(base, resize="stretch")
    return replace(base, **{**steps, **numbers, "size": size, "layout": layout, "color": color, "edges": edges})


def _inherited(model: ModelFacts, recorded: Preprocessing | None) -> tuple[Preprocessing, str] | None:
    metadata = model.metadata
    if recorded:
        return recorded, "the calibration file"
    if ("stride" in metadata and "names" in metadata) or metadata.get("author") == "Ultralytics":
        return _from_ultralytics(model), "the model's Ultralytics metadata"
    path, settings = model.processor()
    if path is None:
        return None
    try:
        return hugging_face_recipe(settings), path.name
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise QuantkitError(
            f"{path}: its image settings cannot be followed: {one_line(error)}. "
            f"Pass --preset with single steps, or --reader."
        ) from error


def _from_ultralytics(model: ModelFacts) -> Preprocessing:
    metadata = model.metadata
    # YOLOv5's metadata names no task, but its classifiers put out one row a sample.
    classifies = metadata.get("task") == "classify" or ("task" not in metadata and len(model.output_shape) == 2)
    try:
        size = pair(ast.literal_eval(metadata["imgsz"]))
    except (KeyError, ValueError, SyntaxError, TypeError):
        size = (224, 224) if classifies else (640, 640)
    if classifies:
        return replace(
            Preprocessing() if "task" in metadata else PRESETS["imagenet"], size=size, resize="crop", crop_fraction=1.0
        )
    # Older exports name no head. RT-DETR gives a row for each of a few hundred queries, and is no list after NMS.
    rows, columns = (*model.output_shape[1:], None, None)[:2]
    has_queries = rows and columns and _LISTED_COLUMNS < columns < rows <= _MOST_QUERIES
    is_detr = "RTDETR" in metadata.get("head", "") or (metadata.get("task") == "detect" and has_queries)
    return Preprocessing(size, "stretch" if is_detr else "letterbox")
