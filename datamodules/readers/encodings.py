"""From a file's bytes to text."""

import codecs
from collections.abc import Iterable
from itertools import pairwise

from litpolicy.errors import UsageError
from litpolicy.runtime.messages import log

# What Windows, and Excel on it, saves text in: Western first, since it wins a tie.
WINDOWS = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "cp950")
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def encoding_of(chunks: Iterable[bytes], name: object) -> str:
    """By a byte-order mark, or else by the first chunk that is not ASCII. Anything but Unicode is a guess, and said."""
    from charset_normalizer import from_bytes

    for number, chunk in enumerate(chunks):
        if number == 0 and (marked := next((kind for mark, kind in _MARKS.items() if chunk.startswith(mark)), None)):
            return marked
        if number == 0 and b"\0" in chunk[:2] and chunk.count(0) > len(chunk) / 4:
            return "utf-16-le" if chunk[0] else "utf-16-be"
        if chunk.isascii():
            continue
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(chunk)
        if 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
            break  # mostly UTF-8: a stray byte in it is an error, and no reason to misread the rest
        sample = b"\n".join(line for line in chunk.splitlines() if not line.isascii())
        matches = list(from_bytes(sample, cp_isolation=list(WINDOWS), threshold=0.5, preemptive_behaviour=False))
        if not matches:
            raise UsageError(f"{name} is not text in UTF-8, UTF-16 or a Windows encoding. Save it as UTF-8.")
        plausible = [match for match in matches if match.chaos <= matches[0].chaos + 0.1]
        # Accented letters stand alone or in pairs among plain ones. Other scripts fill whole words.
        runs = 3 * sum(byte > 127 and after > 127 for byte, after in pairwise(sample))
        western = runs < sum(byte > 127 for byte in sample) and any(
            "cp1252" in m.could_be_from_charset for m in plausible
        )
        encoding = "cp1252" if western else matches[0].encoding
        log.warning(
            f"Warning: {name} is not UTF-8, and is read as {encoding}. If letters look wrong, save it as UTF-8."
        )
        return encoding
    return "utf-8-sig"
