"""Tools: their schemas, and what the model is told of a call."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.chat.calls import Call
from litpolicy.rollouts.user_code.guard import safe_account
from litpolicy.rollouts.user_code.importing import Importer, describe, loading
from litpolicy.runtime.storage.redaction import redacted_message
from litpolicy.runtime.time_limits import ExitError, TimeLimitError, Worker
from litpolicy.runtime.types import Json

from .observations import BadPictureError, Observation

Tool = Callable[..., Any]
KEY = "model.tools"
NOT_TOOLS = ("reset", "get_reward")


class InvalidCallError(Exception):
    """Raised by a task's own tool for a call that is wrong. It is counted, but deserves no warning."""


@dataclass(frozen=True)
class ToolResult:
    """What the model is told of a call."""

    observation: Observation
    failed: bool = False
    fault: str | None = None  # for a warning, where the failure may be the tool's and not the model's


@dataclass(frozen=True)
class Toolbox:
    """The tools of `model.tools`.

    Attributes:
        listed: All of them, for their schemas.
        shared: Those that every episode calls: functions, and the methods of instances that the user made.
        makers: For each class, what makes an episode's own instance.
    """

    listed: list[Tool]
    shared: list[Tool]
    makers: list[Callable[[], object]]

    def for_episode(self, worker: Worker) -> list[Tool]:
        """Make an episode's instances, in the worker that will call them, and return all its tools."""
        instances = [worker.construct(make) for make in self.makers]
        return [*self.shared, *(tool for instance in instances for tool in _tools_of(instance))]


def find_tools(entries: Sequence[object], importer: Importer) -> Toolbox:
    """Import each entry. A class stands for its public methods."""
    toolbox = Toolbox([], [], [])
    for entry in entries:
        with loading(KEY, entry):
            target, arguments = importer.resolve(KEY, entry)
            if inspect.isclass(target):
                toolbox.makers.append(instance_maker(KEY, target, arguments, importer))
                found = _tools_of(toolbox.makers[-1]())
            else:
                found = _tools_of(target)
                toolbox.shared.extend(found)
        require(found, f"{KEY}: {describe(entry)} is not a function, or a class with public methods.")
        toolbox.listed.extend(found)
    return toolbox


def instance_maker(key: str, kind: type, arguments: Json, importer: Importer) -> Callable[[], object]:
    """Return what makes instances of a class. Each gets its own lists and mappings, which it may use as its state."""
    importer.constructor(key, kind, arguments)  # which refuses arguments that do not fit
    return lambda: importer.constructor(key, kind, _with_own_containers(arguments))()


def _with_own_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_own_containers(item) for key, item in value.items()}
    return list(map(_with_own_containers, value)) if type(value) is list else value


def _tools_of(target: object) -> list[Tool]:
    return methods_of(target) or ([target] if callable(target) else [])


def methods_of(instance: object) -> list[Tool]:
    """List an instance's public methods. They are looked up on the class, so that no property runs."""
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    return [getattr(instance, name) for name in names if not name.startswith("_") and name not in NOT_TOOLS]


def schemas_of(tools: Sequence[Tool]) -> list[Json]:
    """Describe tools from their type hints and docstrings. One that lacks those is refused."""
    from transformers.utils.chat_template_utils import get_json_schema

    schemas = []
    for tool in tools:
        try:
            schemas.append(get_json_schema(tool))
        except Exception as error:  # of several kinds, among them whatever a type hint raises
            raise UsageError(
                f"The tool {getattr(tool, '__qualname__', describe(tool))} has no schema: {brief(error)}. A tool is a "
                "function with type hints and a docstring that lists each argument under `Args:`. A method that is no "
                "tool starts with an underscore."
            ) from None
    names = [schema["function"]["name"] for schema in schemas]
    repeated = sorted({name for name in names if names.count(name) > 1})
    require(not repeated, f"Two tools have the name {listing(repeated)}.")
    return schemas


def run_call(call: Call, tools: Mapping[str, Tool], worker: Worker) -> ToolResult:
    """Call a tool. Whatever goes wrong is told to the model."""
    tool = tools.get(call.name)
    if tool is None:
        return error_result(f"Tool {brief(call.name, 80)} not found. The tools are: {', '.join(tools)}.")
    try:
        inspect.signature(tool).bind(**call.arguments)
    except TypeError as error:
        return error_result(f"The arguments do not fit {call.name}: {brief(error)}.")
    try:
        result = worker.run(partial(tool, **copy.deepcopy(call.arguments)))  # the history keeps the originals
        read = partial(Observation.of, result)
        return ToolResult(read() if isinstance(result, str) else cast(Observation, worker.run(read)))
    except BadPictureError as error:
        return bad_picture_result(call.name, error)
    except TimeLimitError as error:
        fault = f"The tool {call.name} took longer than model.tool_timeout={worker.seconds:g} seconds."
        return error_result(f"{call.name} was given up: {error}.", fault)
    except InvalidCallError as error:
        return error_result(str(error))
    except UsageError:  # a task's own tool cannot go on, as when its database has gone
        raise
    except Exception as error:
        text = f"{call.name} tried to exit." if isinstance(error, ExitError) else str(error) or type(error).__name__
        return error_result(text, f"The tool {call.name} raised {safe_account(error)}")


def bad_picture_result(tool: str, error: BadPictureError) -> ToolResult:
    """Tell the model, and the user, why a tool's picture cannot be shown."""
    return error_result(str(error), f"The tool {tool} returned what cannot be shown: {safe_account(error)}")


def error_result(text: str, fault: str | None = None) -> ToolResult:
    """Word an error as TRL does, so that a model or a reward that was made for it finds the same."""
    return ToolResult(Observation.of(str({"error": redacted_message(text)})), failed=True, fault=fault)
