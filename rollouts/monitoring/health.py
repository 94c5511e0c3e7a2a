"""Notice when a run on rewards is learning nothing."""

import statistics
from collections import deque
from collections.abc import Sequence

from litpolicy.rollouts.samples import Group, has_signal
from litpolicy.runtime.types import Json

WINDOW = 10  # updates that a warning rests on
MOST = 0.75
NEARLY_ALL = 0.95
COLLAPSED_ENTROPY = 0.01  # nats for each token
COUNTED_TOKENS = 16  # of an answer: a long one may be mostly fixed, and still vary where it matters

CONSTANT = (
    f"For {WINDOW} updates in a row, the reward was constant: all answers had equal rewards or none, so nothing was "
    "learned. Unless the task is solved, check model.rewards with `preview`, give partial credit, warm-start with "
    "SFT, or raise model.temperature."
)
TIED = (
    f"Over {WINDOW} updates, most groups had equal rewards, and those teach nothing. Unless the task is solved, raise "
    "model.num_generations or model.temperature, give partial credit, or warm-start with SFT."
)
CUT_OFF = (
    f"Over {WINDOW} updates, most answers were cut off before their end. Raise model.max_new_tokens, or set "
    "model.stop_strings. If answers are meant to have a fixed length, set model.stop_token_ids to []."
)
COLLAPSED = (
    f"Over {WINDOW} updates, the entropy has collapsed: the model gives nearly the same answer every time. Raise "
    "model.temperature or model.kl_coef, or lower model.lr."
)


class Health:
    """Watches the latest updates' groups."""

    def __init__(self, stored: Sequence[Json] = ()) -> None:
        self._updates: deque[Json] = deque(stored, maxlen=WINDOW)

    def stored(self) -> list[Json]:
        """Return what a checkpoint keeps."""
        return list(self._updates)

    def warnings(self, groups: Sequence[Group], pass_reward: float, *, can_stop: bool) -> list[str]:
        """Take in one update's groups, and return the warnings that the latest updates deserve."""
        samples = [sample for group in groups for sample in group]
        if len(groups[0]) == 1:  # then the answers to all prompts are compared
            groups = [samples]
        tied = [group for group in groups if len(group) > 1 and not has_signal(group)]
        solved = [group for group in tied if all((sample.reward.total or 0) >= pass_reward - 1e-9 for sample in group)]
        totals = sorted({sample.reward.total for sample in samples if sample.reward.total is not None})
        tokens = sum(min(sample.length, COUNTED_TOKENS) for sample in samples)
        update = {
            "tied": len(tied) / len(groups),
            "tied_unsolved": (len(tied) - len(solved)) / len(groups),
            "cut_off": statistics.fmean(not sample.answer.stopped for sample in samples),
            "entropy": sum(sample.answer.entropy for sample in samples) / max(tokens, 1),
            "rewards": totals[:2],
        }
        self._updates.append(update)
        return self._deserved(can_stop) if len(self._updates) == WINDOW else []

    def _deserved(self, can_stop: bool) -> list[str]:
        def mean(name: str) -> float:
            return statistics.fmean(update[name] for update in self._updates)

        found = []
        if len({reward for update in self._updates for reward in update["rewards"]}) <= 1:
            found.append(CONSTANT)
        elif mean("tied_unsolved") >= MOST or mean("tied") >= NEARLY_ALL:
            found.append(TIED)
        if can_stop and mean("cut_off") >= MOST:
            found.append(CUT_OFF)
        if mean("entropy") < COLLAPSED_ENTROPY:
            found.append(COLLAPSED)
        return found
