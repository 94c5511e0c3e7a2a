"""`TransitionData`: anyone's logged decisions."""

import math
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.decisions import Act, AllActions, Batch, Evaluation, Spaces, Statistics, Transitions
from litpolicy.data.readers.sources import require_one_path
from litpolicy.data.splits import SPLITS, TRAIN, assign_splits
from litpolicy.data.trained_rows import RowRecord
from litpolicy.errors import listing, require
from litpolicy.runtime import messages
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Array, Json, Metrics
from litpolicy.tasks.outcome import Outcome
from litpolicy.tasks.transitions import wording
from litpolicy.tasks.transitions.environment import Environment, return_metrics
from litpolicy.tasks.transitions.estimators import EpisodeEstimator, OneStepEstimator
from litpolicy.tasks.transitions.finding_environments import find_environment
from litpolicy.tasks.transitions.log import Log
from litpolicy.tasks.transitions.prepared import PreparedLog
from litpolicy.tasks.transitions.reading.actions import ActionType, encode_actions, find_spaces
from litpolicy.tasks.transitions.reading.sources import Source, read_log, read_observations, record_random_play
from litpolicy.tasks.transitions.reading.tables.raw_columns import RawColumn, columns_as_json, stored_columns
from litpolicy.tasks.transitions.reading.tables.settings import TableSettings
from litpolicy.tasks.transitions.reading.time_limits import DoneMeans, with_time_limits
from litpolicy.tasks.transitions.recognition import record_episodes, without_trained_rows

from .offline import OfflineData

DEFAULT_ENVIRONMENT = "CartPole-v1"


class TransitionData(OfflineData):
    """Logged episodes with discrete or continuous actions.

    Args:
        path: A Minari folder or id; D4RL-style HDF5 or NPZ; a d3rlpy file; or a table with one row for each step or
            episode. Unset: random play, recorded in env_id or else in CartPole-v1.
        one_step: Each row of a table is a whole episode, such as an offer and its result. It implies raw_columns.
        raw_columns: A table's observations may have categories and blanks. Identifiers and times are left out.
        env_id: A Gymnasium environment to evaluate in; package:Name-v0 imports the package. Unset: the data's own.
        use_env: False scores by fitted Q evaluation, even where the data names an environment.
        columns: A table's column or columns for a role, where they are not found by name; null for none. The roles
            are episode, step, observation, action, reward, terminal, timeout, done, next_observation, mask, split,
            propensity, outcome and id.
        time_format: A strptime format, where a table's steps are ordered by times.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        action_type: auto takes one column of whole numbers or of words as discrete.
        exact_actions: Words that differ only in case or spacing, such as Bxc3 and bxc3, are different actions.
        exact_categories: The same for the categories of raw columns, such as the genotypes AA and Aa.
        trust_columns: In a one-step log, vouch that all observations were known before the decision and that the
            propensities are right, so that the run does not ask.
        done_means: What ends an episode in a log whose only flag is done. auto is terminal, but a timeout where the
            episodes' lengths show a time limit.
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
        one_step: bool = False,
        raw_columns: bool = False,
        env_id: str | None = None,
        use_env: bool = True,
        columns: dict[str, str | list[str] | None] | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        action_type: ActionType = "auto",
        exact_actions: bool = False,
        exact_categories: bool = False,
        trust_columns: bool = False,
        done_means: DoneMeans = "auto",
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
        require_one_path(path)
        super().__init__(batch_size, val_fraction, test_fraction, seed, encoding)
        self.remember_arguments()
        self.file_options = replace(self.file_options, decimal=decimal)
        require(val_episodes >= 1, "data.val_episodes must be at least 1.")
        require(test_episodes >= 1, "data.test_episodes must be at least 1.")
        require(generated_steps >= 1, "data.generated_steps must be at least 1.")
        require(0 <= estimate_gamma < 1, "data.estimate_gamma must be at least 0 and below 1.")
        require(action_range is None or action_range[0] < action_range[1], "data.action_range must be [low, high].")
        is_raw = one_step or raw_columns
        require(path is not None or not is_raw, "data.one_step and data.raw_columns need a table in data.path.")
        require(env_id is None or not is_raw, "An environment gives no raw columns. Unset data.env_id.")
        self.path = path
        self.one_step = one_step
        self.raw_columns = is_raw
        self.env_id = env_id
        self.use_env = use_env
        self.columns = columns or {}
        self.time_format = time_format
        self.action_type = action_type
        self.exact_actions = exact_actions
        self.exact_categories = exact_categories
        self.trust_columns = trust_columns
        self.done_means = done_means
        self.action_range = action_range
        self.val_episodes = val_episodes
        self.test_episodes = test_episodes
        self.estimate_gamma = estimate_gamma
        self.generated_steps = generated_steps
        self._trained_spaces: Spaces | None = None
        self._trained_mask_columns: list[str] = []
        self._trained_columns: list[RawColumn] = []
        self._on_device: dict[str, Transitions] = {}
        self._rewards_on_device: dict[str, Tensor] = {}

    # The transitions

    @cached_property
    def prepared(self) -> PreparedLog:
        """The log, read and split when it is first needed."""
        trained = self._trained_spaces
        log, roles, columns = self._read()
        split = self._splits_of(log)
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
        if log.propensity is not None and not (self.one_step and spaces.discrete):
            log = replace(log, propensity=None).with_unread(roles["propensity"])
        prepared = PreparedLog(log, spaces, encode_actions(log, spaces), split, rows, environment, roles, columns)
        return without_trained_rows(prepared, self.trained_rows, self.fractions, self.seed, self.warnings)

    def split_anew(self) -> None:
        """Forget the splits, if the file is named after one: they then depend on the command."""
        if self.named_split in ("val", "test"):
            self.forget_splits()

    def forget_splits(self) -> None:
        """Have the log read and split again when it is next needed."""
        vars(self).pop("prepared", None)
        vars(self).pop("_estimator", None)
        self._on_device.clear()
        self._rewards_on_device.clear()

    def record_training_rows(self) -> RowRecord:
        """Record the training episodes."""
        return record_episodes(self.prepared)

    def _splits_of(self, log: Log) -> Array:
        return assign_splits(log.group, log.split, self.fractions, self.seed)

    def _read(self) -> Source:
        if self.path is not None:
            settings = TableSettings(
                time_format=self.time_format,
                exact_actions=self.exact_actions,
                exact_categories=self.exact_categories,
                trust_columns=self.trust_columns,
                action_type="continuous" if self.action_range and self.action_type == "auto" else self.action_type,
                one_step=self.one_step,
                raw=self.raw_columns,
                splits_of=self._splits_of,
                warnings=self.warnings,
                columns=self._trained_columns,
            )
            source = read_log(self.path, self.file_options, self.columns, settings, self._trained_spaces)
            return source._replace(log=with_time_limits(source.log, self.done_means, self.path, self.warnings))
        self.warnings.add("data.path is not set, so the log is generated by random play.")
        environment = Environment(self.env_id or DEFAULT_ENVIRONMENT)
        return Source(record_random_play(environment, self.generated_steps, self.seed), {}, [])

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

    @property
    def knows_all_actions(self) -> bool:
        """Whether models estimate what each discrete action would have earned. Asking this reads no file."""
        return self.one_step

    def batch(self, split: str, indices: Tensor) -> Batch:
        """Gather a batch to learn from. Continuous actions cannot be listed, so theirs has only the logged ones."""
        return super().batch(split, indices) if self.spaces().discrete else self.fetch(split, indices)

    def fetch_all_actions(self, split: str, indices: Tensor) -> AllActions:
        """Gather a batch with the estimated reward of every action."""
        if split not in self._rewards_on_device or self._rewards_on_device[split].device != self.device:
            rewards = cast(OneStepEstimator, self._estimator).rewards(split)
            self._rewards_on_device[split] = torch.tensor(rewards, dtype=torch.float32, device=self.device)
        batch = self.fetch(split, indices)
        reward = self._rewards_on_device[split].index_select(0, indices.to(self.device))
        return AllActions(batch.observation, batch.action, reward)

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
        return "val/return" if self.prepared.environment else self._estimator.monitor

    def is_scored(self, split: str) -> bool:
        """Whether a split can be evaluated. An environment needs no held-out episodes."""
        return bool(self.size(split) or self.prepared.environment)

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Play in the environment, or else estimate. The test adds the baselines and the policy that made the log."""
        environment = self.prepared.environment
        if environment is None:
            return self._estimator.evaluate(split, policy, baselines)
        if split != "test":
            return Evaluation(self._play(environment, split, policy, share))
        scores = {"behaviour": return_metrics(*self.prepared.log.episode_returns(slice(None)))}
        scores |= {name: self._play(environment, split, baseline, share) for name, baseline in baselines.items()}
        findings = {"evaluation": f"measured in {environment.id}", "baselines": scores}
        return Evaluation(self._play(environment, split, policy, share), findings)

    @cached_property
    def _estimator(self) -> EpisodeEstimator | OneStepEstimator:
        seed = derive_seed(self.seed, "estimate")
        if self.one_step and self.spaces().discrete:
            return OneStepEstimator(self.prepared, seed)
        return EpisodeEstimator(self.prepared, 0.0 if self.one_step else self.estimate_gamma, seed)

    def _play(self, environment: Environment, split: str, policy: Act, share: float) -> Metrics:
        is_masked = self.spaces().masked

        def player(observations: Array, masks: Array | None) -> Array:
            actions: Array = policy(observations, masks if is_masked else None)
            return actions

        episodes = self.test_episodes if split == "test" else self.val_episodes
        return environment.play(player, split, math.ceil(episodes * share))

    def decide(self, policy: Act) -> pd.DataFrame:
        """Choose an action for each row: its value in the log's own terms, or a column for each of its numbers."""
        spaces = self.spaces()
        if self.path is None:
            observation = self.prepared.log.observation
            mask = self.prepared.log.mask
        else:
            observation, mask = read_observations(self.path, self.file_options, spaces, *self._read_columns())
        require(mask is not None or not spaces.masked, f"{self.path} has no action masks, as the training log had.")
        action = policy(observation, mask if spaces.masked else None)
        are_numbers = spaces.numbered and all(str(int(name)) == name for name in spaces.actions)
        names = np.array(spaces.actions, int if are_numbers else object)
        columns = {"action": names[action]} if spaces.discrete else dict(zip(names, action.T, strict=True))
        return pd.DataFrame({"row": np.arange(len(action)), **columns})

    # Reporting

    def headline(self, outcome: Outcome) -> str:
        """Compare the policy's return with that of the log."""
        return wording.headline(outcome, one_step=self.one_step) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """Say whether the test's score is measured or estimated."""
        return wording.remarks(outcome)

    def describe(self) -> Json:
        """Return the counts, returns and spaces for the report."""
        prepared = self.prepared
        log = prepared.log
        spaces = self.spaces()
        episodes = np.bincount(prepared.split[log.last], minlength=len(SPLITS)).tolist()
        splits = {
            split: {"episodes": count, "transitions": self.size(split)}
            for split, count in zip(SPLITS, episodes, strict=True)
        }
        return {
            "source": self.path or f"random play, generated in {self.env_id or DEFAULT_ENVIRONMENT}",
            "generated": self.path is None,
            "fingerprint": prepared.fingerprint(),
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
        if self.one_step:
            roles = self.prepared.roles
            shown = [role for role in ("action", "reward", "propensity") if roles[role]]
            say(f"Data: {facts['source']}, {facts['steps']:,} decisions, mean reward {facts['mean_return']:.4g}")
            say("  " + "; ".join(f"{role} from {listing(roles[role])}" for role in shown))
        else:
            say(
                f"Data: {facts['source']}, {facts['episodes']:,} episodes, {facts['steps']:,} steps, "
                f"mean return {facts['mean_return']:.1f}"
            )
            say(f"  ends: {facts['terminals']:,} terminal, {facts['timeouts']:,} by timeout")
        say(f"  transitions: {sizes}")
        for name in self.prepared.roles.get("id", []):
            say(f"  the rows of one {name} share a split; data.columns.id chooses that column")
        raw_names = [column.name for column in self.prepared.columns]
        say(f"  observations: {listing(raw_names) or listing(self.spaces().observations, 8)}")
        say(f"  {facts['action_type']} actions: {listing(facts['actions'], 8)}")
        if facts["environment"] is None:
            for warning in self._estimator.warnings():
                self.warnings.add(warning)

    # Checkpoints

    def _read_columns(self) -> tuple[list[str], list[RawColumn]]:
        """Return the mask columns and the raw columns of the trained policy, or else those of the log."""
        if self._trained_spaces:
            return self._trained_mask_columns, self._trained_columns
        return self.prepared.roles.get("mask", []), self.prepared.columns

    def state_dict(self) -> Json:
        """Store the spaces and the columns, so that a trained policy reads any later log in the same way."""
        masks, columns = self._read_columns()
        return {"spaces": list(self.spaces()), "mask_columns": masks, "raw_columns": columns_as_json(columns)}

    def load_state_dict(self, state_dict: Json) -> None:
        """Adopt a trained policy's way of reading logs, and forget whatever was read in another way."""
        self._trained_spaces = Spaces(*state_dict["spaces"])
        self._trained_mask_columns = state_dict["mask_columns"]
        self._trained_columns = stored_columns(state_dict)
        require(
            bool(self._trained_columns) == self.raw_columns,
            "data.one_step and data.raw_columns must be as the policy was trained with them.",
        )
        trained = self._trained_spaces, self._trained_columns
        if "prepared" in vars(self) and (self.prepared.spaces, self.prepared.columns) != trained:
            self.forget_splits()
