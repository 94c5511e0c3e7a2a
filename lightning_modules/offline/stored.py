"""The part of a checkpoint that is an offline algorithm's own."""

from pathlib import Path

from litpolicy.lightning_modules.core.checkpoints.files import BEST, LAST, AtomicIO, read_checkpoint

KEY = "iql"  # part of the stored format, for every offline algorithm


def mark_withheld(folder: Path, is_withheld: bool) -> None:
    """Write into a run's checkpoints whether its test, which came after them, has held the policy back."""
    for file in (folder / name for name in (BEST, LAST)):
        if file.is_file():
            checkpoint = read_checkpoint(file)
            if checkpoint[KEY]["is_withheld"] != is_withheld:
                checkpoint[KEY]["is_withheld"] = is_withheld
                AtomicIO().save_checkpoint(checkpoint, file)
