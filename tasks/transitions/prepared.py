"""Read, check and split the log that the settings of `TransitionData` describe."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.decisions import Spaces, Transitions
from litpolicy.data.splits import SPLITS, TRAIN, assign_splits
from litpolicy.errors import require
from litpolicy.runtime.machine.memory import available_bytes
from litpolicy.runtime.types import Array

from .environment import GymEnvironment
from .history import StepHistory, with_history
from .log import Log
from .reading.actions import encode_actions, find_spaces, require_allowed, with_action_masks
from .reading.candidate import CandidateActions, encode_candidate
from .reading.environments import find_environment
from .reading.sources import SourceLog, read_log, record_random_play
from .reading.tables.roles import Roles
from .reading.tables.settings import TableSettings
from .reading.time_limits import with_time_limits
from .settings import LogSchema, LogSettings

STATE_COPIES = 6  # of every state and next state: in the log, in the training tensors, and while they are made


@dataclass(frozen=True)
class PreparedLog:
    """A log with its schema and its splits. Its observations are whole states, with any earlier steps."""

    log: Log
    schema: LogSchema
    action: Array  # of each row, encoded
    split: Array  # of each row, as an index into `SPLITS`
    environment: GymEnvironment | None
    roles: Roles  # empty unless the log came from a table
    candidate: CandidateActions | None = None

    @property
    def spaces(self) -> Spaces:
        """The names of the observations and the actions."""
        return self.schema.spaces

    @cached_property
    def rows(self) -> dict[str, Array]:
        """The rows of each split that are transitions."""
        return {name: np.flatnonzero(self.log.is_transition & (self.split == i)) for i, name in enumerate(SPLITS)}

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

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that training reads."""
        digest = hashlib.sha256()
        for part in self.transitions("train"):
            if part is not None:
                digest.update(part.numpy().tobytes())
        if self.log.propensity is not None:
            digest.update(self.log.propensity[self.rows["train"]].tobytes())
        return digest.hexdigest()[:16]


def prepare_log(settings: LogSettings, fractions: dict[str, float], trained: LogSchema | None) -> PreparedLog:
    """Read, check and split a log. With a schema, read it as a trained policy saw its own."""

    def splits_of(log: Log) -> Array:
        return assign_splits(log.group, log.split, fractions, settings.seed)

    log, roles, columns = _read(settings, trained, splits_of)
    split = splits_of(log)
    train = split == TRAIN
    require(trained or train.any(), "No episode is left to train on. Lower data.val_fraction or add data.")

    environment = None
    action_space = log.metadata.action_space
    if settings.use_env:
        environment, action_space = find_environment(log, settings.env_id, settings.file_options.warnings)
    schema = trained
    if schema is None:
        spaces = find_spaces(log, train, action_space, settings.action_type, settings.action_range)
        schema = LogSchema(with_history(spaces, settings.history_length), log.metadata.mask_names or [], columns)
    spaces = schema.spaces
    history = StepHistory(spaces)
    size = log.observation.shape[1]
    require(size == history.size, f"The policy takes {history.size} numbers, not {size}.")
    if log.propensity is not None and not (settings.one_step and spaces.discrete):
        log = replace(log, propensity=None).with_unread(roles["propensity"])
    action = encode_actions(log.action, log.metadata, spaces, log.where)
    log = with_action_masks(log, spaces)
    require_allowed(action, log.mask, log.where)
    if trained is None and spaces.discrete:
        unlogged = np.setdiff1d(np.arange(len(spaces.actions)), action[train & log.is_transition]).tolist()
        schema = replace(schema, spaces=spaces._replace(unlogged=unlogged or None))
    candidate = encode_candidate(log, spaces)
    return PreparedLog(_with_states(log, action, history), schema, action, split, environment, roles, candidate)


def table_settings(
    settings: LogSettings, trained: LogSchema | None, splits_of: Callable[[Log], Array] = attrgetter("split")
) -> TableSettings:
    """Gather what bears on reading a table."""
    has_bounds = settings.action_range and settings.action_type != "discrete"
    return TableSettings(
        time_format=settings.time_format,
        exact_actions=settings.exact_actions,
        exact_categories=settings.exact_categories,
        trust_columns=settings.trust_columns,
        action_type="continuous" if has_bounds else settings.action_type,
        one_step=settings.one_step,
        raw=settings.raw_columns,
        splits_of=splits_of,
        warnings=settings.file_options.warnings,
        columns=trained.raw_columns if trained else [],
        trained=trained.spaces if trained else None,
    )


def _read(settings: LogSettings, trained: LogSchema | None, splits_of: Callable[[Log], Array]) -> SourceLog:
    path = settings.path
    warnings = settings.file_options.warnings
    if path is None:
        warnings.add("data.path is not set, so the log is generated by random play.")
        environment = GymEnvironment(settings.generated_in)
        return SourceLog(record_random_play(environment, settings.generated_steps, settings.seed), {}, [])
    source = read_log(path, settings.file_options, settings.columns, table_settings(settings, trained, splits_of))
    return source._replace(log=with_time_limits(source.log, settings.done_means, path, warnings))


def _with_states(log: Log, action: Array, history: StepHistory) -> Log:
    """Put whole states in place of a log's observations."""
    if history.length == 1:
        return log
    needed = STATE_COPIES * 4 * len(action) * len(history.spaces.observations)
    require(
        needed < available_bytes(torch.device("cpu")),
        f"States of {history.length} steps need about {needed / 1e9:.0f} GB of memory. Lower data.history_length.",
    )
    states = history.states(log.observation, action, log.first)
    return replace(log, observation=states, next_observation=history.advance(states, action, log.next_observation))
