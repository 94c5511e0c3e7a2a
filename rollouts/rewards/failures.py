"""What an answer counts as when its episode breaks off or one of its rewards is missing. Neither may ever pay.

A grader's own failure says nothing about the answer, which is then neither ranked nor scored.

Both functions take all the groups of an update or of a held-out split, so no result depends on how the work was split.
They return one result for each answer, which is the answer's own wherever nothing went wrong.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from litpolicy.lm.sampling.requests import Answer

from .runner import RewardResult

Weights = Mapping[str, float]  # of the rewards, by name


class Rewarded(Protocol):
    """An answer, with what the rewards made of it."""

    @property
    def answer(self) -> Answer:
        """What the model wrote."""

    @property
    def reward(self) -> RewardResult:
        """What the rewards returned."""


@dataclass(frozen=True)
class _Case:
    """One answer, as far as failures are concerned."""

    result: RewardResult
    lacking: set[str]  # the rewards that apply to its prompt, and gave it no number, though not by their own fault
    broken_by: str | None  # the ending of an episode that broke off
    step_rewards: list[float]  # one for each turn of an episode

    @property
    def has_failed(self) -> bool:
        if self.result.ungraded:
            return bool(self.broken_by or self.result.missing)
        return bool(self.broken_by or self.result.failure or (self.lacking and not self.result.parts))

    @property
    def is_finished(self) -> bool:
        return not self.has_failed and self.result.total is not None


def broken_by(answer: Answer) -> str | None:
    """Name the ending of an episode that broke off. One that could not even start is not the model's doing."""
    episode = answer.episode
    if episode is not None and episode.turn_lengths and episode.ending in ("error", "context"):
        return episode.ending
    return None


def applying_rewards(group: Sequence[Rewarded]) -> set[str]:
    """Name the rewards that are known to apply to a group's prompt."""
    return {name for one in group for name in (*one.reward.parts, *one.reward.missing, *one.reward.ungraded)}


def for_training(groups: Sequence[Sequence[Rewarded]], weights: Weights) -> list[RewardResult]:
    """Give the answers the totals that they are ranked by. One that failed ranks below all of its group that finished.

    Where nothing in its group finished, as in a group of one, it ranks below all that finished in the update.
    """
    by_group = [_cases(group) for group in groups]
    cases = [case for group in by_group for case in group]
    has_none = all(case.result.total is None for case in cases)  # an outage says nothing about the answers
    if has_none or not any(case.has_failed or case.lacking for case in cases):
        return [case.result for case in cases]
    if not any(case.is_finished for case in cases):
        by_group = [[_ended_by_the_context(case, cases) for case in group] for group in by_group]
    worst = {name: min(_weighted(cases, name, weights), default=0.0) for name in weights}
    totals = [_comparable_totals([case for case in group if case.is_finished], weights, worst) for group in by_group]
    all_totals = [total for group in totals for total in group] or [0.0]
    margin = _margin(all_totals)
    results = []
    for group, finished in zip(by_group, totals, strict=True):
        lowest = min(finished or all_totals)
        remaining = iter(finished)
        for case in group:
            if case.has_failed:
                results.append(replace(case.result, total=_below(lowest, margin, case), has_failed=True))
            else:
                results.append(replace(case.result, total=next(remaining) if case.is_finished else None))
    return results


def for_scoring(groups: Sequence[Sequence[Rewarded]], weights: Weights) -> list[RewardResult]:
    """Give the answers the rewards that are reported. What is missing, or belongs to a broken episode, counts as 0.

    If a reward can be negative, 0 would flatter, so it counts as less than the worst that a finished answer got. Where
    no answer finished, that is not known, and the failed ones have no score.
    """
    cases = [case for group in groups for case in _cases(group)]
    if not any(case.has_failed or case.lacking for case in cases):
        return [case.result for case in cases]
    has_costs = any(value < 0 for name in weights for value in _weighted(cases, name, weights))
    if not has_costs and not any(case.is_finished for case in cases):
        cases = [_ended_by_the_context(case, cases) for case in cases]
    finished = [case.result for case in cases if case.is_finished]
    signs = {name: -1.0 if weight < 0 else 1.0 for name, weight in weights.items()}
    seen = {name: [signs[name] * one.parts[name] for one in finished if name in one.parts] for name in weights}
    floors = {name: signs[name] * _floor(values) for name, values in seen.items() if values}
    lowest = _floor([one.total or 0.0 for one in finished]) if finished else None
    return [_scored(case, weights, floors, lowest) for case in cases]


def _cases(group: Sequence[Rewarded]) -> list[_Case]:
    applying = applying_rewards(group)
    cases = []
    for one in group:
        episode = one.answer.episode
        has_started = episode is None or bool(episode.turn_lengths)
        lacking = applying - one.reward.parts.keys() - one.reward.ungraded if has_started else set()
        cases.append(_Case(one.reward, lacking, broken_by(one.answer), episode.step_rewards if episode else []))
    return cases


def _weighted(cases: Sequence[_Case], name: str, weights: Weights) -> list[float]:
    return [weights[name] * case.result.parts[name] for case in cases if name in case.result.parts]


def _ended_by_the_context(case: _Case, cases: Sequence[_Case]) -> _Case:
    """Count a full context as the proper end, for a task in which no episode has any other.

    An episode that got there in fewer turns than the longest pays the worst step's cost for each turn that it saved.
    """
    if case.broken_by == "context" and case.result.ungraded:
        return replace(case, broken_by=None)
    if case.broken_by != "context" or case.result.total is None:
        return case
    saved_turns = max(len(other.step_rewards) for other in cases) - len(case.step_rewards)
    cost = min([0.0, *(reward for other in cases for reward in other.step_rewards)])
    return replace(case, broken_by=None, result=replace(case.result, total=case.result.total + saved_turns * cost))


def _comparable_totals(finished: Sequence[_Case], weights: Weights, worst: Mapping[str, float]) -> list[float]:
    """Compare a group's finished answers on the rewards that all of them have.

    That must not become a way to escape a reward. If it would favour an answer that the reward's worst value would
    not, then the others keep their values, and those that lack one get the worst.
    """
    patchy = sorted({name for case in finished for name in case.lacking})
    on_shared = []
    on_all = []
    for case in finished:
        parts = case.result.parts
        total = (case.result.total or 0.0) + sum(worst[name] for name in patchy if name not in parts)
        on_all.append(total)
        shared = sum(weights[name] * value for name, value in sorted(parts.items()) if name not in patchy)
        on_shared.append(shared + sum(worst[name] for name in patchy))
    if not patchy:
        return on_all
    means = statistics.mean(on_shared), statistics.mean(on_all)
    lacking = [index for index, case in enumerate(finished) if case.lacking]
    would_escape = any(on_shared[index] > means[0] and on_all[index] <= means[1] for index in lacking)
    return on_all if would_escape else on_shared


def _margin(values: Sequence[float]) -> float:
    """Return a gap on the scale of some rewards."""
    return statistics.pstdev(values) or 1.0


def _below(lowest: float, margin: float, case: _Case) -> float:
    """Place a failure below the lowest total. The earlier an episode broke off, the lower.

    It also stays below 0, since with discounting a reward that comes early would beat a larger one that comes late.
    """
    if case.broken_by is None:
        return lowest - margin / 2
    return min(lowest, 0.0) - margin * (1 + 1 / len(case.step_rewards)) / 2


def _floor(values: Sequence[float]) -> float:
    return 0.0 if min(values) >= 0 else min(values) - _margin(values)


def _scored(case: _Case, weights: Weights, floors: Mapping[str, float], lowest: float | None) -> RewardResult:
    result = case.result
    in_doubt = case.lacking | (result.parts.keys() | result.ungraded if case.broken_by else set())
    if not in_doubt:
        return result
    parts = {name: value for name, value in result.parts.items() if name not in in_doubt}
    for name in weights:
        if name in in_doubt and name in floors:
            worse = max if weights[name] < 0 else min
            parts[name] = worse(floors[name], result.parts.get(name, floors[name]))
    if result.ungraded and not case.has_failed:
        return replace(result, parts=parts)
    total = sum(weights[name] * value for name, value in parts.items()) if in_doubt <= floors.keys() else lowest
    return replace(result, total=total, parts=parts, has_failed=case.has_failed)
