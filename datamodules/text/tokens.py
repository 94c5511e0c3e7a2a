"""Tokenise demonstrations or prompts once, onto disk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from litpolicy.datamodules.readers.cache import digest
from litpolicy.errors import UsageError
from litpolicy.lm.packing import Tokens
from litpolicy.lm.tokenising import Example, Tokeniser, is_demonstration

SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "is_target": pa.list_(pa.list_(pa.bool_())),
        "fate": pa.int8(),
        "digest": pa.int64(),
    }
)
KEPT, CUT, NO_ANSWER, EMPTY_ANSWER, TOO_LONG, NO_TARGET_LEFT, LOST_TOOL_CALL = range(7)


@dataclass(frozen=True)
class Limits:
    """How long a row may be."""

    max_length: int
    cut: bool  # whether a longer demonstration loses its end, or is dropped
    max_positions: int | None  # the model's own
    new_tokens: int | None  # if set, only prompts are tokenised, and an answer may add this many


def fate_reasons(limits: Limits) -> dict[int, str]:
    """Why a row was not kept whole."""
    max_length = limits.max_length
    if limits.new_tokens is not None:
        return {
            CUT: f"the prompt stays whole, but the model's limit of {limits.max_positions} tokens leaves its answer "
            f"fewer than model.max_new_tokens={limits.new_tokens}",
            TOO_LONG: f"their prompt alone fills data.max_length={max_length} tokens",
            NO_ANSWER: "their prompt has no tokens",
        }
    return {
        CUT: f"they are longer than data.max_length={max_length}, and lose their end with its stop token",
        NO_ANSWER: "they have no answer to learn; data.columns.completion names its column",
        EMPTY_ANSWER: "an answer is empty",
        TOO_LONG: f"they are longer than data.max_length={max_length}",
        NO_TARGET_LEFT: f"their answer starts beyond data.max_length={max_length}",
        LOST_TOOL_CALL: "the model's chat template does not show their tool calls",
    }


def tokenised(
    examples: Iterable[tuple[str, Example]], tokeniser: Tokeniser, limits: Limits
) -> Iterator[dict[str, Any]]:
    """One stored row for each example, those that are dropped included."""
    for place, example in examples:
        try:
            fate, sequences = (_demonstration if limits.new_tokens is None else _prompt)(example, tokeniser, limits)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from error
        content = b"".join(tokens.ids.tobytes() + tokens.is_target.tobytes() for tokens in sequences)
        if limits.new_tokens is not None:  # rewards learn from the columns
            content += repr(example.columns).encode(errors="replace")
        ids = [tokens.ids for tokens in sequences]
        is_target = [tokens.is_target for tokens in sequences]
        yield {"ids": ids, "is_target": is_target, "fate": fate, "digest": digest(content)}


def _prompt(example: Example, tokeniser: Tokeniser, limits: Limits) -> tuple[int, list[Tokens]]:
    ids = tokeniser.prompt(example)
    if not 0 < len(ids) < limits.max_length:
        return TOO_LONG if ids else NO_ANSWER, []
    cramped = limits.max_positions is not None and len(ids) + (limits.new_tokens or 0) > limits.max_positions
    return CUT if cramped else KEPT, [Tokens.of(ids, [])]


def _demonstration(example: Example, tokeniser: Tokeniser, limits: Limits) -> tuple[int, list[Tokens]]:
    max_length = limits.max_length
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
    if not limits.cut:
        return TOO_LONG, []
    shortened = [Tokens(tokens.ids[:max_length], tokens.is_target[:max_length]) for tokens in sequences]
    shortened = [tokens for tokens in shortened if tokens.count]
    return (CUT, shortened) if shortened else (NO_TARGET_LEFT, [])


def sequences_of(row: dict[str, Any]) -> list[Tokens]:
    """The reverse of storing."""
    return [Tokens(np.array(ids), np.array(flags)) for ids, flags in zip(row["ids"], row["is_target"], strict=True)]


def marked(tokens: Tokens, tokeniser: Tokeniser) -> str:
    """A sequence's text with its trained spans in brackets, and the middle of any long span left out."""
    edges = np.flatnonzero(np.diff(tokens.is_target)) + 1
    parts = []
    for ids, flags in zip(np.split(tokens.ids, edges), np.split(tokens.is_target, edges), strict=True):
        text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in tokeniser.decode(ids))
        text = text if len(text) <= 700 else f"{text[:400]} […] {text[-250:]}"
        parts.append(f">>>{text}<<<" if flags[0] else text)
    return "".join(parts)
