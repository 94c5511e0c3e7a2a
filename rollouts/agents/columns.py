"""Which of a row's columns its environment reads."""

import inspect
from collections.abc import Iterator
from types import CodeType

from litpolicy.data.text.tool_schemas import COLUMN

from .world import World


def columns_read(world: World) -> frozenset[str]:
    """Name the arguments of each `reset`. For one that takes `**row`, add every string in its class's code."""
    names = set() if None in world.pools else {COLUMN}
    for pool in world.pools.values():
        for parameter in inspect.signature(pool.reset.function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                for _, method in inspect.getmembers(pool.kind, inspect.isfunction):
                    names.update(_strings_in(inspect.unwrap(method).__code__))
            else:
                names.add(parameter.name)
    return frozenset(names)


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _strings_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _strings_in(part)
