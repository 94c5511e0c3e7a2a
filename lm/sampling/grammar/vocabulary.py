"""A model's tokens as llguidance sees them."""

from typing import TYPE_CHECKING

from litpolicy.runtime.types import Json

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from transformers import PreTrainedTokenizerBase


def vocabulary_for(spec: Json, tokenizer: "PreTrainedTokenizerBase", stop_token_ids: list[int]) -> "LLTokenizer":
    """Make the vocabulary for a grammar, in which text that spells a special token is still text."""
    from llguidance import LLTokenizer, TokenizerWrapper
    from llguidance.hf import from_tokenizer

    stock = from_tokenizer(tokenizer, eos_token=stop_token_ids)  # type: ignore[arg-type]
    # llguidance takes every added token in angle brackets for special. A pattern that spells a plain one means it.
    pattern = str(spec.get("regex", ""))
    added = tokenizer.added_tokens_decoder
    plain = {index for index, token in added.items() if not token.special and token.content in pattern}
    special = set(filter(stock.is_special_token, range(stock.vocab_size))) - plain.difference(stop_token_ids)
    return LLTokenizer(TokenizerWrapper(_Spelling(stock, special, stop_token_ids[0])), eos_token=stop_token_ids)


class _Spelling:
    """A tokenizer that never makes a special token of text.

    Where a grammar leaves no choice of text, llguidance allows only that text's usual tokens. A special one among them
    would end the answer, or be no text at all.
    """

    bos_token_id = None

    def __init__(self, stock: "LLTokenizer", special: set[int], end: int) -> None:
        self._stock = stock
        self._special = special
        self.tokens = [stock.decode_bytes([token]) for token in range(stock.vocab_size)]
        self.special_token_ids = sorted(special)
        self.eos_token_id = end

    def __call__(self, text: bytes) -> list[int]:
        ids = []
        for token in self._stock.tokenize_bytes(text):
            ids += self._stock.greedy_tokenize(self.tokens[token].decode()) if token in self._special else [token]
        return ids
