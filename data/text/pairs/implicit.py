"""Find the prompt in two texts that each hold the whole exchange."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# What opens the model's turn, in transcripts and in rendered chat templates.
_TURN = re.compile(
    r"(?:^|\n)[# ]*(?:assistant|response|answer|model|bot|ai|gpt|a):(?:\n|(?=\s))"
    r"|\bassistant:(?=\s)"
    r"|<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n*|<start_of_turn>model\n|\[/INST\]",
    re.IGNORECASE,
)
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=[。！？：，])")
_OPEN_TOKEN = re.compile(r"<[^<>\n]{0,40}$|\[[^\[\]\n]{0,40}$")  # a special token may have spaces in it


class Opening(NamedTuple):
    """What some texts start with in common."""

    text: str
    is_marked: bool  # whether it ends where the model's turn starts, so that it is the prompt for certain


def shared_opening(texts: Sequence[str]) -> Opening:
    """Cut the common start of some texts at the last turn of the model's, or else after the last whole word."""
    shared = os.path.commonprefix(list(texts))  # noqa: RUF071 (these are no paths)
    turns = list(_TURN.finditer(shared))
    if turns:
        return Opening(shared[: turns[-1].end()], is_marked=True)
    ends = [match.start() for match in _WORD_END.finditer(shared)]
    while ends and _OPEN_TOKEN.search(shared[max(0, ends[-1] - 50) : ends[-1]]):
        ends.pop()
    return Opening(shared[: ends[-1]] if ends else "", is_marked=False)


def stems(openings: Iterable[str]) -> dict[str, str]:
    """Map each unmarked opening to the shortest one that it goes on from.

    Two answers may start alike, so the pairs of one prompt can have openings of different lengths.
    """
    cut = {opening: _up_to_question(opening) + " " for opening in openings if opening}
    found = {}
    stem = None
    for opening in sorted(cut, key=cut.__getitem__):
        if stem is None or not cut[opening].startswith(stem):
            stem = cut[opening]
        found[opening] = stem
    return found


def _up_to_question(opening: str) -> str:
    question, mark, _ = opening.rpartition("?")
    return " ".join((question + mark if mark else opening).split())
