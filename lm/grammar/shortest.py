"""Look for a grammar's shortest answer, so that one which cannot fit is refused before training."""

import heapq
from collections import Counter
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_TRIED_BYTES = 200_000  # a few seconds
END = 256


class _Bytes:
    """A tokenizer with a token for each byte."""

    tokens = (*(bytes([byte]) for byte in range(END)), b"<end>")
    eos_token_id = END
    bos_token_id = None
    special_token_ids = (END,)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def fewest_tokens(source: str, vocabulary: "LLTokenizer", wanted: int) -> int | None:
    """Count the tokens of the shortest answer found, with its stop token. 0 if there is none, None if in doubt.

    The search ends at the first answer of at most `wanted` tokens.
    """
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    by_bytes = LLMatcher(LLTokenizer(TokenizerWrapper(_Bytes())), source, log_level=0)
    if by_bytes.is_error():  # it names tokens of the model's
        return None
    text, is_settled = _short_text(by_bytes)
    if text is None:
        return 0 if is_settled else None
    fewest = len(vocabulary.tokenize_bytes(text)) + 1
    if fewest <= wanted:
        return fewest
    return min(
        fewest, _count_by_longest_tokens(LLMatcher(vocabulary, source, log_level=0), vocabulary, wanted) or fewest
    )


def _short_text(start: "LLMatcher") -> tuple[bytes | None, bool]:
    """Search byte by byte for a complete text. Also returns whether the search ended by itself.

    The parser's states cannot be compared, so they are told apart by what they allow and by the text that was last
    forced, such as a key. States of a new kind go first, and then shorter texts. That leaves loops for last.
    """
    seen = Counter[tuple[bytes, bytes]]()
    order = count()
    waiting = [(0, 0, next(order), b"", b"", start)]
    tried = 0
    while waiting and tried < MAX_TRIED_BYTES:
        *_, text, last_forced, matcher = heapq.heappop(waiting)
        if matcher.is_accepting():
            return text, True
        kinds = set()
        for byte in _allowed(matcher):
            tried += 1
            child = matcher.deep_copy()
            child.consume_token(byte)
            forced = child.compute_ff_bytes()
            child.consume_tokens(list(forced))
            kind = child.compute_bitmask(), forced or last_forced
            if kind not in kinds and not child.is_error():
                kinds.add(kind)
                longer = text + bytes([byte]) + forced
                heapq.heappush(waiting, (seen[kind], len(longer), next(order), longer, kind[1], child))
                seen[kind] += 1
    return None, not waiting


def _count_by_longest_tokens(matcher: "LLMatcher", vocabulary: "LLTokenizer", most: int) -> int | None:
    """Take the longest allowed token each time. Where any word will do, the shortest text is not the fewest tokens."""
    lengths = [len(vocabulary.decode_bytes([token])) for token in range(vocabulary.vocab_size)]
    for used in range(most):
        if matcher.is_accepting():
            return used + 1
        allowed = _allowed(matcher)
        if not allowed:
            break
        matcher.consume_token(max(allowed, key=lengths.__getitem__))
    return None


def _allowed(matcher: "LLMatcher") -> list[int]:
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return [] if matcher.is_error() else np.flatnonzero(bits).tolist()
