"""Find a text file's encoding, with chardet."""

import re
from collections.abc import Iterable

from litpolicy.errors import UsageError
from litpolicy.runtime.messages import Warnings

UTF_8 = "utf-8-sig"  # reads UTF-8 with or without a byte-order mark
UNICODE = ("utf-8", UTF_8, "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Windows, and Excel on it, saves text in. chardet finds Turkish by its model of ISO 8859-9, a subset of cp1254.
WINDOWS = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "iso8859-9", "cp1255", "cp1256"),
    *("cp932", "cp949", "cp950", "gb18030"),
)
SAMPLE_BYTES = 200_000  # chardet reads no further
LEAD_BYTES = 64  # how much of a line is sampled before its first byte that is not ASCII
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_WIDE_OPENING = re.compile(rb"\xff\xfe|\xfe\xff|.?\x00", re.DOTALL)


def encoding_of(chunks: Iterable[bytes], name: object, warnings: Warnings) -> str:
    """Name the codec that decodes a file, and warn if it is not Unicode, since it is then a guess.

    Args:
        chunks: The file's bytes, in pieces.
        name: What messages call the file.
        warnings: Where the guess is noted.
    """
    sample = _sample(chunks)
    if not sample or _has_only_stray_bytes(sample):
        return UTF_8

    import chardet

    found = chardet.detect(sample, include_encodings=(*UNICODE, *WINDOWS), prefer_superset=True, compat_names=False)
    encoding = found["encoding"]
    if encoding is None and found["mime_type"] == "application/octet-stream":
        raise UsageError(f"{name} is not text in UTF-8, UTF-16 or a Windows encoding. Save it as UTF-8.")
    if encoding is None or encoding == "utf-8":  # None: a line starts as another type of file does, as with `ID3`
        return UTF_8
    if encoding not in UNICODE:
        warnings.add(
            f"{name} is not UTF-8, and is read as {encoding}. If letters look wrong, save it as UTF-8 or, for a data "
            "file, set data.encoding."
        )
    return encoding


def _has_only_stray_bytes(sample: bytes) -> bool:
    """Whether a sample is mostly UTF-8. For one stray byte chardet names a code page, which garbles every line."""
    text = sample.decode(errors="replace")
    not_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 0 < 2 * text.count("\ufffd") <= not_ascii and not _WIDE_OPENING.match(sample)


def _sample(chunks: Iterable[bytes]) -> bytes:
    """Collect the lines that are not ASCII, from anywhere in a file. An ASCII opening says nothing about the rest."""
    sample = bytearray()
    for number, chunk in enumerate(chunks):
        if number == 0 and _WIDE_OPENING.match(chunk):
            return chunk  # leaving lines out would break the alignment of UTF-16
        if chunk.isascii():
            continue
        for line in chunk.splitlines(keepends=True):
            first = None if line.isascii() else _NOT_ASCII.search(line)
            if first is not None:
                start = max(0, first.start() - LEAD_BYTES)
                sample += line[start:].replace(b"\0", b"")  # NULs within a cell could pass for UTF-16
            if len(sample) >= SAMPLE_BYTES:
                return bytes(sample)
    return bytes(sample)
