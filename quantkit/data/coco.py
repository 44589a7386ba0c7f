"""This module reads ground-truth boxes from COCO's JSON."""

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
    # Each sample has a row for each object: x, y, width, height, category, and whether it is a crowd.
    objects: dict[str, Array]


def read_coco(path: Path, dataset: Dataset) -> CocoLabels:
    """Return the categories, and the objects of each of the dataset's images in that image's own pixels."""
    if dataset.preprocessing is None:
        raise QuantkitError(f"{path}: these labels need images as --data.")
    content = read_json(path)
    rows_by_image = defaultdict(list)
    try:
        categories = {int(category["id"]): str(category["name"]) for category in content["categories"]}
        listed_images = [(image["file_name"], image["id"]) for image in content["images"]]
        image_ids = matched(path, dataset.names, listed_images)
        for annotation in content["annotations"]:
            x, y, width, height = map(float, annotation["bbox"])
            category = int(annotation["category_id"])
            is_crowd = bool(annotation.get("iscrowd"))
            rows_by_image[annotation["image_id"]].append([x, y, width, height, category, is_crowd])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise QuantkitError(
            f"{path}: is not in COCO's form, with `images`, `categories`, and `annotations` that each have a `bbox`."
        ) from error
    used_categories: set[float] = set()
    objects = {}
    for name, image_id in image_ids.items():
        rows = rows_by_image[image_id]
        used_categories.update(row[4] for row in rows)
        objects[name] = np.reshape(rows, (-1, 6))
    unknown = used_categories - categories.keys()
    if unknown:
        raise QuantkitError(f"{path}: an annotation has the category {min(unknown)}, which `categories` does not list.")
    return CocoLabels(categories, objects)


def placed_corners(objects: Array, name: str, dataset: Dataset) -> Array:
    """Convert an image's COCO boxes to rows of left, top, right and bottom, in the pixels of the model's input."""
    assert dataset.preprocessing is not None
    size = upright_size(dataset.files[name])
    frame = frame_of(dataset.preprocessing, *size)
    top_left = objects[:, :2]
    bottom_right = top_left + objects[:, 2:4]
    points = np.stack([top_left, bottom_right], 1)
    corners: Array = points / size * [frame.width, frame.height] + [frame.left, frame.top]
    return corners.reshape(-1, 4)
