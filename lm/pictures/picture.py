"""A picture, and what stands for it in a text and among tokens.

Models give every picture the same placeholder token. Here each picture has a token of its own, which is a hash of its
pixels. So whatever compares texts or tokens, such as a prefix tree, a cache or a split, tells pictures apart.
"""

import hashlib
import io
import re
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Array, Json

FIRST_PICTURE_TOKEN = 1 << 62  # beyond any vocabulary
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow reads some others with outside programs
# Capitals and digits pass unchanged through a chat template's filters.
_PREFIX = "PICTURE7C41E09B5D"
_MARK = re.compile(rf"{_PREFIX}([4-7][0-9A-F]{{15}})")
_TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels. Make it smaller."
# What each EXIF orientation asks for. Pillow's own function also rewrites all other tags, and fails on odd ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_in_use: "WeakValueDictionary[int, Picture]" = WeakValueDictionary()
_lock = threading.Lock()


class Picture:
    """A picture whose pixels are not in memory. It is found by its token for as long as anything holds it.

    An `Example` holds the pictures of its texts, and `Tokens` those among its ids.

    Attributes:
        token: Stands in each of the places that the picture takes in a sequence.
        size: Its width and height, upright.
        source: Its file, or the bytes of one, which may lie in a memory-mapped cache.
    """

    token: int
    size: tuple[int, int]
    source: Path | bytes | memoryview

    def __new__(cls, token: int, size: tuple[int, int], source: Path | bytes | memoryview) -> "Picture":
        """Return the one object for a token."""
        with _lock:
            picture = _in_use.get(token) or super().__new__(cls)
            picture.token = token
            picture.size = size
            picture.source = source
            _in_use[token] = picture
        return picture

    def __reduce__(self) -> tuple[object, ...]:
        return Picture, (self.token, self.size, self.source if isinstance(self.source, Path) else bytes(self.source))

    def __repr__(self) -> str:
        return f"Picture({self.token:x})"

    @classmethod
    def read(cls, source: Path | bytes | Image.Image) -> "Picture":
        """Decode a picture to check and hash it. A `UsageError` says what is wrong, as in `the picture x.png is …`."""
        if isinstance(source, Image.Image):
            with _explaining("the picture"):
                pixels = _as_seen(source)
            file = io.BytesIO()
            pixels.save(file, "PNG", compress_level=1)
            source = file.getvalue()
        else:
            pixels = _decoded(source)
        return cls(_token_of(pixels), pixels.size, source)

    @property
    def mark(self) -> str:
        """What stands for it in a text."""
        return f"{_PREFIX}{self.token:X}"

    def open(self) -> Image.Image:
        """Read its pixels: upright, in RGB, and on white where it is transparent."""
        pixels = _decoded(self.source)
        require(_token_of(pixels) == self.token, f"{_name(self.source)} has changed since the rows were read.")
        return pixels


def has_marks(text: str) -> bool:
    """Whether a text has a picture in it."""
    return _PREFIX in text and _MARK.search(text) is not None


def split_at_marks(text: str) -> list[str | Picture]:
    """Cut a text at its pictures. The result starts and ends with a text, and every second entry is a picture."""
    return [_with_token(int(part, 16)) if index % 2 else part for index, part in enumerate(_MARK.split(text))]


def pictures_in(text: str) -> list[Picture]:
    """List the pictures of a text, in order."""
    return [part for part in split_at_marks(text) if isinstance(part, Picture)]


def without_marks(text: str, stand_in: str = "<image>") -> str:
    """Write a text for people, with a stand-in for each picture."""
    return _MARK.sub(lambda match: stand_in, text)


def defused(text: str) -> str:
    """Make a text from a model or a tool safe to mix with marks. Whatever spells one is put in lower case."""
    return _MARK.sub(lambda match: match[0].lower(), text) if _PREFIX in text else text


def as_parts(text: str) -> list[Json]:
    """Write a text with pictures as the parts of a message, in the form that chat templates and TRL take."""
    parts = split_at_marks(text)
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts if part]


def pictures_among(ids: Array | Sequence[int]) -> list[Picture]:
    """List the distinct pictures among some tokens, in order."""
    tokens = np.asarray(ids, np.int64)
    return [_with_token(token) for token in dict.fromkeys(tokens[tokens >= FIRST_PICTURE_TOKEN].tolist())]


def _with_token(token: int) -> Picture:
    picture = _in_use.get(token)
    if picture is None:
        raise UsageError("a text has the mark of a picture that its row does not hold.")
    return picture


def _token_of(pixels: Image.Image) -> int:
    content = hashlib.sha256(repr(pixels.size).encode())
    content.update(pixels.tobytes())
    return FIRST_PICTURE_TOKEN + int.from_bytes(content.digest()) % FIRST_PICTURE_TOKEN


def _name(source: Path | bytes | memoryview) -> str:
    return f"the picture {source}" if isinstance(source, Path) else "the picture"


def _decoded(source: Path | bytes | memoryview) -> Image.Image:
    name = _name(source)
    require(not isinstance(source, Path) or source.is_file(), f"{name} does not exist.")
    with (
        _explaining(name),
        Image.open(source if isinstance(source, Path) else io.BytesIO(source), "r", FORMATS) as file,
    ):
        return _as_seen(file)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Image.DecompressionBombError as error:
        raise UsageError(f"{name} {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise UsageError(f"{name} is broken, or in none of the formats {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise UsageError(f"{name} cannot be read: {brief(error, 100)}.") from error


def _as_seen(image: Image.Image) -> Image.Image:
    """Make the pixels that a viewer shows. Of an animation, that is the first frame."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    image.load()  # a TIFF is turned as it loads, and then loses its tag
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    upright = image if turn is None else image.transpose(turn)
    if upright.mode.startswith(("I", "F")):
        upright = _in_8_bits(upright)
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    pixels = upright.convert("RGB")
    pixels.info.clear()  # such as where a photo was taken, which a copy in a report must not tell
    return pixels


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys. Pillow would clip them, which turns most such pictures white."""
    values = np.nan_to_num(np.asarray(image, np.float64))
    largest = values.max()
    white = 65535 if image.mode.startswith("I;16") else next((top for top in (1, 255) if largest <= top), 65535)
    return Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
