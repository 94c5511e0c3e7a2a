"""Find the checkpoint that `model.init_from` names, and what it was trained on."""

from contextlib import suppress
from pathlib import Path

from litpolicy.data.trained_rows import RowRecord, TrainedRows
from litpolicy.datamodules.offline import OfflineData
from litpolicy.errors import UsageError, require
from litpolicy.lightning_modules.core.checkpoints.files import BEST, LAST, read_checkpoint
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Checkpoint

from .stored import KEY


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


def trained_rows_of(checkpoint: Checkpoint, kind: type[OfflineData], warnings: Warnings) -> dict[str, RowRecord]:
    """Return the records of all that a checkpoint's weights were trained on. Without any, its data is read again."""
    rows = TrainedRows(**checkpoint[KEY]["trained_rows"])
    if rows.own:
        return rows.all
    shape = checkpoint["litpolicy"]["shape"]
    arguments = checkpoint["datamodule_hyper_parameters"]
    settings = {key: value for key, value in arguments.items() if not key.startswith("_")}  # those are Lightning's
    if settings.get("seed") is None:
        settings["seed"] = shape["seed"]
    with suppress(UsageError):
        data = kind(**settings)
        data.load_state_dict(checkpoint[kind.__qualname__])
        if data.describe()["fingerprint"] == shape["fingerprint"]:
            return {shape["fingerprint"]: data.splits.record_training_rows()}
    warnings.add(
        f"The run in model.init_from has no record of its training rows, and {settings.get('path')} no longer has "
        "them as they were. Rows that are now held out may have been trained on."
    )
    return {}
