"""Keep the engines of all processes on the same fast paths."""

from collections.abc import Sequence

from litpolicy.lm.engine import Engine
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.messages import Warnings


def agree_on_fast_paths(engines: Sequence[Engine], warnings: Warnings, processes: int) -> None:
    """Close on every process what any of them has closed, with one warning. All must call this together.

    The processes share their other warnings too, since the report is the main one's.
    """
    own = [engine.disabled for engine in engines], list(warnings)
    shares = all_gather(own, processes)
    for closed, _ in reversed(shares):  # so that the lowest rank's words stay
        for engine, paths in zip(engines, closed, strict=True):
            for path, warning in list(paths.items()):
                engine.disable_as(path, warning)
    for _, heard in shares:
        for warning in heard:
            warnings.add(warning)
    closings = {path: warning for engine in reversed(engines) for path, warning in engine.disabled.items()}
    for warning in closings.values():
        warnings.add(warning)
