"""The two ways to score a policy on a log: in an environment that fits it, or by an estimate."""

from typing import Any

import torch
from torch import Tensor

from litpolicy.datamodules.offline import Act, Spaces, Transitions
from litpolicy.errors import UsageError, require
from litpolicy.lm.packing import Array
from litpolicy.runtime.messages import Warnings
from litpolicy.tasks.transitions.environment import Environment
from litpolicy.tasks.transitions.fqe import Choices, estimate_return

from .log import Steps


def find_environment(
    steps: Steps, asked: str | None, warnings: Warnings, *, use: bool
) -> tuple[Environment | None, Any]:
    """The environment to play in, if it fits the log, and the action space that is stated anywhere."""
    own = steps.facts.environment
    options = own.options if own and asked and asked.rpartition(":")[2] == own.id else {}
    environment = Environment(asked, options) if asked else own
    if environment is None or not use:
        return None, steps.facts.action_space
    try:
        env = environment.make()
    except UsageError:
        if asked:
            raise
        warnings.add(
            f"The data names {environment.id}, which is not registered. To evaluate in it, install its package "
            f"and set data.env_id to PACKAGE:{environment.id}."
        )
        return None, steps.facts.action_space
    with env:
        observation, mask = environment.observe(env, *env.reset(seed=0))
    mismatch = f"{environment.id} does not match the data:"
    size = steps.observation.shape[1]
    require(len(observation) == size, f"{mismatch} it observes {len(observation)} numbers, and the log {size}.")
    require(mask is not None or steps.mask is None, f"{mismatch} it gives no action_mask, and the log has them.")
    return environment, env.action_space


def estimate(
    steps: Steps, spaces: Spaces, rows: Array, batch: Transitions, policy: Act | None, gamma: float, seed: int
) -> float:
    """Without a policy, that of the log: with actions left out, what is fitted is the value of what was done."""
    starts = rows[steps.first[rows]]

    def act(observations: Array, masks: Array | None, at: Array) -> Tensor:
        if policy is None:
            return torch.zeros(len(at), 1, dtype=torch.int64)
        return spaces.unit(torch.from_numpy(policy(observations, None if masks is None else masks[at])))

    choices = Choices(
        observation=batch.observation,
        action=spaces.unit(batch.action) if policy else act(steps.observation, None, rows),
        reward=batch.reward,
        terminal=batch.terminal,
        next_observation=batch.next_observation,
        next_action=act(batch.next_observation.numpy(), steps.next_mask, rows),
        first_observation=torch.from_numpy(steps.observation[starts]),
        first_action=act(steps.observation[starts], steps.mask, starts),
    )
    count = 1 if policy is None else len(spaces.actions) if spaces.discrete else 0
    return estimate_return(choices, count, gamma, seed)
