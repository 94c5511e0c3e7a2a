"""Tokenise a rendered text: its stand-ins as ordinary text, and no more of a huge text than can be used."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .controls import ControlTokens
from .pieces import PieceEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHARACTERS_PER_TOKEN = 8  # about twice those of prose, so that the first try is nearly always the only one
MARGIN = 256  # tokens before the place where a text was cut, which the cut may have changed


class TextEncoder:
    """Gives the tokenizer's own ids for any text that has no stand-in of `controls`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._pieces = PieceEncoder(tokenizer)
        self._spelled: dict[str, list[int]] = {}

    def __call__(self, text: str, most: int | None = None) -> list[int]:
        """Tokenise a text, without adding any special token.

        Of one with far more than `most` tokens, only a start is tokenised, which still has more than that.
        """
        if most is not None:
            length = CHARACTERS_PER_TOKEN * (most + MARGIN)
            while length < len(text):
                ids = self._whole(text[:length])
                if len(ids) > most + MARGIN:
                    return ids
                length *= 4
        return self._whole(text)

    def _whole(self, text: str) -> list[int]:
        first, *rest = self._controls.split(text)
        ids = self._pieces(first)
        for spelling, following in zip(rest[::2], rest[1::2], strict=True):
            if spelling not in self._spelled:
                self._spelled[spelling] = self._as_text(spelling)
            ids += self._spelled[spelling] + within_a_text(self._pieces, following)
        return ids

    def _as_text(self, spelling: str) -> list[int]:
        """Spell a control token with ordinary ones."""
        encode = partial(self._tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
        ids = within_a_text(encode, spelling)
        if any(token in self._controls for token in ids):  # it is not marked as special, or is in the vocabulary too
            return [token for character in spelling for token in within_a_text(encode, character)]
        return ids


def within_a_text(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Tokenise a text that does not come first. SentencePiece would open it with a space."""
    for anchor in ("\n", "§"):
        before = encode(anchor)
        anchored = encode(anchor + text)
        if anchored[: len(before)] == before:
            return anchored[len(before) :]
    return encode(text)
