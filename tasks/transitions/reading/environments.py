"""Find an environment that fits a log, to score policies in."""

from typing import TYPE_CHECKING

from litpolicy.errors import UsageError, require
from litpolicy.runtime.messages import Warnings
from litpolicy.tasks.transitions.environment import GymEnvironment
from litpolicy.tasks.transitions.log import Log, LogMetadata

if TYPE_CHECKING:
    from litpolicy.tasks.transitions.observations import Space

LONG_EPISODE = 100_000  # steps


def find_environment(log: Log, env_id: str | None, warnings: Warnings) -> tuple[GymEnvironment | None, "Space | None"]:
    """Find the environment to play in and check that it fits the log. Return it with the action space.

    Without an environment, the action space is the one that the file states, if any.
    """
    environment = _named_environment(log.metadata, env_id) if env_id else log.metadata.environment
    if environment is None:
        return None, log.metadata.action_space
    try:
        env = environment.make()
    except UsageError:
        if env_id:
            raise
        warnings.add(
            f"The data names {environment.id}, which is not registered. To evaluate in it, install its package "
            f"and set data.env_id to PACKAGE:{environment.id}."
        )
        return None, log.metadata.action_space
    with env:
        observation, mask = environment.reset(env, seed=0)
    mismatch = f"{environment.id} does not match the data:"
    size = log.observation.shape[1]
    require(len(observation) == size, f"{mismatch} it observes {len(observation)} numbers, and the log {size}.")
    require(mask is not None or log.mask is None, f"{mismatch} it gives no action_mask, and the log has them.")
    if log.metadata.collected_in and not env_id:
        warnings.add(
            "The policy is scored in the data's evaluation environment. The log's own return was earned in the one "
            "that it was collected in, and may not compare."
        )
    steps = environment.options.get("max_episode_steps") or 0
    if steps > LONG_EPISODE:
        warnings.add(
            f"An episode in {environment.id} may take {steps:,} steps, so evaluating may take very long. Name another "
            "with data.env_id, or set data.use_env to false."
        )
    return environment, env.action_space


def _named_environment(metadata: LogMetadata, env_id: str) -> GymEnvironment:
    """Return the environment of `data.env_id`. One that the log names, perhaps without its package, has its options."""
    for own in (metadata.environment, metadata.collected_in):
        if own is not None and env_id.rpartition(":")[2] == own.id:
            return GymEnvironment(env_id, own.options)
    return GymEnvironment(env_id)
