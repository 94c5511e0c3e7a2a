"""All that an agent can act on: a run's tools and environments, imported and checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from litpolicy.data.text.layouts.tool_schemas import COLUMN, ToolSchemas
from litpolicy.errors import require
from litpolicy.lm.pictures.messages import PICTURE_COLUMNS, picture_columns, pictures_of
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.rewards.signature import Reward
from litpolicy.rollouts.user_code.importing import Importer
from litpolicy.runtime.time_limits import Worker
from litpolicy.runtime.types import Json

from .environments import ContractError, EnvironmentInstance, EnvironmentPool, by_name
from .tools import find_tools, schemas_of

FAILED_STARTS = 3  # rows, before any has started, that show an environment to be broken


@dataclass(frozen=True)
class AgentSettings:
    """What an episode is played with, and its limits. Each is the key of the same name under `model`."""

    tools: Sequence[object] = ()
    environment_factory: object = None
    environment: object = None
    max_turns: int | None = None
    tool_timeout: float = 60.0
    parallel_tools: bool = True
    max_observation_length: int = 10_000

    def __post_init__(self) -> None:
        require(self.max_turns is None or self.max_turns >= 1, "model.max_turns must be at least 1.")
        require(0 < self.tool_timeout < 1e8, "model.tool_timeout must be above 0 and below 1e8 seconds.")
        require(self.max_observation_length >= 1, "model.max_observation_length must be at least 1.")
        has_both = self.environment is not None and self.environment_factory is not None
        require(not has_both, "Set model.environment or model.environment_factory, not both.")

    @property
    def has_environment(self) -> bool:
        """Whether there is one of either form."""
        return self.environment is not None or self.environment_factory is not None


class World:
    """A run's tools, and a pool for each environment.

    Args:
        settings: Its tools and environments may be the functions and classes themselves, or name them.
        importer: Needed only to share imported files with rewards, or to give a class the tokenizer.
    """

    def __init__(self, settings: AgentSettings, importer: Importer | None = None) -> None:
        importer = importer or Importer()
        self.settings = settings
        self.tools = find_tools(settings.tools, importer)
        self.pools: dict[str | None, EnvironmentPool] = {}
        self._has_started_one = False
        self._failed_starts = 0
        self._lent: dict[int, tuple[EnvironmentPool, EnvironmentInstance]] = {}  # by the id of the user's object
        entries = {"model.environment": settings.environment, "model.environment_factory": settings.environment_factory}
        for key, entry in entries.items():
            if entry is not None:
                self.pools = {
                    name: EnvironmentPool(key, one, importer, self.new_worker) for name, one in by_name(entry).items()
                }
                require(self.pools, f"{key} names no environment.")
        own = {name: pool.tools for name, pool in self.pools.items()} or {None: []}
        self.schemas = ToolSchemas({name: schemas_of([*self.tools.listed, *tools]) for name, tools in own.items()})
        self._picture_columns = self.columns_read() & set(PICTURE_COLUMNS)

    @property
    def is_empty(self) -> bool:
        """Whether there is neither a tool nor an environment, so that nothing follows an answer."""
        return not self.settings.tools and not self.pools

    @property
    def has_tools(self) -> bool:
        """Whether any row's prompt shows tools."""
        return any(self.schemas.by_environment.values())

    def never_starts(self, rows: int, *, has_started: bool) -> bool:
        """Count some rows that were just reset, and tell whether enough have failed before any episode has started."""
        self._has_started_one |= has_started
        self._failed_starts += rows
        return not self._has_started_one and self._failed_starts >= FAILED_STARTS

    def new_worker(self) -> Worker:
        """Make the worker for one episode's calls."""
        return Worker(self.settings.tool_timeout, own_thread=self.settings.parallel_tools)

    def lend(self, pool: EnvironmentPool) -> EnvironmentInstance:
        """Take an instance, which no other episode gets before `take_back`."""
        instance = pool.take()
        _, holder = self._lent.setdefault(id(instance.environment), (pool, instance))
        if holder is not instance and (pool.has_steps or hasattr(pool.kind, "get_reward")):
            raise ContractError(
                f"The environment's factory returns the same {pool.kind.__name__} for several episodes, which would "
                "mix their rewards. Make a new one in each call, or name the class."
            )
        return instance

    def take_back(self, instances: Sequence[EnvironmentInstance]) -> None:
        """Free some instances, once the rewards have seen them."""
        for instance in reversed(instances):
            if id(instance.environment) in self._lent:  # a factory may have given several episodes one object
                pool, holder = self._lent.pop(id(instance.environment))
                pool.give_back(holder)

    def row_for_reset(self, example: Example) -> Json:
        """Return a row's columns without the one that chose its environment, and any pictures that are asked for."""
        columns = {name: cell for name, cell in example.columns.items() if name != COLUMN or None in self.pools}
        pictures = pictures_of(example.asked)
        asked = picture_columns(pictures, self._picture_columns)
        return columns | asked if pictures else asked | columns

    def reads(self, column: str) -> bool:
        """Whether an environment is given a column, or chosen by it."""
        is_the_choice = column == COLUMN and None not in self.schemas.by_environment
        return is_the_choice or any(pool.reset.takes(column) for pool in self.pools.values())

    def columns_read(self) -> frozenset[str]:
        """Name the columns that an environment is chosen by, or may look at."""
        choice = () if None in self.pools else (COLUMN,)
        return frozenset(choice).union(*(pool.columns_read() for pool in self.pools.values()))

    def needed_columns(self) -> set[str]:
        """Name the columns without which an environment cannot be reset."""
        return {name for pool in self.pools.values() for name in pool.reset.needs} - {"seed"}

    def rewards(self) -> list[Reward]:
        """Return one reward for each class of environment that has its own: its steps' sum, or its `get_reward`."""
        kinds = {pool.kind: pool.has_steps for pool in self.pools.values()}
        rewarding = [kind for kind, has_steps in kinds.items() if has_steps or hasattr(kind, "get_reward")]
        return [self._reward_of(kind) for kind in rewarding]

    def _reward_of(self, kind: type) -> Reward:
        def reward(environments: list[object]) -> list[object]:
            return [self._own_reward(one) if type(one) is kind else None for one in environments]

        reward.__name__ = kind.__name__
        return reward

    def _own_reward(self, environment: object) -> object:
        pool, instance = self._lent[id(environment)]
        if pool.has_steps:
            return instance.step_total
        return instance.worker.run(instance.environment.get_reward, math.inf)  # the rewards' limit applies
