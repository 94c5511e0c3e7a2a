"""Check and encode the actions of a user's own rule, from `data.columns.candidate`."""

from typing import NamedTuple

import numpy as np

from litpolicy.data.decisions import Spaces
from litpolicy.errors import UsageError, require
from litpolicy.runtime.types import Array
from litpolicy.tasks.transitions.log import Log

from .actions import encode_actions, require_allowed

KEY = "data.columns.candidate"
REACH = 0.05  # of the range: how far beyond the bounds of continuous actions an estimate is still made


class CandidateActions(NamedTuple):
    """What a rule does in each row of a log, and in the state that follows that row.

    Attributes:
        is_scored: Whether a row can be used: a timeout needs the rule's action in the state that followed it.
    """

    action: Array
    next_action: Array
    is_scored: Array


def encode_candidate(log: Log, spaces: Spaces) -> CandidateActions | None:
    """Encode a log's candidate as its actions are, if it has one. The log's masks are those of `spaces`."""
    if log.candidate is None or log.next_candidate is None:
        return None
    is_known = ~np.isnan(log.next_candidate).any(1) & ~log.terminal
    following = np.where(is_known[:, None], log.next_candidate, log.candidate)
    is_scored = is_known | log.terminal
    require(
        is_scored.any(),
        f"{KEY} needs the rule's action in the next row of an episode, and each episode times out after one row. Add "
        "each last state as a row without an action.",
    )
    action = _encoded(log.candidate, log, spaces, "the candidate")
    require_allowed(action, log.mask, log.where, f"the action in {KEY}")
    return CandidateActions(action, _encoded(following, log, spaces, "the next row's candidate"), is_scored)


def _encoded(values: Array, log: Log, spaces: Spaces, subject: str) -> Array:
    remedy = f"The log cannot show what it earns. Correct the column of {KEY}."
    action = encode_actions(values, log.metadata, spaces, log.where, subject, remedy)
    if not spaces.discrete:
        low, high = np.array([spaces.low, spaces.high], np.float32)
        outside = np.argwhere(np.abs(action - action.clip(low, high)) > REACH * (high - low))
        if len(outside):
            row, column = outside[0]
            raise UsageError(
                f"{log.where(row)}: {subject} {action[row, column]:g} is out of range ({low[column]:g} to "
                f"{high[column]:g}). {remedy}"
            )
    return action
