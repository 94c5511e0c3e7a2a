"""A log that is checked, split and ready for a policy."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.decisions import Spaces, Transitions
from litpolicy.runtime.types import Array

from .environment import Environment
from .log import Log
from .reading.tables.raw_columns import RawColumn
from .reading.tables.roles import Roles


@dataclass(frozen=True)
class PreparedLog:
    """A log with its spaces and its splits."""

    log: Log
    spaces: Spaces
    action: Array  # of each row, encoded
    split: Array  # of each row, as an index into `SPLITS`
    rows: dict[str, Array]  # those of each split that are transitions
    environment: Environment | None
    roles: Roles  # empty unless the log came from a table
    columns: list[RawColumn]  # empty unless those were raw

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

    def fingerprint(self) -> str:
        """Digest all that training reads."""
        digest = hashlib.sha256()
        for part in self.transitions("train"):
            if part is not None:
                digest.update(part.numpy().tobytes())
        if self.log.propensity is not None:
            digest.update(self.log.propensity[self.rows["train"]].tobytes())
        return digest.hexdigest()[:16]
