"""Fill a folder with crops of the photos that scikit-image ships. A real calibration wants more, and from real use."""

import sys
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image

PHOTOS = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "grass.png",
)
# The whole photo, and its four corners, as shares of its width and height.
CROPS = ((0, 0, 1, 1), (0, 0, 0.7, 0.7), (0.3, 0, 1, 0.7), (0, 0.3, 0.7, 1), (0.3, 0.3, 1, 1))

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for name in PHOTOS:
        photo = Image.open(str(distribution("scikit-image").locate_file(f"skimage/data/{name}")))
        for index, crop in enumerate(CROPS):
            left, top, right, bottom = (share * side for share, side in zip(crop, photo.size * 2, strict=True))
            photo.crop((left, top, right, bottom)).save(folder / f"{Path(name).stem}-{index}.jpg", quality=95)
