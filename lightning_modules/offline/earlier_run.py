"""The run that `model.init_from` names: its checkpoint, and what it was trained on."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litpolicy.data.trained_rows import RowRecord, TrainedRows
from litpolicy.datamodules.offline import OfflineData
from litpolicy.errors import UsageError, require
from litpolicy.lightning_modules.core.checkpoints.files import BEST, LAST, read_checkpoint
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Checkpoint, Json

from .stored import OfflineState


@dataclass(frozen=True)
class EarlierRun:
    """A checkpoint to start from, and the class of the data that it was trained on."""

    checkpoint: Checkpoint
    data_class: type[OfflineData[Any]]

    @classmethod
    def open(cls, name: str, algorithm: str, data_class: type[OfflineData[Any]]) -> "EarlierRun":
        """Read a checkpoint of these classes, or the best one of a run's folder or of the run around an export."""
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
        trained = checkpoint["litpolicy"]["algorithm"]
        data = data_class.__qualname__
        require(trained == algorithm, f"model.init_from: {name} is from {trained}, not {algorithm}.")
        require(data in checkpoint, f"model.init_from: {name} was not trained on {data}.")
        return cls(checkpoint, data_class)

    @property
    def data_state(self) -> Json:
        """How its data was read, for `load_state_dict`."""
        state: Json = self.checkpoint[self.data_class.__qualname__]
        return state

    def trained_rows(self, warnings: Warnings) -> TrainedRows:
        """Return all that its weights were trained on, through every stage, as a later run's `earlier` rows."""
        rows = OfflineState.of(self.checkpoint).trained_rows
        return TrainedRows(earlier=rows.all if rows.own else self._read_again(warnings))

    def _read_again(self, warnings: Warnings) -> dict[str, RowRecord]:
        """Record the training rows of a checkpoint that holds no record, if its data is still as it was."""
        shape = self.checkpoint["litpolicy"]["shape"]
        arguments = self.checkpoint["datamodule_hyper_parameters"]
        settings = {key: value for key, value in arguments.items() if not key.startswith("_")}  # those are Lightning's
        if settings.get("seed") is None:
            settings["seed"] = shape["seed"]
        with suppress(UsageError):
            data = self.data_class(**settings)
            data.load_state_dict(self.data_state)
            if data.describe()["fingerprint"] == shape["fingerprint"]:
                return {shape["fingerprint"]: data.splits.record_training_rows()}
        warnings.add(
            f"The run in model.init_from has no record of its training rows, and {settings.get('path')} no longer has "
            "them as they were. Rows that are now held out may have been trained on."
        )
        return {}
