"""Recognise pictures, sound and video, so that no row is trained without them."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from litpolicy.data.readers.files import LONGEST_PATH, column_key
from litpolicy.data.readers.records import structured
from litpolicy.errors import UsageError, brief

_PICTURE_NAME = re.compile(
    r"image|img|picture|photo|screenshot|pixel_values|(?:^|_)(?:pic|fig|figure|diagram)s?(?:\b|_)"
)
_OTHER_NAME = re.compile(r"video|audio|attachment|(?:^|_)(?:frames?|media)(?:\b|_)")
_DECORATION = re.compile(r"avatar|thumb|icon|logo|profile")  # no prompt is about these
_FILE_FIELDS = ("bytes", "path", "url", "uri", "src", "data", "file", "file_name", "source")
_FILE = re.compile(
    r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|p[bgp]m|jfif|dcm|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)(?:\?\S*)?$",
    re.IGNORECASE,
)
_RARE_PICTURE = re.compile(r"\.(?:svg|jp2|j2k|jxl|heif|tga|ico|psd|eps|pdf|exr|dng|npy|nii|nii\.gz)$", re.IGNORECASE)
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")
_ENCODED = ("data:image/", "data:audio/", "data:video/", "iVBORw0KGgo", "/9j/4")  # the last two: PNG and JPEG in base64
_LINK_OR_BASE64 = re.compile(r"(?:https?|s3|gs|file)://|[A-Za-z0-9+/]{100}")
_PLACEHOLDER = re.compile(r"\A<(image|video|audio)>\n(?!.*</\1>)|\n<(?:image|video|audio)>\Z", re.DOTALL)
_INLINE = re.compile(r"<img>([^<>\n]+)</img>")


def holds_media(name: str, value: object) -> bool:
    """Whether a column or a field holds media, by both its name and its value. An `image` may also be a container's."""
    key = column_key(name)
    if _DECORATION.search(key):
        return False
    if _PICTURE_NAME.search(key):
        return _is_media(value, is_expected=True)
    return bool(_OTHER_NAME.search(key)) and _is_media(value)


def may_hold_media(name: str, value: object) -> bool:
    """Whether a cell is media by its value alone. One such cell may be an answer that happens to name a file."""
    return name != "source" and not _DECORATION.search(name) and _is_media(value)


def are_all_media(cells: Iterable[object]) -> bool:
    """Whether a column has nothing but media."""
    return all(map(_is_media, cells))


def is_media_part(part: object) -> bool:
    """Whether a part of a message is a picture, sound or video."""
    if not isinstance(part, dict):
        return False
    kind = str(part.get("type"))
    return bool(re.fullmatch(r"(?:input_)?(?:image|audio|video)(?:_url)?", kind))


def has_placeholder(text: str) -> bool:
    """Whether a prompt marks the place of a picture, as LLaVA's and Qwen-VL's data do."""
    return bool(_PLACEHOLDER.search(text.strip())) or any(map(_is_media, _INLINE.findall(text)))


def media_refusal(name: str) -> UsageError:
    """Make the error for a column or a field that holds media."""
    return UsageError(
        f"'{brief(name, 40)}' holds pictures or other media, which the model would not be shown. "
        "data.columns.images names the one column of pictures. If the text is complete without them, use data.ignore."
    )


def _is_media(cell: object, *, is_expected: bool = False) -> bool:
    """Where a picture is expected, any link, bytes or array is taken for one."""
    value = str(cell) if isinstance(cell, PurePath) else structured(cell)
    if isinstance(value, str):
        text = value.strip()
        is_file = len(text) < LONGEST_PATH and "\n" not in text and _FILE.search(text.rstrip("]'\""))
        may_be_one = is_expected and (_LINK_OR_BASE64.match(text) or _RARE_PICTURE.search(text[-LONGEST_PATH:]))
        return bool(is_file or text.startswith(_ENCODED) or may_be_one)
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES) or (is_expected and bool(value))
    if isinstance(value, list | tuple):
        is_array = is_expected and any(
            isinstance(item, list) and len(item) > 4 for item in value
        )  # not a box or a size
        return is_array or any(_is_media(item, is_expected=is_expected) for item in value)
    if isinstance(value, dict):
        return any(
            _is_media(item, is_expected=is_expected) if key in _FILE_FIELDS else holds_media(key, item)
            for key, item in value.items()
        )
    return type(value).__module__.startswith("PIL.")
