"""What a reward is given, and what it must return."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any, TypeVar

from litpolicy.errors import UsageError, brief, require

Reward = Callable[..., Any]
Function = TypeVar("Function", bound=Reward)
GIVEN = (
    "prompts",
    "completions",
    "final_answers",
    "reasonings",
    "prompt_ids",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
    "mark_ungraded",
)
MAX_REWARD = 1e18  # its square is still finite in fp32


def completion_text(completion: Any) -> str:
    """Return the text of a completion: a string as it is, or the content of a chat's last message."""
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def answer_texts(completions: Sequence[Any], final_answers: Sequence[str] | None) -> list[str]:
    """Return the final answers, or for a caller that gives only completions, their texts."""
    return list(map(completion_text, completions) if final_answers is None else final_answers)


def strings_in(constant: object) -> Iterator[str]:
    """Yield the strings that are written in some code."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from strings_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from strings_in(part)


def needs_one_of(*columns: str) -> Callable[[Function], Function]:
    """Mark a reward whose columns are each optional, so that data without any of them is refused."""

    def mark(function: Function) -> Function:
        vars(function)["litpolicy_needs_one_of"] = set(columns)
        return function

    return mark


@dataclass(frozen=True)
class NamedReward:
    """A reward, with the name that it is logged by and its weight in the total."""

    name: str
    function: Reward
    weight: float = 1.0
    folder: str | None = None  # the working folder that its import chose, which its calls get too

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @property
    def is_async(self) -> bool:
        """Whether calling it gives a coroutine."""
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    @property
    def is_a_grader(self) -> bool:
        """Whether it tells its own failures from the answer's. Then whatever it raises is its own too."""
        return self.names("mark_ungraded")

    @property
    def needs(self) -> set[str]:
        """The data columns that it cannot be called without."""
        needed = set()
        for parameter in self._parameters:
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and parameter.name not in GIVEN:
                needed.add(parameter.name)
        return needed

    @property
    def alternatives(self) -> set[str]:
        """The data columns of which it needs at least one, if it says so."""
        return set(getattr(self.function, "litpolicy_needs_one_of", ()))

    def names(self, name: str) -> bool:
        """Whether it has a parameter of that very name."""
        return any(parameter.name == name for parameter in self._parameters)

    def takes(self, name: str) -> bool:
        """Whether it can be given a keyword."""
        return self.names(name) or any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters)

    def asks_for(self, name: str) -> bool:
        """Whether it has a parameter of that name, or takes any keyword and has the name as a string in its code."""
        function = inspect.unwrap(getattr(self.function, "func", self.function))  # within a partial or a decorator
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return self.names(name) or (self.takes(name) and name in strings_in(code))

    def keywords(self, offered: Mapping[str, object], rows: int) -> dict[str, object]:
        """Select what it takes of all that is offered. A needed column that these rows lack is None for each."""
        keywords: dict[str, object] = {name: [None] * rows for name in self.needs}
        keywords.update({name: value for name, value in offered.items() if self.takes(name)})
        return keywords

    def checked(self, returned: object, rows: int) -> list[float | None]:
        """Require one finite number or None for each completion, and return them."""
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        wanted = f"The reward {self.name} must return one number or None for each of the {rows} completions"
        if not isinstance(values, list | tuple):
            raise UsageError(f"{wanted}, but it returned {brief(repr(returned), 60)}.")
        require(len(values) == rows, f"{wanted}, but it returned {len(values)}.")
        numbers: list[float | None] = []
        for value in values:
            try:
                number = math.nan if value is None or isinstance(value, str | bytes) else float(value)
            except (TypeError, ValueError, OverflowError, RuntimeError):
                number = math.nan
            if value is not None and not abs(number) <= MAX_REWARD:
                raise UsageError(
                    f"{wanted}, but one is {brief(repr(value), 60)}. Where it does not apply, return None."
                )
            numbers.append(None if value is None else number)
        return numbers
