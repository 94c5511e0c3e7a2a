"""`TransitionData`: anyone's logged decisions."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.datamodules.base import SPLITS
from litpolicy.datamodules.offline import Act, Evaluation, OfflineData, Spaces, Statistics, Transitions
from litpolicy.datamodules.readers.splits import assign_splits
from litpolicy.errors import listing, require
from litpolicy.lm.packing import Array
from litpolicy.runtime.messages import log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.tasks.transitions.environment import Environment, return_metrics

from .actions import encoded_actions, find_spaces
from .log import Steps
from .scoring import estimate, find_environment
from .sources import read_observations, read_steps, record_random_play

ESTIMATE = (
    "There is no environment to evaluate in, so estimated_return is an estimate, by fitted Q evaluation on held-out "
    "episodes. It is discounted, and can be far off where the policy leaves what the log covers."
)


@dataclass(frozen=True)
class _Log:
    steps: Steps
    spaces: Spaces
    action: Array  # encoded
    split: Array  # of each row
    environment: Environment | None
    columns: dict[str, list[str]]


class TransitionData(OfflineData):
    """Logged episodes with discrete or continuous actions.

    Args:
        path: A Minari folder or id; D4RL-style HDF5 or NPZ; a d3rlpy file; or a table with one row for each step.
            Unset: random play, recorded in env_id or else in CartPole-v1.
        env_id: A Gymnasium environment to evaluate in; package:Name-v0 imports the package. Unset: the data's own.
        use_env: False scores by fitted Q evaluation, even where the data names an environment.
        columns: A table's column or columns for a role, where they are not found by name; null for none. The roles
            are episode, step, observation, action, reward, terminal, timeout, done, next_observation, mask and split.
        time_format: A strptime format, where a table's steps are ordered by times.
        action_type: auto takes one column of whole numbers or of words as discrete.
        action_range: The bounds of continuous actions. Unset: the environment's, the file's, or the training rows'.
        val_episodes: Episodes played in the environment for each validation.
        test_episodes: Episodes played for the test, on other seeds.
        estimate_gamma: The discount of fitted Q evaluation.
        generated_steps: The length of the random play.
        val_fraction: The share of steps, in whole episodes, that is held out for validation.
        test_fraction: The same for the test.
        batch_size: Transitions in one process's batch.
        seed: Seeds the random play, the splits and the order. Unset: the run's seed.
    """

    cloning_epochs = 25

    def __init__(
        self,
        path: str | None = None,
        *,
        env_id: str | None = None,
        use_env: bool = True,
        columns: dict[str, str | list[str] | None] | None = None,
        time_format: str | None = None,
        action_type: Literal["auto", "discrete", "continuous"] = "auto",
        action_range: tuple[float, float] | None = None,
        val_episodes: int = 20,
        test_episodes: int = 100,
        estimate_gamma: float = 0.99,
        generated_steps: int = 100_000,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        batch_size: int = 256,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed)
        self.save_hyperparameters(logger=False)
        for key in ("val_episodes", "test_episodes", "generated_steps"):
            require(self.hparams[key] >= 1, f"data.{key} must be at least 1.")
        require(0 <= estimate_gamma < 1, "data.estimate_gamma must be at least 0 and below 1.")
        require(action_range is None or action_range[0] < action_range[1], "data.action_range must be [low, high].")
        self.path = path
        self._trained: Spaces | None = None
        self._mask_columns: list[str] = []
        self._tensors: dict[str, Transitions] = {}

    @property
    def monitor(self) -> str:
        """Measured where that is possible, and else estimated."""
        return "val/return" if self._log.environment else "val/estimated_return"

    def size(self, split: str) -> int:
        """Transitions in a split."""
        return len(self._rows[split])

    def is_scored(self, split: str) -> bool:
        """An environment needs no held-out episodes."""
        return bool(self.size(split) or self._log.environment)

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """A batch, gathered on the training device."""
        if split not in self._tensors or self._tensors[split].reward.device != self.device:
            self._tensors[split] = self._transitions(self._rows[split], self.device)
        indices = indices.to(self.device)
        return Transitions._make(
            part if part is None else part.index_select(0, indices) for part in self._tensors[split]
        )

    def spaces(self) -> Spaces:
        """Those of the trained policy, if there is one."""
        return self._trained or self._log.spaces

    def statistics(self) -> Statistics:
        """Of the training episodes."""
        steps = self._log.steps
        rows = self._rows["train"]
        mean, std = (torch.tensor(f(steps.observation[rows], 0, np.float64)) for f in (np.mean, np.std))
        reward = steps.reward[rows]
        spread = np.ptp(self._returns(self._log.split == 0)[0])
        return Statistics(mean, std, *map(float, (reward.mean(), reward.std(), np.abs(reward).max(), spread)))

    def evaluate(self, split: str, policy: Act, rivals: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Play, or else estimate. The test adds the policy that made the log."""
        environment = self._log.environment
        episodes = math.ceil(self.hparams[f"{split}_episodes"] * share)

        def score(act: Act | None) -> dict[str, float]:
            if environment is None:
                held_out = self._log.steps, self.spaces(), self._rows[split], self._transitions(self._rows[split])
                settings = self.hparams["estimate_gamma"], derive_seed(self.seed, "estimate")
                return {"estimated_return": estimate(*held_out, act, *settings)}
            if act is None:
                return return_metrics(*self._returns(self._log.split >= 0))
            return environment.play(lambda x, mask: act(x, mask if self.spaces().masked else None), split, episodes)

        if split != "test":
            return Evaluation(score(policy))
        baselines = {name: score(act) for name, act in {"behaviour": None, **rivals}.items()}
        method = f"measured in {environment.id}" if environment else "an estimate, by fitted Q evaluation"
        return Evaluation(score(policy), {"evaluation": method, "baselines": baselines})

    def decide(self, policy: Act) -> pd.DataFrame:
        """The action for each row: its value in the log's own terms, or a column for each of its numbers."""
        spaces = self.spaces()
        if self.path is None:
            observation = self._log.steps.observation
            mask = self._log.steps.mask
        else:
            observation, mask = read_observations(self.path, spaces, self._mask_columns)
        require(mask is not None or not spaces.masked, f"{self.path} has no action masks, as the training log had.")
        action = policy(observation, mask if spaces.masked else None)
        names = np.array(spaces.actions, int if spaces.numbered else object)
        columns = {"action": names[action]} if spaces.discrete else dict(zip(names, action.T, strict=True))
        return pd.DataFrame({"row": np.arange(len(action)), **columns})

    def describe(self) -> dict[str, Any]:
        """Counts, returns and spaces."""
        data = self._log
        steps = self._log.steps
        spaces = self.spaces()
        digest = hashlib.sha256()
        for part in self._transitions(self._rows["train"]):
            digest.update(b"" if part is None else part.numpy().tobytes())
        episodes = np.bincount(data.split[steps.last], minlength=len(SPLITS)).tolist()
        return {
            "source": self.path or f"random play, generated in {self.hparams['env_id'] or 'CartPole-v1'}",
            "generated": self.path is None,
            "fingerprint": digest.hexdigest()[:16],
            "episodes": sum(episodes),
            "steps": len(steps.reward),
            "terminals": int(steps.terminal.sum()),
            "timeouts": int((steps.last & ~steps.terminal).sum()),
            "mean_return": float(steps.reward.sum() / sum(episodes)),
            "state_size": len(spaces.observations),
            "action_type": "discrete" if spaces.discrete else "continuous",
            "actions": spaces.actions,
            "environment": data.environment and data.environment.id,
            "splits": {s: {"episodes": n, "transitions": self.size(s)} for s, n in zip(SPLITS, episodes, strict=True)},
        }

    def introduce(self) -> None:
        """Say what the log holds."""
        facts = self.describe()
        log.info(
            "Data: {source}, {episodes:,} episodes, {steps:,} steps, mean return {mean_return:.1f}".format(**facts)
        )
        log.info("  ends: {terminals:,} terminal, {timeouts:,} by timeout".format(**facts))
        log.info("  transitions: " + ", ".join(f"{split} {self.size(split):,}" for split in SPLITS))
        log.info(f"  observations: {listing(self.spaces().observations, 8)}")
        log.info(f"  {facts['action_type']} actions: {listing(facts['actions'], 8)}")
        if facts["environment"] is None and (self.size("val") or self.size("test")):
            self.warnings.add(ESTIMATE)

    def state_dict(self) -> dict[str, Any]:
        """So that a trained policy reads any later log in the same way."""
        masks = self._mask_columns if self._trained else self._log.columns.get("mask", [])
        return {"spaces": list(self.spaces()), "mask_columns": masks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """See `state_dict`."""
        self._trained = Spaces(*state_dict["spaces"])
        self._mask_columns = state_dict["mask_columns"]
        if "_log" in vars(self) and self._log.spaces != self._trained:
            del self._log
            self._tensors.clear()

    @cached_property
    def _log(self) -> _Log:
        keys = self.hparams
        trained = self._trained
        columns = dict[str, list[str]]()
        if self.path is None:
            self.warnings.add("data.path is not set, so the log is generated by random play.")
            environment = Environment(keys["env_id"] or "CartPole-v1")
            steps = record_random_play(environment, keys["generated_steps"], self.seed)
        else:
            steps, columns = read_steps(keys, trained, self.warnings)
        if lost := int((~steps.usable).sum()):
            self.warnings.add(f"{lost:,} steps end in a timeout without a next observation, and are not learned from.")
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        split = assign_splits(steps.episode, steps.split, fractions, self.seed)
        require(trained or (split == 0).any(), "No episode is left to train on. Lower data.val_fraction or add data.")
        played, space = find_environment(steps, keys["env_id"], self.warnings, use=keys["use_env"])
        spaces = trained or find_spaces(steps, split == 0, space, keys["action_type"], keys["action_range"])
        size = steps.observation.shape[1]
        require(size == len(spaces.observations), f"The policy takes {len(spaces.observations)} numbers, not {size}.")
        return _Log(steps, spaces, encoded_actions(steps, spaces), split, played, columns)

    @cached_property
    def _rows(self) -> dict[str, Array]:
        usable = self._log.steps.usable
        split = self._log.split
        return {name: np.flatnonzero(usable & (split == index)) for index, name in enumerate(SPLITS)}

    def _transitions(self, rows: Array, device: torch.device | None = None) -> Transitions:
        steps = self._log.steps
        after = np.where(steps.terminal[rows, None], steps.observation[rows], steps.next_observation[rows])  # unused
        parts = [steps.observation[rows], self._log.action[rows], steps.reward[rows].astype(np.float32), after]
        parts += [steps.terminal[rows], *([] if steps.mask is None else [steps.mask[rows]])]
        return Transitions(*(torch.from_numpy(part).to(device) for part in parts))

    def _returns(self, chosen: Array) -> tuple[Array, Array]:
        """The return and the length of each episode among some rows."""
        _, episode, lengths = np.unique(self._log.steps.episode[chosen], return_inverse=True, return_counts=True)
        return np.bincount(episode, self._log.steps.reward[chosen]), lengths
