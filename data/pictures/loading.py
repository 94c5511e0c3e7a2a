"""Read a picture as a row gives it: a path, bytes, base64, a URL, a PIL image or the `Image` feature of `datasets`."""

import base64
import hashlib
import os
import re
import unicodedata
from collections import OrderedDict
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from PIL import Image

from litpolicy.data.cache import Spool, file_state
from litpolicy.data.readers.files import LONGEST_PATH
from litpolicy.errors import UsageError, brief, require
from litpolicy.lm.pictures.picture import Picture

from .downloads import Downloader

MAX_BYTES = 64_000_000
REMEMBERED = 4096  # pictures whose token is kept, so that one which many rows share is decoded once
# Where an object holds its picture. Bytes come first: beside them, the path of `datasets` is only a name.
FIELDS = ("bytes", "image", "image_url", "source", "base64", "data", "path", "url", "uri", "src", "file", "file_name")
_IGNORE = "If the text is complete without it, use data.ignore."
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://(?:.*@)?([^?#]*)", re.IGNORECASE | re.DOTALL)
_BASE64 = re.compile(r"[\w+/\r\n-]{40,}={0,2}", re.ASCII)


def picture_in(cell: object) -> object:
    """Return the path, bytes, text or image within any objects around it, or None if there is none."""
    if isinstance(cell, dict):
        return next((found for name in FIELDS if (found := picture_in(cell.get(name))) is not None), None)
    if isinstance(cell, str | os.PathLike):
        return str(cell).strip() or None
    return None if isinstance(cell, bytes | float) and (not cell or cell != cell) else cell


class PictureLoader:
    """Checks and hashes the pictures of one source's rows.

    Args:
        may_fetch: Whether a URL is fetched or refused.
    """

    def __init__(self, *, may_fetch: bool = False) -> None:
        self._downloader = Downloader(MAX_BYTES) if may_fetch else None
        self._downloads = Spool()
        self._download_places: dict[str, int] = {}
        self._known: OrderedDict[object, tuple[int, tuple[int, int]]] = OrderedDict()
        self._files: dict[Path, int] = {}

    def load(self, given: object, folder: Path) -> Picture:
        """Read what `picture_in` has found. A relative path starts from `folder`."""
        if isinstance(given, Image.Image):
            return Picture.read(given)
        source = self._located(given, folder) if isinstance(given, str) else given
        if isinstance(source, Path):
            _require_size(source.stat().st_size, f"the picture {source}")
            self._files[source] = file_state(source)
            return self._remembered((source, self._files[source]), source)
        if not isinstance(source, bytes | bytearray):
            raise UsageError(f"a picture must be a path, bytes, base64 or a PIL image, not {brief(given, 40)}")
        _require_size(len(source), "the picture")
        return self._remembered(hashlib.sha256(source).digest(), bytes(source))

    def take_files(self) -> dict[Path, int]:
        """Return the files that have been read since the last call, each with its `file_state`."""
        files, self._files = self._files, {}
        return files

    def _remembered(self, key: object, source: Path | bytes) -> Picture:
        if key in self._known:
            self._known.move_to_end(key)
            return Picture(*self._known[key], source)
        picture = Picture.read(source)
        self._known[key] = picture.token, picture.size
        if len(self._known) > REMEMBERED:
            self._known.popitem(last=False)
        return picture

    def _located(self, text: str, folder: Path) -> Path | bytes:
        if text[:5].lower() == "data:":
            kind, _, content = text.partition(",")
            content_bytes = unquote_to_bytes(content) if "%" in content else content.encode()
            return _from_base64(content_bytes) if kind.lower().endswith(";base64") else content_bytes
        url = _URL.match(text)
        if url and url[1].lower() != "file":
            return self._fetched(text, url[1].lower(), f"the picture {url[1]}://{brief(url[2], 70)}")
        paths = _paths_meant_by(text, folder) if len(text) <= LONGEST_PATH and text.isprintable() else []
        file = next(filter(os.path.isfile, paths), None)
        if file is not None:
            return file
        if _BASE64.fullmatch(text):
            return _from_base64(text.encode())
        raise UsageError(f"the picture {paths[-1] if paths else brief(text, 60)} does not exist. {_IGNORE}")

    def _fetched(self, url: str, scheme: str, name: str) -> bytes:
        require(scheme in ("http", "https"), f"{name} is no http or https URL. Download it first. {_IGNORE}")
        if self._downloader is None:
            raise UsageError(f"{name} is a URL. To fetch it, set data.fetch_images to true. {_IGNORE}")
        if url not in self._download_places:
            try:
                content = self._downloader.fetch(url)
            except UsageError as error:
                raise UsageError(f"{name} cannot be fetched: {str(error).rstrip('.')}.") from None
            _require_size(len(content), name)
            self._download_places[url] = self._downloads.put(content)
        return bytes(self._downloads.get(self._download_places[url]))


def _paths_meant_by(text: str, folder: Path) -> list[Path]:
    """List the path as it is written, and as it is meant if Windows, macOS or a browser wrote it."""
    meant = text.strip('"').replace("\\", "/")
    if meant[:7].lower() == "file://":
        meant = re.sub(r"^/(?=[A-Za-z]:)", "", unquote(meant[7:]))
    names = text, unicodedata.normalize("NFC", meant), unicodedata.normalize("NFD", meant), meant
    return [folder / os.path.expanduser(name) for name in names]


def _from_base64(text: bytes) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + b"==")  # which takes the usual alphabet too
    except ValueError:
        raise UsageError("the picture is not valid base64. Was it cut off?") from None


def _require_size(size: int, name: str) -> None:
    require(size <= MAX_BYTES, f"{name} is over the limit of {MAX_BYTES // 10**6} MB. Make it smaller.")
