"""The prompts that a model has been trained on, through all its stages, so that none of them is ever scored."""

from contextlib import chdir, suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING

from litpolicy import datamodules
from litpolicy.data.text.splits.record import FILE, NO_PROMPTS, PromptRecord
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import UsageError
from litpolicy.lm.hub.location import Location
from litpolicy.lm.hub.source import EXPORT_FILE
from litpolicy.lm.hub.unsaved.loaded import LoadedModel
from litpolicy.lm.pictures.towers import unwrapped
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.storage.formats import VERSIONS
from litpolicy.runtime.storage.migrations import UnrecordedStage, stages_behind
from litpolicy.runtime.types import Checkpoint, Json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MARK = "litpolicy_prompts"  # the attribute of a model in memory that holds its record
_UNKNOWN = (
    "It is not known which prompts {} was trained on: {}. If this data shares prompts with that, its held-out scores "
    "may be too good."
)


class Lineage:
    """Gathers a model's record from its starting export, its checkpoint and its own training.

    Args:
        loaded: The model, if the caller has loaded it. An earlier run may have left its record on it.
        tokenizer: That which was given with it. An adapter knows no folder, but its tokenizer does.
    """

    def __init__(self, warnings: Warnings, loaded: LoadedModel | None = None, tokenizer: object = None) -> None:
        self._warnings = warnings
        self._loaded = loaded
        self._tokenizer = tokenizer
        self._stored_rule: tuple[TextRows, int] | None = None  # the data that a checkpoint was loaded for, and its rule
        self._inherited: dict[int, PromptRecord] = {}  # by the version of the rule that splits the rows
        self._own = NO_PROMPTS
        self._unrecorded: UnrecordedStage | None = None  # a checkpoint's training, which is worked out when needed

    def added_to(self, request: RowRequest, start: Location, data: TextRows) -> RowRequest:
        """Add to a request all that is known of a model which began as `start`."""
        version = data.split_version
        if self._stored_rule is not None and self._stored_rule[0] is data:
            version = self._stored_rule[1]
        if version not in self._inherited:
            self._inherited[version] = self._record_of(start, version) | self._record_in_memory()
        if self._unrecorded is not None:
            stage, self._unrecorded = self._unrecorded, None
            self._own |= self._split_again(stage, type(data), "the checkpoint")
        return replace(request, inherited=self._inherited[version], trained=self._own, split_version=version)

    def train_on(self, data: TextRows) -> None:
        """Add the splits of the data that training begins on."""
        self._own |= _record_of_splits(data)

    def mark(self, model: "PreTrainedModel") -> None:
        """Leave the record on a model, which may be given to the next algorithm without passing through an export."""
        vars(unwrapped(model))[_MARK] = reduce(or_, self._inherited.values(), self._own)

    def stored(self, start: Location, data: TextRows) -> Json:
        """Return what a checkpoint holds."""
        request = self.added_to(RowRequest(), start, data)
        return {"prompts": (request.inherited | request.trained).as_tensors(), "split_version": request.split_version}

    def adopt_split_rule(self, checkpoint: Checkpoint, data: TextRows) -> None:
        """From now on, ask for this data's rows to be split as a checkpoint's were. Other data keeps its own rule."""
        self._stored_rule = data, checkpoint["litpolicy"]["split_version"]

    def restore(self, checkpoint: Checkpoint, data: TextRows | None) -> None:
        """Take a checkpoint's record. Where it has none, prepared data with the very same rows stands in."""
        stored = checkpoint["litpolicy"]
        self._unrecorded = None
        if "prompts" in stored:
            self._own = PromptRecord.from_tensors(stored["prompts"])
        elif data is not None and data.describe()["fingerprint"] == (stored["shape"] or {}).get("fingerprint"):
            self._own = _record_of_splits(data)
        else:
            self._own = NO_PROMPTS
            self._unrecorded = UnrecordedStage(**stored["unrecorded_stage"])

    def save(self, folder: Path, start: Location, data: TextRows) -> None:
        """Write the whole record into an export."""
        request = self.added_to(RowRequest(), start, data)
        (request.inherited | request.trained).save(folder)

    def _record_of(self, start: Location, split_version: int) -> PromptRecord:
        """Read the record of the starting model. One that is not our export has none."""
        file = start.file(FILE)
        if file is not None:
            return PromptRecord.load(file)
        if EXPORT_FILE in start.files and split_version == VERSIONS["splits"]:
            return self._without_a_record(start)
        return NO_PROMPTS

    def _record_in_memory(self) -> PromptRecord:
        """Read what a loaded model was trained on beyond the files that it names."""
        if self._loaded is None:
            return NO_PROMPTS
        record: PromptRecord | None = vars(self._loaded.base).get(_MARK)
        if record is not None or not self._loaded.has_trained_adapter:
            return record or NO_PROMPTS
        file = Path(str(getattr(self._tokenizer, "name_or_path", self._tokenizer)), FILE)
        if file.is_file():
            return PromptRecord.load(file)
        self._warnings.add(_UNKNOWN.format("the PeftModel", "an export has its record only when given by its folder"))
        return NO_PROMPTS

    def _without_a_record(self, start: Location) -> PromptRecord:
        stages = [] if start.commit else stages_behind(Path(start.name))
        if not stages:
            self._warnings.add(_UNKNOWN.format(Path(start.name).name, f"it lacks {FILE}, which is never uploaded"))
        record = NO_PROMPTS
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
                request = RowRequest(stage.reading, split_version=stage.split_version)
                rows = data.prepare(None, request).size("predict")
                if rows > (stage.rows or rows) and len(data.sources) == 1:
                    self._warnings.add(_UNKNOWN.format(whose, "its file has grown, so the first rows stand for them"))
                    data.prepare(None, replace(request, first_rows=stage.rows))
                elif rows != (stage.rows or rows):
                    continue
                return _record_of_splits(data)
        self._warnings.add(_UNKNOWN.format(whose, "it kept no record, and its data is no longer as it was"))
        return NO_PROMPTS


def _record_of_splits(data: TextRows) -> PromptRecord:
    """Return what training on prepared data adds to a record. A search holds out something other than prompts."""
    return data.text_splits.selection.record() if data.search_task() is None else NO_PROMPTS
