"""Tokenise a rendered chat piece by piece, so that a message which many prompts hold is tokenised once."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REMEMBERED_CHARACTERS = 1 << 21


class PieceEncoder:
    """Gives the tokenizer's own ids. That cuts a text at its special tokens first, so nothing merges across those."""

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
