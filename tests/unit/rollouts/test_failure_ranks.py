"""Seeded properties of what failures count as."""

import random
import statistics
from types import SimpleNamespace

import pytest

from litpolicy.rollouts.rewards.failures import for_scoring, for_training
from litpolicy.rollouts.rewards.runner import RewardResult

WEIGHTS = {"a": 1.0, "b": 1.0}


def sample(parts, ending="done", steps=(0.0,), failure=None, weights=WEIGHTS):
    total = sum(weights[name] * value for name, value in parts.items()) if parts and not failure else None
    episode = SimpleNamespace(ending=ending, turn_lengths=[1] * len(steps), step_rewards=list(steps))
    reward = RewardResult(total, parts, failure=failure, missing={failure} if failure else set())
    return SimpleNamespace(answer=SimpleNamespace(episode=episode), reward=reward)


def totals(settle, *groups):
    return [result.total for result in settle(groups, WEIGHTS)]


@pytest.mark.parametrize("seed", range(4))
def test_no_failure_ranks_or_scores_above_a_finished_answer(seed):
    rng = random.Random(seed)
    for _ in range(100):
        weights = {"a": rng.choice([1.0, -2.0]), "b": rng.choice([0.5, 0.0, -1.0])}
        centre, spread = rng.choice([-50, 0, 50]), rng.choice([0, 1])
        ways = ["done", *rng.choices(["done", "max_turns", "error", "context", "raises", "none"], k=7)]
        group = []
        for way in ways:
            parts = {name: rng.gauss(centre, spread) for name in {"raises": "b", "none": ""}.get(way, "ab")}
            group.append(sample(parts, way, [0.0] * rng.randint(1, 4), "a" if way == "raises" else None, weights))
        ranked, scored = for_training([group], weights), for_scoring([group], weights)
        finished = [index for index, way in enumerate(ways) if way in ("done", "max_turns")]
        for index, way in enumerate(ways):
            if index in finished:
                assert ranked[index].total == scored[index].total == group[index].reward.total
            else:
                assert ranked[index].total < min(ranked[other].total for other in finished)
                assert way == "raises" or scored[index].total <= min(scored[other].total for other in finished)


@pytest.mark.parametrize("seed", range(4))
def test_an_answer_that_lacks_a_reward_is_favoured_only_if_its_worst_value_would_allow_it(seed):
    rng = random.Random(seed)
    for _ in range(200):
        full = [{"a": rng.randint(0, 3), "b": rng.randint(-9, 0)} for _ in range(6)]
        worst = min(parts["b"] for parts in full[2:])
        found = totals(for_training, [sample({"a": parts["a"]} if i < 2 else parts) for i, parts in enumerate(full)])
        cautious = [parts["a"] + (worst if i < 2 else parts["b"]) for i, parts in enumerate(full)]
        assert all(cautious[i] > statistics.mean(cautious) for i in (0, 1) if found[i] > statistics.mean(found))


def test_a_reward_that_some_lack_is_left_out_for_the_whole_group():
    first, second, third = totals(for_training, [sample({"a": 0, "b": 5}), sample({"a": 1, "b": 6}), sample({"a": 3})])
    assert (second - first, third - first) == (1, 3)


def test_where_all_crash_the_later_crash_is_the_better():
    early, late = totals(for_training, [sample({"a": -n}, "error", [-1.0] * n) for n in (1, 3)])
    assert early < late < 0


def test_a_task_that_only_the_context_ends_keeps_its_rewards_and_saves_no_costs():
    gains = [sample({"a": n}, "context", [1.0] * n) for n in (2, 5)]
    assert totals(for_training, gains) == totals(for_scoring, gains) == [2, 5]
    costs = [sample({"a": sum(steps)}, "context", steps) for steps in ([-1.0], [-1.0, 0.0, -1.0])]
    assert totals(for_training, costs) == [-3, -2]
    assert totals(for_scoring, costs) == [None, None]


def test_an_outage_and_an_episode_that_cannot_start_rank_nothing():
    assert totals(for_training, [sample({"b": 1}, failure="a")] * 2) == [None, None]
    for settle in (for_training, for_scoring):
        assert totals(settle, [sample({}, "error", []), sample({"a": 1}), sample({"a": 0}, "error")])[0] is None
