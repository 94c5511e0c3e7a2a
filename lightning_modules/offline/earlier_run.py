"""Find the checkpoint that `model.init_from` names."""

from pathlib import Path

from litpolicy.errors import require
from litpolicy.lightning_modules.core.checkpoint_files import BEST, LAST, read_checkpoint
from litpolicy.runtime.types import Checkpoint


def earlier_checkpoint(name: str, algorithm: str, data: str) -> Checkpoint:
    """Read a checkpoint, or the best one of a run's folder or of the run around an export.

    `algorithm` and `data` name the classes that it must have been trained with.
    """
    path = Path(name).expanduser()
    folders = (path / "checkpoints", path, path.resolve().parent / "checkpoints")
    candidates = [path, *(folder / file for folder in folders if path.is_dir() for file in (BEST, LAST))]
    files = [file for file in candidates if file.is_file()]
    require(
        files,
        f"model.init_from: {name} is neither a checkpoint nor a run's folder with one. To resume a run that began "
        "from it, set model.init_from to null.",
    )
    checkpoint = read_checkpoint(files[0])
    stored = checkpoint["litpolicy"]
    require(
        stored["algorithm"] == algorithm, f"model.init_from: {name} is from {stored['algorithm']}, not {algorithm}."
    )
    require(data in checkpoint, f"model.init_from: {name} was not trained on {data}.")
    return checkpoint
