"""Look for a grammar's shortest answer, so that one which cannot fit is refused before training."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_TRIED_BYTES = 200_000  # a few seconds
END = 256
SHORTEST_LANDMARK = 5  # forced bytes that mark a place in a text, as a key does
FREE_TEXT = 128  # allowed bytes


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
    counts: list[int] = []
    for text in _shorter_texts(by_bytes):
        if text is None:
            if not counts:
                return None
            break
        counts.append(len(vocabulary.tokenize_bytes(text)) + 1)
        if counts[-1] <= wanted:
            return counts[-1]
    if not counts:
        return 0
    return _count_by_longest_tokens(LLMatcher(vocabulary, source, log_level=0), vocabulary, wanted) or min(counts)


def _shorter_texts(start: "LLMatcher") -> Iterator[bytes | None]:
    """Search byte by byte for complete texts, each shorter than the last. None means that the search gives up.

    The parser's states cannot be compared, so they are told apart by what they allow and by the text that was last
    forced, such as a key. States of a new kind go first, and then shorter texts. That leaves loops for last.
    """
    seen = Counter[tuple[bytes, bytes]]()
    order = count()
    waiting = [(0, 0, next(order), b"", b"", start)]
    reached: dict[object, int] = {}
    tried = 0
    shortest = math.inf
    while waiting and tried < MAX_TRIED_BYTES:
        *_, text, last_forced, matcher = heapq.heappop(waiting)
        if len(text) >= shortest:
            continue
        if matcher.is_accepting():
            shortest = len(text)
            yield text
            continue
        allowed = _allowed(matcher)
        if len(allowed) > FREE_TEXT:  # escapes and characters of several bytes would use up the search
            allowed = [byte for byte in allowed if byte < 128 and byte != ord("\\")]
        kinds = set()
        for byte in allowed:
            tried += 1
            child = matcher.deep_copy()
            child.consume_token(byte)
            forced = child.compute_ff_bytes()
            child.consume_tokens(list(forced))
            kind = child.compute_bitmask(), forced or last_forced
            if kind in kinds or child.is_error():
                continue
            kinds.add(kind)
            longer = text + bytes([byte]) + forced
            if len(forced) >= SHORTEST_LANDMARK:  # a longer way to the same place is no use
                landmark = kind, longer.count(forced)
                if len(longer) >= reached.get(landmark, math.inf):
                    continue
                reached[landmark] = len(longer)
            heapq.heappush(waiting, (seen[kind], len(longer), next(order), longer, kind[1], child))
            seen[kind] += 1
    if waiting:
        yield None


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
