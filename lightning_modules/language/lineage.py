"""The prompts that a model has been trained on, through all its stages, so that none of them is ever scored."""

from contextlib import chdir, suppress
from pathlib import Path

from litpolicy import datamodules
from litpolicy.data.text.splits.record import FILE, PromptRecord
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import UsageError
from litpolicy.lm.hub.location import Location
from litpolicy.lm.hub.source import EXPORT_FILE
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.storage.migrations import UnrecordedStage, stages_behind
from litpolicy.runtime.types import Checkpoint, Json

_UNKNOWN = (
    "It is not known which prompts {} was trained on: {}. If this data shares prompts with that, its held-out scores "
    "may be too good."
)


class Lineage:
    """Gathers a model's record from its starting export, its checkpoint and its own training."""

    def __init__(self, warnings: Warnings) -> None:
        self._warnings = warnings
        self._inherited: PromptRecord | None = None
        self._own = PromptRecord()
        self._unrecorded: UnrecordedStage | None = None  # a checkpoint's training, which is worked out when needed

    def inherited(self, start: Location, split_version: int) -> PromptRecord:
        """Read the record of the starting model. One that is not our export has none."""
        if self._inherited is None:
            file = start.file(FILE)
            self._inherited = PromptRecord() if file is None else PromptRecord.load(file)
            if file is None and EXPORT_FILE in start.files and split_version == VERSIONS["splits"]:
                self._inherited = self._without_a_record(start)
        return self._inherited

    def own(self, kind: type[TextRows]) -> PromptRecord:
        """Return the record of these weights beyond the starting model's. `kind` is the class of their data."""
        if self._unrecorded is not None:
            stage, self._unrecorded = self._unrecorded, None
            self._own |= self._split_again(stage, kind, "the checkpoint")
        return self._own

    def train_on(self, data: TextRows) -> None:
        """Add the splits of the data that training begins on."""
        self._own = self.own(type(data)) | data.prompt_record()

    def stored(self) -> Json:
        """Return what a checkpoint holds."""
        return {"prompts": ((self._inherited or PromptRecord()) | self._own).as_tensors()}

    def restore(self, checkpoint: Checkpoint, same_data: TextRows | None) -> None:
        """Take up a checkpoint's record. `same_data` is given if it has the very rows that were trained on."""
        stored = checkpoint["litpolicy"]
        self._unrecorded = None
        if "prompts" in stored:
            self._own = PromptRecord.from_tensors(stored["prompts"])
        elif same_data is not None:
            self._own = same_data.prompt_record()
        else:
            self._own = PromptRecord()
            self._unrecorded = UnrecordedStage(**stored["unrecorded_stage"])

    def save(self, folder: Path, start: Location, data: TextRows) -> None:
        """Write the whole record into an export."""
        (self.inherited(start, data.split_version) | self.own(type(data))).save(folder)

    def _without_a_record(self, start: Location) -> PromptRecord:
        stages = [] if start.commit else stages_behind(Path(start.name))
        if not stages:
            self._warnings.add(_UNKNOWN.format(Path(start.name).name, f"it lacks {FILE}, which is never uploaded"))
        record = PromptRecord()
        for stage in stages:
            record |= self._split_again(stage, getattr(datamodules, stage.data_class, None), "the starting model")
        return record

    def _split_again(self, stage: UnrecordedStage, kind: type[TextRows] | None, whose: str) -> PromptRecord:
        """Work out the record of a stage that kept none, by reading and splitting its data as it did."""
        for folder in stage.folders:
            with suppress(UsageError, OSError, TypeError), chdir(folder):
                if kind is None or not issubclass(kind, TextRows):
                    break
                data = kind(**stage.arguments)
                data.split_version = stage.split_version
                data.read_as(stage.reading)
                rows = data.size("predict")
                if rows > (stage.rows or rows) and len(data.sources) == 1:
                    self._warnings.add(_UNKNOWN.format(whose, "its file has grown, so the first rows stand for them"))
                    data.keep_first(stage.rows or rows)
                elif rows != (stage.rows or rows):
                    continue
                return data.prompt_record()
        self._warnings.add(_UNKNOWN.format(whose, "it kept no record, and its data is no longer as it was"))
        return PromptRecord()
