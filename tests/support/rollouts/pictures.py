"""Rewards, tools and environments that deal in pictures, which tests name on the command line."""

import numpy as np
from PIL import Image

from support.lm.pictures import noise

MARK = "PICTURE7C41E09B5D"
CALLS = []


def brightness(prompts, completions, prompt_ids, completion_ids, images, image):
    """Depends on a row's pictures and on the answer. It notes what it is given, and spoils its pictures."""
    CALLS.append((prompts, completions, prompt_ids, completion_ids, [[np.array(one) for one in row] for row in images]))
    assert image == [row[0] if row else None for row in images]
    values = [
        sum(np.mean(one) for one in row) / 255 + ids[0] % 3 for row, ids in zip(images, completion_ids, strict=True)
    ]
    for row in images:
        for one in row:
            one.paste("red", (0, 0, 4, 4))
    return values


class Slides:
    """Shows a picture at the start and after each turn, in each of the forms that an observation may have."""

    def reset(self, number):
        self.number, self.turn = number, 0
        return ["look: ", noise(number)]

    def step(self, text):
        self.turn += 1
        slide = noise(100 * self.number + len(text), (16, 24))
        forms = slide, [{"type": "image", "image": slide}, {"type": "text", "text": "and this?"}], ""
        return forms[self.turn - 1], sum(map(ord, text)) % 7 / 7, self.turn == 3


def camera(way: str):
    """Take a picture.

    Args:
        way: What to return.
    """
    return {
        "image": noise(1),
        "list": ["a" * 30, noise(1), "b" * 30, noise(2), 5],
        "path": [{"type": "image", "image": "secret.png"}],
        "url": [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": "secret.png"}}],
        "dict": {"screen": noise(1)},
        "empty": Image.new("RGB", (0, 0)),
        "huge": Image.new("1", (9000, 9000)) if way == "huge" else None,
        "thin": noise(1, (900, 2)),
        "printed": {"stdout": repr(noise(1))[:30]},
        "records": [{"type": "image", "title": "a cat"}],
    }.get(way, way)
