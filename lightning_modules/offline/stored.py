"""The part of a checkpoint that is an offline algorithm's own."""

from dataclasses import dataclass, replace
from pathlib import Path

from litpolicy.data.decisions import Spaces
from litpolicy.data.trained_rows import TrainedRows
from litpolicy.lightning_modules.core.checkpoints.files import BEST, LAST, AtomicIO, read_checkpoint
from litpolicy.runtime.types import Checkpoint, Metrics

KEY = "iql"  # part of the stored format, for every offline algorithm


@dataclass(frozen=True)
class OfflineState:
    """What goes with an offline algorithm's weights.

    Attributes:
        spaces: What the networks were sized by.
        rewards: The statistics that rewards are normalised by.
        trained_rows: What the weights were trained on.
        is_withheld: Whether the data's default action stands in for a policy that has shown no gain.
    """

    spaces: Spaces
    rewards: Metrics
    trained_rows: TrainedRows
    is_withheld: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "OfflineState":
        """Read it from a checkpoint."""
        stored = checkpoint[KEY]
        rows = TrainedRows(**stored["trained_rows"])
        return cls(Spaces(*stored["spaces"]), stored["rewards"], rows, stored["is_withheld"])

    def write_into(self, checkpoint: Checkpoint) -> None:
        """Add it to a checkpoint, as plain values and tensors."""
        checkpoint[KEY] = vars(self) | {"spaces": list(self.spaces), "trained_rows": vars(self.trained_rows)}


def mark_withheld(folder: Path, is_withheld: bool) -> None:
    """Write into a run's checkpoints whether its test, which came after them, has held the policy back."""
    for file in (folder / name for name in (BEST, LAST)):
        if file.is_file():
            checkpoint = read_checkpoint(file)
            state = OfflineState.of(checkpoint)
            if state.is_withheld != is_withheld:
                replace(state, is_withheld=is_withheld).write_into(checkpoint)
                AtomicIO().save_checkpoint(checkpoint, file)
