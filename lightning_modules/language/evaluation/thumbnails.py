"""Small copies of an example's pictures, for the report and for TensorBoard."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from litpolicy.lm.pictures.picture import Picture
from litpolicy.runtime.types import Array

SIDE = 192
MOST_PICTURES = 6  # of one prompt or episode
GAP = 4
PICTURES_OF = "pictures of "  # before a column's name, it keys that cell's thumbnails in a row of the report


def cell_pictures(column: str, pictures: Sequence[Picture]) -> dict[str, str]:
    """Make the entry of a report's row that shows pictures in a column: JPEG files in base64, parted by spaces."""
    return {PICTURES_OF + column: " ".join(map(_jpeg, _thumbnails(pictures)))} if pictures else {}


def strip(pictures: Sequence[Picture]) -> Array:
    """Put some pictures side by side: (3, height, width)."""
    thumbnails = _thumbnails(pictures)
    width = sum(one.width + GAP for one in thumbnails) - GAP
    sheet = Image.new("RGB", (width, max(one.height for one in thumbnails)), "white")
    left = 0
    for one in thumbnails:
        sheet.paste(one, (left, 0))
        left += one.width + GAP
    return np.asarray(sheet).transpose(2, 0, 1)


def _thumbnails(pictures: Sequence[Picture]) -> list[Image.Image]:
    thumbnails = []
    for picture in pictures[:MOST_PICTURES]:
        thumbnails.append(picture.open())
        thumbnails[-1].thumbnail((SIDE, SIDE))
    return thumbnails


def _jpeg(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
