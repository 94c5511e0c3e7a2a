"""The tools that each row's prompt shows."""

from dataclasses import dataclass, replace

from litpolicy.errors import listing, require
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Json

COLUMN = "environment"  # which chooses among several


@dataclass(frozen=True)
class ToolSchemas:
    """The tools that a row's prompt shows. It holds no code, so that it can go to other processes."""

    by_environment: dict[str | None, list[Json]]

    def environment_of(self, example: Example) -> str | None:
        """Name a row's environment, or return None where there is no choice."""
        if None in self.by_environment:
            return None
        name = example.columns.get(COLUMN)
        require(
            str(name) in self.by_environment,
            f"a row's `{COLUMN}` column must be one of {listing(self.by_environment)}, but it is {listing([name])}.",
        )
        return str(name)

    def shown_in(self, example: Example) -> Example:
        """Give a row the tools that it can call, in place of any that it lists."""
        tools = self.by_environment[self.environment_of(example)]
        require(
            not tools or isinstance(example.prompt, list),
            "tools need a chat, and this prompt is a string. To make it a chat, name its column with "
            "data.columns.instruction.",
        )
        return replace(example, tools=tools) if tools else example
