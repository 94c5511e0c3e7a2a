"""Tokenise demonstrations once, onto disk."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import UsageError
from ..lm.packing import Tokens
from ..lm.tokenising import Example, Tokeniser, is_demonstration
from .store import digest

SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "is_target": pa.list_(pa.list_(pa.bool_())),
        "fate": pa.int8(),
        "digest": pa.int64(),
    }
)
KEPT, CUT, NO_ANSWER, EMPTY_ANSWER, TOO_LONG, NO_TARGET_LEFT, LOST_TOOL_CALL = range(7)


def fate_reasons(max_length: int) -> dict[int, str]:
    """Why a row was not kept whole."""
    return {
        CUT: f"they are longer than data.max_length={max_length}, and lose their end with its stop token",
        NO_ANSWER: "they have no answer to learn; data.columns.completion names its column",
        EMPTY_ANSWER: "an answer is empty",
        TOO_LONG: f"they are longer than data.max_length={max_length}",
        NO_TARGET_LEFT: f"their answer starts beyond data.max_length={max_length}",
        LOST_TOOL_CALL: "the model's chat template does not show their tool calls",
    }


def tokenised(
    examples: Iterable[tuple[str, Example]], tokeniser: Tokeniser, max_length: int, *, cut: bool
) -> Iterator[dict[str, Any]]:
    """One stored row for each example, those that are dropped included."""
    for place, example in examples:
        try:
            fate, sequences = _fitted(example, tokeniser, max_length, cut)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        content = b"".join(tokens.ids.tobytes() + tokens.is_target.tobytes() for tokens in sequences)
        ids, is_target = [tokens.ids for tokens in sequences], [tokens.is_target for tokens in sequences]
        yield {"ids": ids, "is_target": is_target, "fate": fate, "digest": digest(content)}


def _fitted(example: Example, tokeniser: Tokeniser, max_length: int, cut: bool) -> tuple[int, list[Tokens]]:
    if isinstance(example.completion, str):
        answers = [{"content": example.completion}]
    else:
        earlier = example.prompt[1:] if example.learn_prompt_turns and isinstance(example.prompt, list) else []
        answers = [turn for turn in (*earlier, *(example.completion or ())) if is_demonstration(turn)]
    if not answers:
        return NO_ANSWER, []
    if not all(turn["content"].strip() or turn.get("tool_calls") for turn in answers):
        return EMPTY_ANSWER, []
    sequences = tokeniser.demonstration(example)
    calls: list[Any] = [call for turn in answers for call in turn.get("tool_calls") or ()]
    if calls:
        learned = "".join(tokeniser.decode(tokens.ids[tokens.is_target]) for tokens in sequences)
        if not all(str(call.get("function", call).get("name", "")) in learned for call in calls):
            return LOST_TOOL_CALL, []
    if all(len(tokens.ids) <= max_length for tokens in sequences):
        return KEPT, sequences
    if not cut:
        return TOO_LONG, []
    shortened = [Tokens(tokens.ids[:max_length], tokens.is_target[:max_length]) for tokens in sequences]
    shortened = [tokens for tokens in shortened if tokens.count]
    return (CUT, shortened) if shortened else (NO_TARGET_LEFT, [])


def sequences_of(row: dict[str, Any]) -> list[Tokens]:
    """The reverse of storing."""
    return [Tokens(np.array(ids), np.array(flags)) for ids, flags in zip(row["ids"], row["is_target"], strict=True)]


def marked(tokens: Tokens, tokeniser: Tokeniser) -> str:
    """A sequence's text with its trained spans in brackets, and the middle of any long span left out."""
    edges, parts = np.flatnonzero(np.diff(tokens.is_target)) + 1, []
    for ids, flags in zip(np.split(tokens.ids, edges), np.split(tokens.is_target, edges), strict=True):
        text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in tokeniser.decode(ids))
        text = text if len(text) <= 700 else f"{text[:400]} […] {text[-250:]}"
        parts.append(f">>>{text}<<<" if flags[0] else text)
    return "".join(parts)
