"""`compare RUN…`: from the arguments to the printed tables and the page."""

import argparse
import io
import sys
from pathlib import Path
from typing import NoReturn

from litpolicy.errors import UsageError, brief
from litpolicy.runtime.messages import abridged

from .stored_run import find_runs
from .tables import Comparison

CELL_WIDTH = 44


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"compare: {brief(message)}. Use it as: compare RUN RUN [--output page.html]")


def compare(arguments: list[str]) -> None:
    """Print the comparison of the runs that the arguments name, and write its page if they ask for one."""
    parser = _Parser(add_help=False)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--output")
    given = parser.parse_intermixed_args(arguments)
    comparison = Comparison(*find_runs(given.runs))
    lines = [as_text(comparison)]
    if given.output is not None:
        from .page import write_page

        write_page(Path(given.output).expanduser(), comparison)
        lines.append(f"Page: {given.output}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    print("\n\n".join(lines))


def as_text(comparison: Comparison) -> str:
    """Lay out a comparison for a terminal, with one column for each group of runs."""
    header = [_cell(group.label) for group in comparison.groups]
    tables = [
        [[title, *header], *([f"  {_cell(name)}", *map(_cell, cells)] for name, cells in rows.items())]
        for title, rows in comparison.tables.items()
    ]
    widths = [max(map(len, column)) for column in zip(*(row for table in tables for row in table), strict=True)]
    parts = ["\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table) for table in tables]
    notes = [*(f"Note: {notice}" for notice in comparison.notices), *comparison.legend]
    if notes:
        parts.append("\n".join(brief(note, 500) for note in notes))
    return "\n\n".join(parts)


def _cell(text: str) -> str:
    return abridged(text, CELL_WIDTH)
