"""The tokens with which a model ends its turn, found in its chat template."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from litpolicy.lm.packing import shared_length
from litpolicy.runtime.types import Json

from .reasoning import ANSWER, QUESTION
from .template import CALLING, RESULT, TOOL, ChatTemplate, Context

_MARKER_LINE = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])\n?")


@dataclass(frozen=True)
class Endings:
    """The token that ends an answer, and the one that ends a turn of tool calls. None where the template shows none."""

    answer: int | None
    call: int | None


def find_endings(template: ChatTemplate, encode: Callable[[str], list[int]], stops: Collection[int]) -> Endings:
    """Find the endings. `stops` are the model's own stop tokens, which a base model's config leaves incomplete."""
    added = template.tokenizer.added_tokens_decoder
    special = {index for index, token in added.items() if token.special} | set(stops)

    def after(marker: str, messages: list[Json], context: Context) -> list[int]:
        _, found, rest = template.try_render([QUESTION, *messages], context).rpartition(marker)
        return encode(rest) if found else []

    def opening_stop(tokens: list[int]) -> int | None:
        """Where turns have no end of their own, the model stops by opening the next speaker's."""
        return tokens[0] if tokens and tokens[0] in stops else None

    last = after("ANSWER", [ANSWER], Context())
    followed = after("ANSWER", [ANSWER, QUESTION], Context())
    always = last[: shared_length(last, followed)]
    within_a_turn = set(encode(template.reasoning.closing)) - set(stops) if template.reasoning.answer_opening else set()
    candidates = [token for token in always if token in stops]
    candidates += [token for token in last if token in special and token not in within_a_turn]
    answer = candidates[0] if candidates else opening_stop(followed)

    call_last = after("ARGUMENT", [CALLING], Context([TOOL]))
    if not call_last or (candidates and answer in call_last):
        return Endings(answer, answer)
    if candidates:
        return Endings(answer, call_last[-1] if call_last[-1] in special else None)
    call_followed = after("ARGUMENT", [CALLING, RESULT], Context([TOOL]))
    return Endings(answer, opening_stop(call_followed[len(call_last) :]))


def find_written_ending(template: ChatTemplate, encode: Callable[[str], list[int]]) -> str:
    """Find the marker that ends an answer, with its line break, if the tokenizer has no special token for it.

    That is so where a template is lent to another family of models, which then write the marker as text.
    """
    _, found, rest = template.try_render([QUESTION, ANSWER], Context()).rpartition(ANSWER["content"])
    marker = _MARKER_LINE.match(rest) if found else None
    is_text = marker is not None and marker[1] in template.tokenizer.decode(encode(marker[1]), skip_special_tokens=True)
    return marker[0] if marker and is_text else ""
