"""This module reads a preprocessor_config.json for images, as transformers' image processors read it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.data.preprocessing import Preprocessing, pair
from quantkit.options.catalog import Interpolation

# The config names a filter by Pillow's number for it.
_FILTERS: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_FOLLOWED = {
    "do_resize", "size", "max_size", "default_to_square", "do_center_crop", "crop_size", "crop_pct", "do_rescale",
    "rescale_factor", "rescale_offset", "do_normalize", "image_mean", "image_std", "do_flip_channels",
    "do_flip_channel_order", "do_convert_rgb", "do_pad", "pad_size",
}  # fmt: skip
# These keys affect only the labels, so they can be ignored.
_FOR_LABELS = {"do_reduce_labels", "do_convert_annotations", "mask_size", "mask_pad_size"}
# An unknown key with such a name probably changes the pixels, so it must not be ignored.
_CHANGES_PIXELS = re.compile(r"^do_|crop|pad|siz|scal|mean|std|norm|flip|aspect|pixels|colou?r|channel|multiple|tile")
# These processors take a bare number as the short side, and others as both sides.
_SHORT_SIDE = ("CLIP", "ConvNext", "MobileViT", "MobileNet", "Bit", "PoolFormer", "Detr", "Yolos", "Levit")
# ConvNeXt's processor stretches from this size up.
_LARGEST_CROPPED = 384
# A processor that fixes only the short side has no limit on the long one. This bounds the memory of an extreme image.
_LARGEST_ASPECT_RATIO = 64


def hugging_face_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    """Return the preprocessing that a Hugging Face image processor's config describes.

    Raise ValueError for a setting that changes the pixels in a way that is not followed here.
    """
    for key, value in config.items():
        is_neutral = not value or (value == 1 and value is not True)
        if key not in _FOLLOWED | _FOR_LABELS and _CHANGES_PIXELS.search(key) and not is_neutral:
            raise ValueError(f"quantkit does not know the key {key!r}")
    resample = config.get("resample", 2)
    if resample not in _FILTERS:
        raise ValueError(f"quantkit does not know the 'resample' filter {resample}")
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    mean = np.zeros(1)
    std = np.ones(1)
    if config.get("do_normalize", "image_mean" in config):
        mean = np.atleast_1d(config["image_mean"])
        std = np.atleast_1d(config["image_std"])
    # EfficientNet's processor can subtract 1 after it rescales, and can divide by the std a second time.
    if config.get("rescale_offset") and config.get("do_rescale", True):
        mean = mean + 1
    if config.get("include_top"):
        std = std * np.array(config["image_std"])
    is_flipped = config.get("do_flip_channel_order", config.get("do_flip_channels"))
    order = slice(None, None, -1 if is_flipped else 1)
    geometry = _geometry(config)
    return replace(
        geometry,
        interpolation=_FILTERS[resample],
        truncate=geometry.resize == "crop",
        scale=(float(scale),),
        mean=tuple(mean[order].tolist()),
        std=tuple(std[order].tolist()),
        color="bgr" if is_flipped else "rgb",
    )


def _geometry(config: Mapping[str, Any]) -> Preprocessing:
    """Return how the processor resizes, crops and pads. The other fields keep their defaults."""
    size = _size_as_dict(config, config.get("size") if config.get("do_resize", True) else None)
    crop_size = _crop_size(config)
    short_side = size.get("shortest_edge")
    long_side = size.get("longest_edge")
    crop_share = config.get("crop_pct") or 1.0

    padded = Preprocessing(resize="letterbox", pad=None, pad_side="bottom-right")
    if long_side and short_side:
        # YOLOS cuts its images into patches of 16 pixels.
        multiple = 16 if "Yolos" in _processor_name(config) else 1
        return replace(padded, size=(short_side, long_side), edges=(short_side, long_side), multiple=multiple)
    if long_side:
        return replace(padded, size=pair(long_side))
    if "max_height" in size:
        return replace(padded, size=(size["max_height"], size["max_width"]))
    if config.get("do_pad"):
        raise ValueError("quantkit does not know what 'do_pad' does here")

    if short_side and crop_size:
        if "Levit" in _processor_name(config):
            # LeViT's processor enlarges its size by 256/224 before it resizes.
            crop_share *= 224 / 256
        return Preprocessing(crop_size, "crop", crop_fraction=crop_share * crop_size[0] / short_side, pad=0)
    if short_side and "crop_pct" in config:
        if short_side < _LARGEST_CROPPED:
            return Preprocessing(pair(short_side), "crop", crop_fraction=crop_share)
        return Preprocessing(pair(short_side))
    if short_side:
        edges = (short_side, _LARGEST_ASPECT_RATIO * short_side)
        return Preprocessing(pair(short_side), "crop", crop_fraction=1.0, edges=edges)

    resized = (size["height"], size["width"]) if size else None
    if crop_size and resized:
        return Preprocessing(crop_size, zoom=resized[0] / crop_size[0] / crop_share)
    return Preprocessing(resized or crop_size)


def _crop_size(config: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the height and width of the centre crop, or None if there is no crop."""
    crop = config.get("crop_size") if config.get("do_center_crop") else None
    if crop is None:
        return None
    if isinstance(crop, dict):
        return crop["height"], crop["width"]
    return pair(crop)


def _size_as_dict(config: Mapping[str, Any], size: Any) -> dict[str, int]:
    """Return the size in transformers' dict form. Older configs give a number or a pair in its place."""
    if size is None:
        return {}
    if isinstance(size, dict):
        return {key: value for key, value in size.items() if value}
    name = _processor_name(config)
    defaults_to_short_side = (
        any(word in name for word in _SHORT_SIDE) or "crop_pct" in config or (not name and "crop_size" in config)
    )
    is_square = config.get("default_to_square", not defaults_to_short_side)
    if isinstance(size, int) and not is_square:
        return {"shortest_edge": size, "longest_edge": config.get("max_size") or 0}
    height, width = pair(size)
    return {"height": height, "width": width}


def _processor_name(config: Mapping[str, Any]) -> str:
    return str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
