"""A log's splits: their batches, their statistics, and a policy's score on each."""

from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.decisions import (
    ActionParts,
    AllActions,
    Spaces,
    Statistics,
    TrainedPolicy,
    Transitions,
    are_whole_numbers,
)
from litpolicy.data.offline_splits import Holdout, OfflineSplits
from litpolicy.data.splits import SPLITS, TRAIN
from litpolicy.data.trained_rows import RowRecord
from litpolicy.errors import brief, listing, require
from litpolicy.runtime import messages
from litpolicy.runtime.messages import counted
from litpolicy.runtime.types import Array, Json

from .history import StepHistory
from .prepared import PreparedLog, prepare_log, table_settings
from .reading.undecided import read_undecided
from .scoring.episodes import EnvironmentScorer, EpisodeEstimator
from .scoring.one_step import OneStepEstimator
from .settings import LogSchema, LogSettings
from .trained_episodes import record_episodes, without_trained_rows


class LogSplits(OfflineSplits[PreparedLog]):
    """The log that some settings describe, split by whole episodes."""

    def __init__(self, settings: LogSettings, holdout: Holdout, schema: LogSchema | None = None) -> None:
        super().__init__(holdout, schema)
        self.settings = settings
        self._schema = schema
        self._warnings = settings.file_options.warnings
        self._transitions: dict[tuple[str, torch.device], Transitions] = {}
        self._rewards: dict[tuple[str, torch.device], Tensor] = {}

    def read(self) -> PreparedLog:
        """Read the log, and hold out only episodes that were not trained on."""
        prepared = prepare_log(self.settings, self.holdout.fractions, self._schema)
        return without_trained_rows(prepared, self.holdout, self.settings.seed, self._warnings)

    @property
    def schema(self) -> LogSchema:
        """How logs are read: as by the trained policy, if there is one."""
        return self._schema or self.prepared.schema

    def spaces(self) -> Spaces:
        """Name the observations and the actions."""
        return self.schema.spaces

    # The transitions

    def size(self, split: str) -> int:
        """Count a split's transitions."""
        return len(self.prepared.rows[split])

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch, from a copy of the split on the device of the indices."""
        key = split, indices.device
        if key not in self._transitions:
            self._transitions[key] = self.prepared.transitions(*key)
        parts = self._transitions[key]
        return Transitions._make(None if part is None else part.index_select(0, indices) for part in parts)

    @property
    def knows_all_actions(self) -> bool:
        """Whether models estimate what each action would have earned. Continuous actions cannot be listed."""
        return self.settings.one_step and self.spaces().discrete

    def fetch_all_actions(self, split: str, indices: Tensor, *, next_states: bool = True) -> AllActions:
        """Gather a batch with the estimated reward of every action. Nothing follows a row of a one-step log."""
        key = split, indices.device
        if key not in self._rewards:
            rewards = cast(OneStepEstimator, self.scorer).rewards(split)
            self._rewards[key] = torch.tensor(rewards, dtype=torch.float32, device=indices.device)
        batch = self.fetch(split, indices)
        return AllActions(batch.observation, batch.action, self._rewards[key].index_select(0, indices))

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

    def past_inputs(self) -> list[bool]:
        """Flag the numbers in a state that are from earlier steps."""
        spaces = self.spaces()
        size = StepHistory(spaces).size
        return [place >= size for place in range(len(spaces.observations))]

    def record_training_rows(self) -> RowRecord:
        """Record the training episodes."""
        return record_episodes(self.prepared)

    # Running a policy

    @cached_property
    def scorer(self) -> EnvironmentScorer | EpisodeEstimator | OneStepEstimator:
        """What scores a policy: by playing it where that is possible, and else by an estimate."""
        prepared = self.prepared
        if prepared.environment is not None:
            return EnvironmentScorer(prepared, self.settings, prepared.environment)
        return (OneStepEstimator if self.knows_all_actions else EpisodeEstimator)(prepared, self.settings)

    def is_scored(self, split: str) -> bool:
        """Whether a split can be evaluated. An environment needs no held-out episodes."""
        return bool(self.size(split) or self.prepared.environment)

    def decide(self, policy: TrainedPolicy) -> pd.DataFrame:
        """Choose an action for each row: in the log's own terms beside each action's value, or else its numbers."""
        spaces = self.spaces()
        if self.settings.path is None:
            states, mask = self.prepared.log.observation, self.prepared.log.mask
        else:
            states, mask = self._undecided_states(self.settings.path, policy)
        action = policy.act(states, mask)
        columns = _action_columns(spaces, action) | policy.value_columns(states, mask)
        return pd.DataFrame({"row": np.arange(len(action)), **columns})

    def _undecided_states(self, path: str, policy: TrainedPolicy) -> tuple[Array, Array | None]:
        """Read the state of each row of a file, and the actions that it allows."""
        settings = self.settings
        schema = self.schema
        spaces = schema.spaces
        reading = table_settings(settings, schema)
        observation, mask, episodes = read_undecided(
            path, settings.file_options, settings.columns, reading, schema.mask_columns
        )
        require(mask is not None or not spaces.masked, f"{path} has no action masks, as the training log had.")
        mask = mask if spaces.masked else None
        if mask is not None and spaces.parts:
            mask = ActionParts(spaces.parts).allowed(mask)
        if episodes is None:
            return observation, mask
        history = StepHistory(spaces)
        size = observation.shape[1]
        require(size == history.size, f"The policy takes {history.size} numbers, but {path} has {size}.")
        order, first, action = episodes
        if action is not None:
            return history.states(observation[order], action, first)[order.argsort()], mask
        if not first.all():
            self._warnings.add(
                f"{path} has no actions, so each state holds the policy's own earlier choices. If others were taken, "
                "add them as in the training log."
            )
        states = history.states_of_policy(observation[order], None if mask is None else mask[order], first, policy.act)
        return states[order.argsort()], mask

    # Reporting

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
            "source": self.settings.path or f"random play, generated in {self.settings.generated_in}",
            "generated": self.settings.path is None,
            "fingerprint": prepared.fingerprint,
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
        if self.settings.path is None:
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
        """Say what the log holds, and warn of what its estimates cannot show."""
        facts = self.describe()
        roles = self.prepared.roles
        sizes = ", ".join(f"{split} {self.size(split):,}" for split in SPLITS)
        say = messages.log.info
        if self.settings.one_step:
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
        for name in roles.get("id", []):
            say(f"  the rows of one {name} share a split; data.columns.id chooses that column")
        raw_names = [column.name for column in self.schema.raw_columns]
        history = StepHistory(self.spaces())
        say(f"  observations: {listing(raw_names) or listing(history.observation_names, 8)}")
        if history.length > 1:
            say(f"  a state also has {counted(history.length - 1, 'earlier step')}, with the action taken")
        say(f"  {facts['action_type']} actions: {listing(facts['actions'], 8)}")
        for part, choices in (self.spaces().parts or {}).items():
            say(f"    part {brief(part, 40)}: {listing(choices, 8)}")
        if roles.get("candidate"):
            say(f"  the baseline candidate: {listing(roles['candidate'], 8)}")
        for warning in self.scorer.warnings():
            self._warnings.add(warning)

    def schema_after_training(self) -> LogSchema:
        """Return the schema in which only those actions are unlogged that these training rows lack too."""
        spaces = self.spaces()
        if not spaces.unlogged:
            return self.schema
        unlogged = np.setdiff1d(spaces.unlogged, self.prepared.action[self.prepared.rows["train"]]).tolist()
        return replace(self.schema, spaces=spaces._replace(unlogged=unlogged or None))


def _action_columns(spaces: Spaces, action: Array) -> dict[str, Array]:
    """Write encoded actions as a log would: in one column, or in one for each part or number."""
    if not spaces.discrete:
        columns = dict(zip(spaces.actions, action.T, strict=True))
    else:
        parts = ActionParts(spaces.parts or {"action": spaces.actions})
        cells = zip(parts.choices.items(), parts.combinations[action].T, strict=True)
        columns = {part: one.astype(int) if are_whole_numbers(choices) else one for (part, choices), one in cells}
    return {"action_row" if name == "row" else name: column for name, column in columns.items()}  # `row` is taken
