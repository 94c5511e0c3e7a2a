"""What a tool or an environment shows the model: texts, and pictures among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from PIL import Image

from litpolicy.errors import UsageError
from litpolicy.lm.pictures.picture import Picture, defused

DEEPEST = 4  # levels of a result that are searched for a picture which its text would not show
_PICTURE_PARTS = ("image", "image_url")
_PART_KEYS = {"type", "text", "image", "image_url", "url", "path"}


class BadPictureError(UsageError):
    """A picture cannot be shown. The model's own choices may have made it so, and the run goes on."""


@dataclass(frozen=True)
class Observation:
    """Texts and pictures in their order. It holds the pictures, so their marks stay good while it lasts."""

    parts: tuple[str | Picture, ...] = ()

    @classmethod
    def of(cls, returned: object) -> "Observation":
        """Read a PIL image, a list of texts and images, or TRL's content parts. Anything else becomes its `str`.

        No path or URL is ever read, since the model may have chosen it.
        """
        if isinstance(returned, str):
            return cls((returned,))
        items = list(returned) if isinstance(returned, list | tuple) else [returned]
        are_parts = bool(items) and all(map(_is_part, items))
        if are_parts or any(isinstance(_content_of(item), Image.Image) for item in items):
            return cls(tuple(map(_read, items)))
        return cls((_text_of(returned),))

    @property
    def text(self) -> str:
        """Its texts with the marks of its pictures. Halves of characters, which a tokenizer refuses, are replaced."""
        pieces = []
        for is_text, run in groupby(self.parts, lambda part: isinstance(part, str)):
            joined = "".join(part if isinstance(part, str) else part.mark for part in run)
            pieces.append(defused(joined.encode(errors="replace").decode()) if is_text else joined)
        return "".join(pieces)

    @property
    def pictures(self) -> list[Picture]:
        """Its pictures, in order."""
        return [part for part in self.parts if isinstance(part, Picture)]

    @property
    def length(self) -> int:
        """The number of characters in its texts."""
        return sum(len(part) for part in self.parts if isinstance(part, str))

    def cut_to(self, length: int) -> "Observation":
        """Keep all pictures and the first characters, and say how many are left out."""
        parts: list[str | Picture] = []
        room = length
        for part in self.parts:
            parts.append(part[: max(room, 0)] if isinstance(part, str) else part)
            room -= len(part) if isinstance(part, str) else 0
        return Observation((*parts, f"\n[{-room:,} more characters are not shown]"))


def _is_part(item: object) -> bool:
    if not isinstance(item, Mapping) or not item.keys() <= _PART_KEYS:
        return False
    return item.get("type") in _PICTURE_PARTS or (item.get("type") == "text" and item.keys() == {"type", "text"})


def _content_of(item: object) -> object:
    """Take the text or the image out of a content part."""
    if isinstance(item, Mapping) and _is_part(item):
        return item.get("text" if item["type"] == "text" else "image")
    return item


def _read(item: object) -> str | Picture:
    content = _content_of(item)
    if isinstance(content, Image.Image):
        try:
            return Picture.read(content)
        except UsageError as error:
            raise BadPictureError(str(error)) from error
    if isinstance(item, Mapping) and _is_part(item) and item["type"] != "text":
        raise BadPictureError("an image part must hold a PIL image under `image`. Paths and URLs are never read.")
    return _text_of(content)


def _text_of(value: object) -> str:
    text = str(value)
    if "<PIL." in text and _holds_an_image(value, DEEPEST):
        raise BadPictureError(
            f"a picture within a {type(value).__name__} cannot be shown. Return a list of texts and images."
        )
    return text


def _holds_an_image(value: object, depth: int) -> bool:
    if isinstance(value, Image.Image) or not depth:
        return isinstance(value, Image.Image)
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return any(
        _holds_an_image(one, depth - 1) for one in (value if isinstance(value, list | tuple) else fields.values())
    )
