"""Tokenise a rendered text with its pictures and stand-ins, and no more of a huge text than can be used."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from litpolicy.lm.pictures.picture import Picture, has_marks, split_at_marks
from litpolicy.lm.pictures.processor import PictureProcessor

from .controls import ControlTokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHARACTERS_PER_TOKEN = 8  # about twice those of prose, so that the first try is nearly always the only one
MARGIN = 256  # tokens before the place where a text was cut, which the cut may have changed
REMEMBERED_CHARACTERS = 1 << 21


class TextEncoder:
    """Gives the tokenizer's own ids for any text that has no stand-in of `controls`."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", controls: ControlTokens, pictures: PictureProcessor
    ) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._pictures = pictures
        self._pieces = PieceEncoder(tokenizer)
        self._spelled: dict[str, list[int]] = {}

    def __call__(self, text: str, most: int | None = None) -> list[int]:
        """Tokenise a text, without adding any special token.

        Of one with far more than `most` tokens, only a start is tokenised, which still has more than that.
        """
        if has_marks(text):
            return self._with_pictures(text, most)
        if most is not None:
            length = CHARACTERS_PER_TOKEN * (most + MARGIN)
            while length < len(text):
                ids = self._whole(text[:length])
                if len(ids) > most + MARGIN:
                    return ids
                length *= 4
        return self._whole(text)

    def _with_pictures(self, text: str, most: int | None) -> list[int]:
        """Tokenise each text between two pictures together with what the processor puts around those."""
        parts = split_at_marks(text)
        pictures = [part for part in parts if isinstance(part, Picture)]
        expansions = [self._pictures.expansion(picture) for picture in pictures]
        token_id = self._pictures.token_id
        edge = str(self._tokenizer.convert_ids_to_tokens(token_id))  # a tokenizer may treat a text's ends otherwise
        ids: list[int] = []
        before = ""
        for between, picture, expansion in zip(parts[::2], pictures, expansions, strict=False):
            ids += self(f"{before}{between}{expansion.opening}{edge}", most)[bool(before) : -1]
            if most is not None and len(ids) > most:
                return ids
            ids += self._pictures.tokens(picture)
            before = edge + expansion.closing
        return ids + self(f"{before}{parts[-1]}", most)[1:]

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


class PieceEncoder:
    """Tokenises a rendered chat piece by piece, so that a message which many prompts hold is tokenised once.

    It gives the tokenizer's own ids. That cuts a text at its special tokens first, so nothing merges across those.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._known: dict[str, list[int]] = {}
        self._characters = 0
        markers = _markers(tokenizer)
        self._cuts = re.compile(f"(?={'|'.join(map(re.escape, markers))})") if markers else None
        probe = "".join(f"{text}{marker}" for marker in markers for text in ("a", " b \n", "\n\nc ", ""))
        if self(f"{probe} d") != self._whole(f"{probe} d"):
            self._cuts = None

    def __call__(self, text: str) -> list[int]:
        """Tokenise a text, without adding any special token."""
        pieces = [text] if self._cuts is None else self._cuts.split(text)
        if len(pieces) == 1:
            return self._whole(text)
        if self._characters > REMEMBERED_CHARACTERS:
            self._known.clear()
            self._characters = 0
        ids: list[int] = []
        for piece in pieces:
            if piece not in self._known:
                self._known[piece] = self._whole(piece)
                self._characters += len(piece)
            ids += self._known[piece]
        return ids

    def _whole(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _markers(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """List the special tokens of the chat template that are found whatever stands before them."""
    if not getattr(tokenizer, "backend_tokenizer", None):
        return []
    added = tokenizer.added_tokens_decoder.values()
    used = f"{tokenizer.chat_template} {tokenizer.eos_token}"
    plain = [token for token in added if token.special and not (token.lstrip or token.single_word or token.normalized)]
    texts = [token.content for token in plain if token.content in used]
    return [text for text in texts if not any(text in other.content[1:] for other in added)]
