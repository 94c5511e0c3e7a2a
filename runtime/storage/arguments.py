"""The arguments that an object was made with, for reports and cache keys."""

import inspect

from litpolicy.runtime.types import Json


def constructor_arguments(instance: object) -> Json:
    """Collect the named arguments of each `__init__` of an object that has not yet returned.

    Where a subclass passes another value up than it was given, the one that it was given is returned.
    """
    arguments: Json = {}
    frame = inspect.currentframe()
    while frame is not None:
        names, _, keywords, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is instance:
            arguments.update({name: values[name] for name in names[1:] if name in values})
            if keywords is not None:
                arguments.update(values.get(keywords, {}))
        frame = frame.f_back
    return arguments
