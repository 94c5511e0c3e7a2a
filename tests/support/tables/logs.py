"""Small logs, and environments whose answers are known."""

from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import torch

from litpolicy.datamodules import TransitionData
from litpolicy.runtime.networks import MLPs
from litpolicy.tasks.policy.export import load_policy, save_policy
from litpolicy.tasks.policy.greedy import Policy
from litpolicy.tasks.policy.layers import copy_layers

SMALL_LOGS = (
    *("--config=iql_logs.yaml", "--model.hidden_dim=32", "--trainer.max_steps=4", "--trainer.val_check_interval=2"),
    *("--data.val_episodes=2", "--data.test_episodes=2", "--early_stopping.patience=null", "--trainer.accelerator=cpu"),
)


class Doors(gymnasium.Env):
    """Door i pays i, and some are locked. Trying a locked one raises."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = np.array([1, *self.np_random.integers(2, size=3)], np.int8)
        return np.zeros(1, np.float32), {"action_mask": self.open}

    def step(self, action):
        assert self.open[action]
        return np.zeros(1, np.float32), float(action), True, False, {"action_mask": self.open}


class Aim(gymnasium.Env):
    """The reward is highest where the action, in [10, 20] x [-1, 0], matches what is observed."""

    observation_space = gymnasium.spaces.Dict(
        {"b": gymnasium.spaces.Discrete(2), "a": gymnasium.spaces.Box(0, 1, (2,))}
    )
    action_space = gymnasium.spaces.Box(np.float32([10, -1]), np.float32([20, 0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"a": self.np_random.random(2, np.float32), "b": int(self.np_random.integers(2))}
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = np.abs((action - [10, -1]) / [10, 1] - self.seen["a"]).sum()
        return self.reset()[0], -float(miss), False, False, {}


class Recall(gymnasium.Env):
    """Pays 1 if the first part repeats the cue of the step before, and 1 if the second differs from its last choice.

    The first part's 0 is often forbidden, and so is a second part of 6 at an episode's first step.
    """

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.MultiDiscrete([3, 2], start=[-1, 5])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.choice = None
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action)
        assert all(mask[place] for mask, place in zip(self.mask, action - [-1, 5], strict=True))
        reward = float(action[0] == self.earlier_cue) + float(self.choice not in (None, action[1]))
        self.choice = action[1]
        observation, info = self._observe()
        return observation, reward, False, False, info

    def _observe(self):
        self.earlier_cue, self.cue = self.cue, self.np_random.choice([-1, 1])
        self.mask = np.int8([1, self.np_random.integers(2), 1]), np.int8([1, self.choice is not None])
        return np.float32([self.cue]), {"action_mask": self.mask}


gymnasium.register("Recall-v0", f"{__name__}:Recall", max_episode_steps=6)
gymnasium.register("Doors-v0", f"{__name__}:Doors")
gymnasium.register("Aim-v0", f"{__name__}:Aim", max_episode_steps=5)


def episodes(seed=0, count=6, longest=6):
    """Episodes of one step or more, each with its final state. Every other one is a timeout."""
    rng = np.random.default_rng(seed)
    lengths = [1, 1, *rng.integers(1, longest + 1, count - 2)]
    return [
        {
            "states": rng.normal(size=(length + 1, 3)).round(3).astype(np.float32),
            "actions": rng.integers(3, size=length),
            "rewards": rng.normal(size=length).round(2),
            "terminal": number % 2 == 0,
        }
        for number, length in enumerate(lengths)
    ]


def arrays(log):
    last = np.concatenate([np.arange(len(e["actions"]))[::-1] == 0 for e in log])
    terminal = last & np.concatenate([[e["terminal"]] * len(e["actions"]) for e in log])
    return {
        "observations": np.concatenate([e["states"][:-1] for e in log]),
        "next_observations": np.concatenate([e["states"][1:] for e in log]),
        **{key: np.concatenate([e[key] for e in log]) for key in ("actions", "rewards")},
        "terminals": terminal,
        "timeouts": last & ~terminal,
    }


def table(log):
    flat = arrays(log)
    steps = [(number, step) for number, e in enumerate(log) for step in range(len(e["actions"]))]
    frame = pd.DataFrame(steps, columns=["episode", "step"])
    frame[["obs_0", "obs_1", "obs_2"]] = flat["observations"]
    return frame.assign(
        action=flat["actions"], reward=flat["rewards"], terminal=flat["terminals"], timeout=flat["timeouts"]
    )


def expected(log, final_states=True):
    """The plain reading: (state, action, reward, next state or None at a terminal) for each usable step."""
    rows = []
    for e in log:
        for t, (action, reward) in enumerate(zip(e["actions"], e["rewards"], strict=True)):
            ends = t == len(e["actions"]) - 1
            if not ends or e["terminal"] or final_states:
                rows.append(step(e["states"][t], action, reward, e["states"][t + 1], ends and e["terminal"]))
    return rows


def step(state, action, reward, following, terminal):
    def rounded(values):
        return np.ravel(values).astype(float).round(4).tolist()

    return rounded(state), rounded(action), rounded(np.float32(reward)), None if terminal else rounded(following)


def loaded(path, **settings):
    data = TransitionData(str(path), val_fraction=0, test_fraction=0, **settings)
    return [step(*row) for row in zip(*data.fetch("train", torch.arange(data.size("train")))[:5], strict=True)]


def read_csv_log(frame, **settings):
    frame.to_csv("log.csv", index=False)
    return TransitionData("log.csv", **{"val_fraction": 0, "test_fraction": 0, **settings})


def all_rows(data, split="train"):
    return data.fetch(split, torch.arange(data.size(split)))


def random_export(data):
    """Export a policy with random weights for some data. Return it as in training, as loaded, and as ONNX."""
    spaces, statistics = data.spaces(), data.splits.statistics()
    torch.manual_seed(0)
    networks = MLPs(2, [len(spaces.observations), 32, len(spaces.actions)])
    policy = Policy.of(networks, 0, statistics.mean.float(), statistics.std.float() / 3 + 0.01, spaces)
    policy = replace(policy, value_layers=copy_layers(networks, 1) if spaces.discrete else None)
    save_policy(policy, Path(), "IQL", statistics.rewards, data.state_dict())
    return policy, load_policy("."), onnxruntime.InferenceSession("policy.onnx")


def predicted(trained, policy, path):
    """What `predict` makes of a file, and its warnings."""
    data = TransitionData(**trained.arguments | {"path": path})
    data.load_state_dict(trained.state_dict())
    return data.decide(policy), list(data.warnings)


def assert_short(error):
    """What the command line would print of an error fits in two lines."""
    assert len(str(error).splitlines()) <= 2
    assert len(str(error)) < 690


OFFERS = np.array(["None", "call", "coupon"])


def offers(rows=3000, seed=0, hidden=0.0):
    """A one-step log, and each offer's expected reward. A call suits the premium plan, and a coupon a blank income.

    With `hidden`, something that the log does not show raises both the reward and the chance of a call.
    """
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Customer ID": [f"C{number}" for number in rng.permutation(10 * rows)[:rows]],
            "age": rng.integers(18, 80, rows),
            "income": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(50, 10, rows).round(1)),
            "plan": rng.choice(np.array(["basic", "premium", None]), rows),
        }
    )
    call = np.where(frame["plan"] == "premium", 2.0, -1.0)
    expected = np.column_stack([np.zeros(rows), call, np.where(frame["income"].isna(), 1.0, -1.0)])
    expected += frame[["age"]].to_numpy() / 50
    cause = rng.choice([-1, 1], rows) * (hidden > 0)
    calls = np.where(frame["age"] > 50, 0.5, 0.35) + 0.3 * cause
    chances = np.column_stack([(1 - calls) * 0.6, calls, (1 - calls) * 0.4])
    taken = np.arange(rows), (chances.cumsum(1) < rng.random((rows, 1))).sum(1)
    reward = rng.normal(expected[taken] + hidden * cause).round(2)
    return frame.assign(offer=OFFERS[taken[1]], propensity=chances[taken], reward=reward), expected
