"""`TransitionData`: anyone's logged decisions."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.datamodules.account import Account
from litpolicy.datamodules.offline import Act, Evaluation, OfflineData, Spaces, Statistics, Transitions
from litpolicy.datamodules.readers.splits import SPLITS, TRAIN, assign_splits
from litpolicy.errors import listing, require
from litpolicy.runtime import messages
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json, Metrics
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.transitions import wording
from litpolicy.tasks.transitions.environment import Environment, return_metrics

from .actions import ActionType, encode_actions, find_spaces
from .log import Log
from .roles import Roles
from .scoring import estimate_on_log, find_environment
from .sources import read_log, read_observations, record_random_play
from .table import TableSettings

DEFAULT_ENVIRONMENT = "CartPole-v1"


@dataclass(frozen=True)
class PreparedLog:
    """A log that is checked, split and ready for a policy."""

    log: Log
    spaces: Spaces
    action: Array  # of each row, encoded
    split: Array  # of each row, as an index into `SPLITS`
    rows: dict[str, Array]  # those of each split that are transitions
    environment: Environment | None
    roles: Roles  # empty unless the log came from a table

    def transitions(self, split: str, device: torch.device | None = None) -> Transitions:
        """Copy all of a split's transitions into tensors."""
        log = self.log
        rows = self.rows[split]

        def tensor(array: Array) -> Tensor:
            return torch.from_numpy(array).to(device)

        # What follows a terminal is never used, and may be NaN, so the state itself stands in for it.
        next_observation = np.where(log.terminal[rows, None], log.observation[rows], log.next_observation[rows])
        return Transitions(
            observation=tensor(log.observation[rows]),
            action=tensor(self.action[rows]),
            reward=tensor(log.reward[rows].astype(np.float32)),
            next_observation=tensor(next_observation),
            terminal=tensor(log.terminal[rows]),
            mask=None if log.mask is None else tensor(log.mask[rows]),
        )


class TransitionData(OfflineData):
    """Logged episodes with discrete or continuous actions.

    Args:
        path: A Minari folder or id; D4RL-style HDF5 or NPZ; a d3rlpy file; or a table with one row for each step or
            episode. Unset: random play, recorded in env_id or else in CartPole-v1.
        env_id: A Gymnasium environment to evaluate in; package:Name-v0 imports the package. Unset: the data's own.
        use_env: False scores by fitted Q evaluation, even where the data names an environment.
        columns: A table's column or columns for a role, where they are not found by name; null for none. The roles
            are episode, step, observation, action, reward, terminal, timeout, done, next_observation, mask and split.
        time_format: A strptime format, where a table's steps are ordered by times.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        action_type: auto takes one column of whole numbers or of words as discrete.
        exact_actions: Words that differ only in case or spacing, such as Bxc3 and bxc3, are different actions.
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
    compared_metrics = wording.COMPARED_METRICS

    def __init__(
        self,
        path: str | None = None,
        *,
        env_id: str | None = None,
        use_env: bool = True,
        columns: dict[str, str | list[str] | None] | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        action_type: ActionType = "auto",
        exact_actions: bool = False,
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
        super().__init__(batch_size, val_fraction, test_fraction, seed, encoding)
        self.remember_arguments()
        self.file_options = replace(self.file_options, decimal=decimal)
        require(val_episodes >= 1, "data.val_episodes must be at least 1.")
        require(test_episodes >= 1, "data.test_episodes must be at least 1.")
        require(generated_steps >= 1, "data.generated_steps must be at least 1.")
        require(0 <= estimate_gamma < 1, "data.estimate_gamma must be at least 0 and below 1.")
        require(action_range is None or action_range[0] < action_range[1], "data.action_range must be [low, high].")
        self.path = path
        self.env_id = env_id
        self.use_env = use_env
        self.columns = columns or {}
        self.time_format = time_format
        self.action_type = action_type
        self.exact_actions = exact_actions
        self.action_range = action_range
        self.val_episodes = val_episodes
        self.test_episodes = test_episodes
        self.estimate_gamma = estimate_gamma
        self.generated_steps = generated_steps
        self._trained_spaces: Spaces | None = None
        self._trained_mask_columns: list[str] = []
        self._on_device: dict[str, Transitions] = {}

    # The transitions

    @cached_property
    def prepared(self) -> PreparedLog:
        """The log, read and split when it is first needed."""
        trained = self._trained_spaces
        log, roles = self._read()
        fractions = {"val": self.val_fraction, "test": self.test_fraction}
        split = assign_splits(log.episode, log.split, fractions, self.seed)
        train = split == TRAIN
        require(trained or train.any(), "No episode is left to train on. Lower data.val_fraction or add data.")

        environment = None
        action_space = log.metadata.action_space
        if self.use_env:
            environment, action_space = find_environment(log, self.env_id, self.warnings)
        spaces = trained or find_spaces(log, train, action_space, self.action_type, self.action_range)
        size = log.observation.shape[1]
        require(size == len(spaces.observations), f"The policy takes {len(spaces.observations)} numbers, not {size}.")
        rows = {name: np.flatnonzero(log.is_transition & (split == index)) for index, name in enumerate(SPLITS)}
        return PreparedLog(log, spaces, encode_actions(log, spaces), split, rows, environment, roles)

    def _read(self) -> tuple[Log, Roles]:
        if self.path is not None:
            settings = TableSettings(self.time_format, self.exact_actions)
            return read_log(self.path, self.file_options, self.columns, settings, self._trained_spaces)
        self.warnings.add("data.path is not set, so the log is generated by random play.")
        environment = Environment(self.env_id or DEFAULT_ENVIRONMENT)
        return record_random_play(environment, self.generated_steps, self.seed), {}

    def size(self, split: str) -> int:
        """Count a split's transitions."""
        return len(self.prepared.rows[split])

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch on the training device."""
        if split not in self._on_device or self._on_device[split].reward.device != self.device:
            self._on_device[split] = self.prepared.transitions(split, self.device)
        indices = indices.to(self.device)
        parts = self._on_device[split]
        return Transitions._make(None if part is None else part.index_select(0, indices) for part in parts)

    def spaces(self) -> Spaces:
        """Return the spaces of the trained policy, or else those of the log."""
        return self._trained_spaces or self.prepared.spaces

    def statistics(self) -> Statistics:
        """Measure the observations and rewards of the training episodes."""
        prepared = self.prepared
        rows = prepared.rows["train"]
        observation = prepared.log.observation[rows]
        reward = prepared.log.reward[rows]
        returns, _ = prepared.log.episode_returns(prepared.split == TRAIN)
        return Statistics(
            mean=torch.tensor(observation.mean(0, dtype=np.float64)),
            std=torch.tensor(observation.std(0, dtype=np.float64)),
            reward_mean=float(reward.mean()),
            reward_std=float(reward.std()),
            reward_max=float(np.abs(reward).max()),
            return_range=float(np.ptp(returns)),
        )

    # Running a policy

    @property
    def monitor(self) -> str:
        """The return, measured where that is possible and else estimated."""
        return "val/return" if self.prepared.environment else "val/estimated_return"

    def is_scored(self, split: str) -> bool:
        """Whether a split can be evaluated. An environment needs no held-out episodes."""
        return bool(self.size(split) or self.prepared.environment)

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Play in the environment, or else estimate. The test adds the baselines and the policy that made the log."""
        if split != "test":
            return Evaluation(self._score(split, policy, share))
        policies = {"behaviour": None, **baselines}
        scores = {name: self._score(split, baseline, share) for name, baseline in policies.items()}
        environment = self.prepared.environment
        method = f"measured in {environment.id}" if environment else "an estimate, by fitted Q evaluation"
        return Evaluation(self._score(split, policy, share), {"evaluation": method, "baselines": scores})

    def _score(self, split: str, policy: Act | None, share: float) -> Metrics:
        """Score a policy, or without one the policy that made the log."""
        prepared = self.prepared
        spaces = self.spaces()
        if prepared.environment is None:
            rows = prepared.rows[split]
            batch = prepared.transitions(split)
            seed = derive_seed(self.seed, "estimate")
            estimate = estimate_on_log(prepared.log, spaces, rows, batch, policy, self.estimate_gamma, seed)
            return {"estimated_return": estimate}
        if policy is None:
            return return_metrics(*prepared.log.episode_returns(slice(None)))

        def player(observations: Array, masks: Array | None) -> Array:
            actions: Array = policy(observations, masks if spaces.masked else None)
            return actions

        episodes = self.test_episodes if split == "test" else self.val_episodes
        return prepared.environment.play(player, split, math.ceil(episodes * share))

    def decide(self, policy: Act) -> pd.DataFrame:
        """Choose an action for each row: its value in the log's own terms, or a column for each of its numbers."""
        spaces = self.spaces()
        if self.path is None:
            observation = self.prepared.log.observation
            mask = self.prepared.log.mask
        else:
            observation, mask = read_observations(self.path, self.file_options, spaces, self._trained_mask_columns)
        require(mask is not None or not spaces.masked, f"{self.path} has no action masks, as the training log had.")
        action = policy(observation, mask if spaces.masked else None)
        names = np.array(spaces.actions, int if spaces.numbered else object)
        columns = {"action": names[action]} if spaces.discrete else dict(zip(names, action.T, strict=True))
        return pd.DataFrame({"row": np.arange(len(action)), **columns})

    # Reporting

    def headline(self, outcome: Outcome) -> str:
        """Compare the policy's return with that of the log."""
        return wording.headline(outcome) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """Say whether the test's score is measured or estimated."""
        return wording.remarks(outcome)

    def describe(self) -> Json:
        """Return the counts, returns and spaces for the report."""
        prepared = self.prepared
        log = prepared.log
        spaces = self.spaces()
        digest = hashlib.sha256()
        for part in prepared.transitions("train"):
            if part is not None:
                digest.update(part.numpy().tobytes())
        episodes = np.bincount(prepared.split[log.last], minlength=len(SPLITS)).tolist()
        splits = {
            split: {"episodes": count, "transitions": self.size(split)}
            for split, count in zip(SPLITS, episodes, strict=True)
        }
        return {
            "source": self.path or f"random play, generated in {self.env_id or DEFAULT_ENVIRONMENT}",
            "generated": self.path is None,
            "fingerprint": digest.hexdigest()[:16],
            "episodes": sum(episodes),
            "steps": len(log.reward),
            "terminals": int(log.terminal.sum()),
            "timeouts": int((log.last & ~log.terminal).sum()),
            "mean_return": float(log.reward.sum() / sum(episodes)),
            "state_size": len(spaces.observations),
            "action_type": "discrete" if spaces.discrete else "continuous",
            "actions": spaces.actions,
            "environment": prepared.environment.id if prepared.environment else None,
            "splits": splits,
        }

    def account(self) -> Account | None:
        """Tell what became of the log's steps. Random play is not input, and has no account."""
        if self.path is None:
            return None
        log = self.prepared.log
        remedy = (
            "Add that state as a last row without an action, or name it with data.columns.next_observation; if "
            "those episodes really ended, name their flag with data.columns.terminal."
        )
        cut_short = log.entry(~log.is_transition, "they end in a timeout without a next observation", remedy)
        used = log.account.used + sum(self.size(split) for split in SPLITS)
        return replace(log.account, used=used, dropped=[*log.account.dropped, cut_short])

    def introduce(self) -> None:
        """Say what the log holds."""
        facts = self.describe()
        sizes = ", ".join(f"{split} {self.size(split):,}" for split in SPLITS)
        say = messages.log.info
        say(
            f"Data: {facts['source']}, {facts['episodes']:,} episodes, {facts['steps']:,} steps, "
            f"mean return {facts['mean_return']:.1f}"
        )
        say(f"  ends: {facts['terminals']:,} terminal, {facts['timeouts']:,} by timeout")
        say(f"  transitions: {sizes}")
        say(f"  observations: {listing(self.spaces().observations, 8)}")
        say(f"  {facts['action_type']} actions: {listing(facts['actions'], 8)}")
        if facts["environment"] is None and (self.size("val") or self.size("test")):
            self.warnings.add(wording.ESTIMATE_WARNING)

    # Checkpoints

    def state_dict(self) -> Json:
        """Store the spaces and mask columns, so that a trained policy reads any later log in the same way."""
        masks = self._trained_mask_columns if self._trained_spaces else self.prepared.roles.get("mask", [])
        return {"spaces": list(self.spaces()), "mask_columns": masks}

    def load_state_dict(self, state_dict: Json) -> None:
        """Adopt a trained policy's way of reading logs, and forget whatever was read in another way."""
        self._trained_spaces = Spaces(*state_dict["spaces"])
        self._trained_mask_columns = state_dict["mask_columns"]
        if "prepared" in vars(self) and self.prepared.spaces != self._trained_spaces:
            del self.prepared
            self._on_device.clear()
