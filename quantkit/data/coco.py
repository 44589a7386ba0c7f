"""Boxes from COCO's JSON."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array
from quantkit.data.dataset import Dataset
from quantkit.data.images import frame_of, upright_size
from quantkit.data.labels import matched
from quantkit.files.text import read_json


@dataclass(frozen=True)
class CocoLabels:
    categories: dict[int, str]
    # For each sample, rows of x, y, width, height, category and whether it is a crowd.
    objects: dict[str, Array]


def read_coco(path: Path, dataset: Dataset) -> CocoLabels:
    if dataset.recipe is None:
        raise QuantkitError(f"{path}: these labels need images as --data.")
    content, rows = read_json(path), defaultdict(list)
    try:
        categories = {int(each["id"]): str(each["name"]) for each in content["categories"]}
        images = matched(path, dataset.names, [(each["file_name"], each["id"]) for each in content["images"]])
        for each in content["annotations"]:
            x, y, width, height = map(float, each["bbox"])
            rows[each["image_id"]].append([x, y, width, height, int(each["category_id"]), bool(each.get("iscrowd"))])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise QuantkitError(
            f"{path}: is not in COCO's form, with `images`, `categories`, and `annotations` that each have a `bbox`."
        ) from error
    if unknown := {row[4] for image in images.values() for row in rows[image]} - categories.keys():
        raise QuantkitError(f"{path}: an annotation has the category {min(unknown)}, which `categories` does not list.")
    return CocoLabels(categories, {name: np.reshape(rows[image], (-1, 6)) for name, image in images.items()})


def placed_corners(objects: Array, name: str, dataset: Dataset) -> Array:
    """Where the boxes land in the model's input."""
    assert dataset.recipe is not None
    size = upright_size(dataset.files[name])
    place = frame_of(dataset.recipe, *size)
    points = np.stack([objects[:, :2], objects[:, :2] + objects[:, 2:4]], 1)
    corners: Array = points / size * [place.width, place.height] + [place.left, place.top]
    return corners.reshape(-1, 4)
