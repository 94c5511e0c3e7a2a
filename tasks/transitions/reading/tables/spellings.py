"""Tell which words are one word, typed in several ways."""

import re
import unicodedata
from collections.abc import Sequence

import pandas as pd


def plain_spelling(word: str) -> str:
    """Spell a word without regard to case, Unicode form, spacing or a closing period. Signs still count."""
    if word.isascii() and word.isalnum():  # as ids are, of which there may be millions
        return word.lower()
    word = unicodedata.normalize("NFKC", word).casefold().strip("\0\u200b\ufeff ")
    word = re.sub(r"(?<=[^\W\d])\.$", "", word)
    return re.sub(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])|\s+", " ", word)


def usual_spellings(words: pd.Series, fixed: Sequence[str] | None = None) -> dict[str, str]:
    """Map each word to the commonest way to type it, or to its spelling among the `fixed` ones."""
    counts = {str(word): count for word, count in words.value_counts().items()}
    plain = {word: plain_spelling(word) for word in sorted(counts, key=lambda word: (counts[word], word))}
    usual = {plain_spelling(word): word for word in fixed} if fixed else {key: word for word, key in plain.items()}
    return {word: word if word in (fixed or ()) else usual.get(key, word) for word, key in plain.items()}
