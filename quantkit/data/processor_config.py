"""A preprocessor_config.json for images, read as transformers' image processors read it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.data.recipe import Preprocessing, pair
from quantkit.options.catalog import Interpolation

_FILTERS: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_FOLLOWED = {
    "do_resize", "size", "max_size", "default_to_square", "do_center_crop", "crop_size", "crop_pct", "do_rescale",
    "rescale_factor", "rescale_offset", "do_normalize", "image_mean", "image_std", "do_flip_channels",
    "do_flip_channel_order", "do_convert_rgb", "do_pad", "pad_size",
}  # fmt: skip
_FOR_LABELS = {"do_reduce_labels", "do_convert_annotations", "mask_size", "mask_pad_size"}
_CHANGES_PIXELS = re.compile(r"^do_|crop|pad|siz|scal|mean|std|norm|flip|aspect|pixels|colou?r|channel|multiple|tile")
# These take a bare number as the short side, and others as both sides.
_SHORT_SIDE = ("CLIP", "ConvNext", "MobileViT", "MobileNet", "Bit", "PoolFormer", "Detr", "Yolos", "Levit")
# ConvNeXt's processor stretches from this size up.
_LARGEST_CROPPED = 384


def hugging_face_recipe(config: Mapping[str, Any]) -> Preprocessing:
    """Raises ValueError for a setting that changes the pixels in a way that is not followed here."""
    for key, value in config.items():
        neutral = not value or (value == 1 and value is not True)
        if key not in _FOLLOWED | _FOR_LABELS and _CHANGES_PIXELS.search(key) and not neutral:
            raise ValueError(f"quantkit does not know the key {key!r}")
    if (resample := config.get("resample", 2)) not in _FILTERS:
        raise ValueError(f"quantkit does not know the 'resample' filter {resample}")
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    mean, std = np.zeros(1), np.ones(1)
    if config.get("do_normalize", "image_mean" in config):
        mean, std = np.atleast_1d(config["image_mean"]), np.atleast_1d(config["image_std"])
    if config.get("rescale_offset") and config.get("do_rescale", True):
        mean = mean + 1
    if config.get("include_top"):
        std = std * np.array(config["image_std"])
    flipped = config.get("do_flip_channel_order", config.get("do_flip_channels"))
    order = slice(None, None, -1 if flipped else 1)
    geometry = _geometry(config)
    return replace(
        geometry,
        interpolation=_FILTERS[resample],
        truncate=geometry.resize == "crop",
        scale=(float(scale),),
        mean=tuple(mean[order].tolist()),
        std=tuple(std[order].tolist()),
        color="bgr" if flipped else "rgb",
    )


def _geometry(config: Mapping[str, Any]) -> Preprocessing:
    size = _as_dict(config, config.get("size") if config.get("do_resize", True) else None)
    crop = config.get("crop_size") if config.get("do_center_crop") else None
    kept = None if crop is None else (crop["height"], crop["width"]) if isinstance(crop, dict) else pair(crop)
    short, long, share = size.get("shortest_edge"), size.get("longest_edge"), config.get("crop_pct") or 1.0
    padded = Preprocessing(resize="letterbox", pad=None, pad_side="bottom-right")
    if long and short:
        return replace(padded, size=(short, long), edges=(short, long), multiple=16 if "Yolos" in _kind(config) else 1)
    if long or "max_height" in size:
        return replace(padded, size=pair(long) if long else (size["max_height"], size["max_width"]))
    if config.get("do_pad"):
        raise ValueError("quantkit does not know what 'do_pad' does here")
    if short and kept:
        # LeViT's processor enlarges its size by 256/224 before it resizes.
        share *= 224 / 256 if "Levit" in _kind(config) else 1
        return Preprocessing(kept, "crop", crop_fraction=share * kept[0] / short, pad=0)
    if short and "crop_pct" in config:
        return (
            Preprocessing(pair(short), "crop", crop_fraction=share)
            if short < _LARGEST_CROPPED
            else Preprocessing(pair(short))
        )
    if short:
        return Preprocessing(pair(short), "crop", crop_fraction=1.0, edges=(short, 64 * short))
    whole = (size["height"], size["width"]) if size else None
    return Preprocessing(kept, zoom=whole[0] / kept[0] / share) if kept and whole else Preprocessing(whole or kept)


def _as_dict(config: Mapping[str, Any], size: Any) -> dict[str, int]:
    if size is None or isinstance(size, dict):
        return {key: value for key, value in (size or {}).items() if value}
    kind = _kind(config)
    by_default = (
        any(word in kind for word in _SHORT_SIDE) or "crop_pct" in config or (not kind and "crop_size" in config)
    )
    if isinstance(size, int) and not config.get("default_to_square", not by_default):
        return {"shortest_edge": size, "longest_edge": config.get("max_size") or 0}
    return dict(zip(("height", "width"), pair(size), strict=True))


def _kind(config: Mapping[str, Any]) -> str:
    return str(config.get("image_processor_type") or config.get("feature_extractor_type") or "")
