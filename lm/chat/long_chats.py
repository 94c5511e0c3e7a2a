"""Tokenise a long chat in time that grows with its length, and not with the square of that.

Each turn is learned after its whole history, but a template writes a turn by looking only at those near it. So the
chat is rendered a few turns at a time, and what each turn changes is applied to the tokens so far. The result must end
in the very tokens of the last turn after its whole history. Under a template that looks further back it does not, and
is not used.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from litpolicy.errors import UsageError
from litpolicy.lm.packing import Tokens, joined_turns, shared_length
from litpolicy.runtime.types import Messages

TURNS_AT_ONCE = 4
TurnWriter = Callable[[Messages, int], Tokens]  # from a history and a turn, and that turn's place in the whole chat


def stitched_turns(messages: Messages, places: Sequence[int], write: TurnWriter) -> list[Tokens] | None:
    """Return what `joined_turns` makes of the turns at some places, or None if that cannot be done piece by piece."""
    try:
        sequences = joined_turns(_turns(messages, places, write))
    except UsageError:  # the template rejects a part of the chat
        return None
    last = write(messages[: places[-1] + 1], places[-1])
    return sequences if np.array_equal(sequences[-1].ids, last.ids) else None


def _turns(messages: Messages, places: Sequence[int], write: TurnWriter) -> Iterator[Tokens]:
    whole = write(messages[: places[0] + 1], places[0])
    yield whole
    opening = next(index for index, message in enumerate(messages) if message["role"] != "system")
    question = opening  # the latest turn of the user's, before the part that is being rendered
    for first in range(0, len(places) - 1, TURNS_AT_ONCE):
        part = places[first : first + TURNS_AT_ONCE + 1]  # it overlaps the one before by a turn
        since = range(part[0], places[first - TURNS_AT_ONCE] if first else 0, -1)
        question = next((index for index in since if messages[index]["role"] == "user"), question)
        start = (
            max(question + 1, places[first - 1]) if first else question + 1
        )  # skips most of a long loop of tool calls
        start = min(start, part[0])
        history = [*messages[:opening], *messages[question : min(question + 1, start)]]
        near = [write([*history, *messages[start : place + 1]], place) for place in part]
        for before, now in pairwise(near):
            shared = shared_length(before.ids, now.ids)
            ids = np.concatenate([whole.ids[: max(0, len(whole.ids) - len(before.ids) + shared)], now.ids[shared:]])
            whole = Tokens(ids, np.zeros(len(ids), bool))
            whole.is_target[len(ids) - now.count :] = True
            yield whole
