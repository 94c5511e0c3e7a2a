"""Keep `--output` from replacing anything but what such a command wrote.

A table cannot carry a mark of its own, so its checksum is left beside it, in a hidden file.
"""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from litpolicy.errors import require
from litpolicy.runtime.storage.formats import checksum

from .folder import is_a_runs_config

PREDICTIONS = "predictions.jsonl"  # in a run's folder, where no --output is given
ANOTHER = "Name another file with --output."


def paths_within(value: object) -> list[str]:
    """List the paths in a DataModule's arguments, or in the value of its `path`."""
    if isinstance(value, dict):
        return paths_within(value.get("path"))
    if isinstance(value, list | tuple):
        return [path for entry in value for path in paths_within(entry)]
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else []


def require_free(output: Path, inputs: Iterable[str]) -> None:
    """Refuse an output that is an input, or that would replace a file of the user's."""
    require(not output.is_dir(), f"output: {output} is a folder. Name a file.")
    for path in inputs:
        require(
            not _reads(Path(path).expanduser(), output),
            f"output: {output} is the input, or lies within it: data.path is {path}. {ANOTHER}",
        )
    if not output.exists():
        return
    if _receipt(output).is_file():
        is_ours = _receipt(output).read_text("utf-8", errors="replace") == _summary(output)
    else:
        is_ours = output.name == PREDICTIONS and is_a_runs_config(output.with_name("config.yaml"))
    require(
        is_ours,
        f"output: {output} exists, and is not a file as predict, validate or test wrote it. Delete it first, or name "
        "another file with --output.",
    )


def leave_receipt(output: Path) -> None:
    """Record that an output is ours for as long as nobody changes it."""
    _receipt(output).write_text(_summary(output), "utf-8")


def _receipt(output: Path) -> Path:
    return output.with_name(f".{output.name}.litpolicy")


def _summary(output: Path) -> str:
    return f"{output.stat().st_size} bytes, CRC-32 {checksum(output):08x}\n"


def _reads(path: Path, file: Path) -> bool:
    """Whether a file, a folder or a glob takes in a file."""
    if path.is_file():
        return file.exists() and path.samefile(file)
    if path.is_dir():
        return (file.parent.resolve() / file.name).is_relative_to(path.resolve())
    return file.exists() and any(
        file.samefile(name) for name in glob.glob(str(path), recursive=True) if os.path.exists(name)
    )
