"""Put answers after prompts that they were not written for, from which KTO estimates the policy's KL divergence."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from litpolicy.data.text.encoders import shortened
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import Row
from litpolicy.lm.packing import Tokens
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.types import Array


def mismatched(rows: Sequence[Row], splits: TextSplits, split: str, processes: int) -> list[list[Tokens]]:
    """Give the prompt of each of this process's rows the answers of another row, which any process may hold.

    Returns each answer's sequences, cut to the data's limit. All processes must call this together.
    """
    assert splits.encoding is not None
    limit = splits.encoding[1].tokens
    numbers = sorted(set(chain(*all_gather([row.number for row in rows], processes))))
    partner_of = partners(numbers, splits.prompt_groups(split))
    if not partner_of:
        return []
    answers = []
    for row, other in zip(rows, splits.token_rows(split, [partner_of[row.number] for row in rows]), strict=True):
        prompt = row.sequences[0].ids[: row.sequences[0].is_target.argmax()]
        for pair in other.pairs:
            answers.append(shortened([_after(prompt, other.sequences[index]) for index in pair.sequences], limit))
    return answers


def partners(numbers: Sequence[int], prompts: Array) -> dict[int, int]:
    """Give each row the nearest one before it that has another prompt, going round in a circle.

    `prompts` has the key of each row of the split. If the rows all have the same, none gets a partner.
    """
    partner_of: dict[int, int] = {}
    for place in [*range(len(numbers))] * 2:  # the second round reaches the first rows
        row, before = numbers[place], numbers[place - 1]
        if prompts[row] != prompts[before]:
            partner_of[row] = before
        elif before in partner_of:
            partner_of[row] = partner_of[before]
    return partner_of


def _after(prompt: Array, tokens: Tokens) -> Tokens:
    """Replace all that comes before a sequence's first target."""
    start = tokens.is_target.argmax()
    is_target = np.concatenate([np.zeros(len(prompt), bool), tokens.is_target[start:]])
    return Tokens(np.concatenate([prompt, tokens.ids[start:]]), is_target)
