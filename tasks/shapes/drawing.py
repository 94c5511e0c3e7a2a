"""Draw pictures of coloured shapes, and ask how many there are of each colour."""

import io
import random
from collections.abc import Iterator

from PIL import Image, ImageDraw

from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json

COLOURS = {"red": (220, 30, 30), "blue": (30, 70, 220), "green": (20, 160, 60)}
MOST_OF_A_COLOUR = 3
SIDE = 256
CELLS = 3  # along each side. A cell holds one shape at most, so none hides another.
QUESTION = "How many {colour} shapes are there? Answer with a number."


def questions(pictures: int, seed: int) -> Iterator[Json]:
    """Yield a row for each colour of each picture."""
    for number in range(pictures):
        draws = random.Random(derive_seed(seed, "shapes", number))
        counts = {colour: draws.randint(0, MOST_OF_A_COLOUR) for colour in COLOURS}
        file = io.BytesIO()
        picture_of(counts, draws).save(file, "PNG")
        for colour, count in counts.items():
            yield {
                "prompt": [{"role": "user", "content": QUESTION.format(colour=colour)}],
                "completion": [{"role": "assistant", "content": str(count)}],
                "images": [file.getvalue()],
                "scene": number,
                "count": count,
            }


def picture_of(counts: dict[str, int], draws: random.Random) -> Image.Image:
    """Scatter so many circles, squares and triangles of each colour on white."""
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(picture)
    colours = [colour for colour, count in counts.items() for _ in range(count)]
    width = SIDE // CELLS
    for colour, cell in zip(colours, draws.sample(range(CELLS**2), len(colours)), strict=True):
        radius = draws.randint(width // 4, width * 3 // 8)
        x, y = (width * place + draws.randint(radius + 2, width - radius - 2) for place in divmod(cell, CELLS))
        corners = draws.choice((3, 4, 64))  # the last is a circle
        pen.regular_polygon((x, y, radius), corners, draws.randrange(360), COLOURS[colour])
    return picture
