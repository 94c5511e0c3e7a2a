"""The process that compares two LaTeX expressions. It reads a JSON pair from each line, and answers on one.

SymPy may compute for ever, as on 9^9^9^9. Math-Verify's own limit needs the main thread and its alarm, so the
comparison runs here. This file is run as a script, and imports nothing of litpolicy.
"""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

CPU_SECONDS = 2.0  # processor time, so that a busy machine changes no score
MAX_BYTES = 2 << 30


class _Overdue(BaseException):
    """Breaks off a comparison. It is no `Exception`, so that the library does not swallow it."""


def is_equal(gold: str, answer: str) -> bool:
    """Compare two expressions. Only the LaTeX grammar reads them: the library's other parser calls `eval`."""
    from math_verify import LatexExtractionConfig, parse, verify

    latex = [LatexExtractionConfig(boxed_match_priority=0)]
    parsed = [
        parse(rf"\boxed{{{text}}}", latex, extraction_mode="first_match", parsing_timeout=0) for text in (gold, answer)
    ]
    return bool(verify(*parsed, timeout_seconds=0))


def _interrupt(*_: object) -> None:
    raise _Overdue


@contextmanager
def _limited() -> Iterator[None]:
    """Interrupt after `CPU_SECONDS`. If that does not help, the kernel ends the process, even an orphaned one."""
    if sys.platform == "win32":  # the caller's limit on the clock is all there is
        yield
        return
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    signal.setitimer(signal.ITIMER_PROF, 2 * CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    """Answer requests until the input ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the run ends its update first
    is_equal(r"\frac{x}{2} + \sqrt{2}", "(x + 1)^2")  # loads the grammar and SymPy before any time is counted
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    for line in sys.stdin:
        try:
            with _limited():
                equal = is_equal(*json.loads(line))
        except _Overdue:
            equal = False
        print(json.dumps({"equal": equal}), flush=True)


if __name__ == "__main__":
    main()
