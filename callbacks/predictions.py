"""Write a table of rows: what `predict` returns, or what `validate` and `test` have scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import pandas as pd
from lightning.pytorch import Callback, LightningModule, Trainer

from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import UsageError, listing, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.language.algorithm import LanguageAlgorithm
from litpolicy.lightning_modules.language.answering.answers import check_samples
from litpolicy.runtime.internals.lightning_internals import datamodule_of
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.messages import log
from litpolicy.runtime.storage.formats import replacing
from litpolicy.runtime.storage.redaction import redacted

from .reporting.csv_files import write_csv
from .run.folder import is_a_runs_config, require_writable
from .run.outputs import leave_receipt, paths_within, require_free

ENDINGS = (".jsonl", ".csv", ".parquet")


class Predictions(Callback):
    """Write one row for each row of the data, in the data's order.

    Args:
        output: The file: JSON Lines, CSV or Parquet by its ending. It replaces only an unchanged file that was written
            in this way.
        keep: Files, folders or globs that must not be written to, beside the data's own.
        samples: Write this many sampled answers for each row, in place of the greedy one.
    """

    stages: tuple[str, ...] = ("predict",)

    def __init__(self, output: str | Path, keep: Sequence[str] = (), samples: int | None = None) -> None:
        check_samples(samples)
        self.samples = samples
        self.keep = keep
        self.output = Path(output).expanduser()
        require(self.output.suffix.lower() in ENDINGS, f"output: {output} must end in one of {listing(ENDINGS)}.")
        self._frames: list[pd.DataFrame] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Find out now, not after the work, whether the file can be written."""
        data = datamodule_of(trainer)
        if stage == "predict" and self.samples is not None:
            answering_model(pl_module, data, "samples").samples_per_row = self.samples
        if stage not in self.stages or not trainer.is_global_zero:
            return
        inputs = paths_within([getattr(data, name, None) for name in ("arguments", "path")])
        require_free(self.output, [*inputs, *self.keep])
        require_writable(self.output.parent, "Name another place with --output.")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the model greedy for the next Trainer."""
        if isinstance(pl_module, LanguageAlgorithm):
            pl_module.samples_per_row = None

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Keep a batch's table, whose `row` column counts the data's rows from 0."""
        if outputs is not None and len(outputs):
            self._frames.append(outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Join the tables of all processes."""
        frames = [frame for share in all_gather(self._frames, trainer.world_size) for frame in share]
        self._frames = []
        if trainer.is_global_zero and frames:
            self._write(pd.concat(frames))

    def _write(self, table: pd.DataFrame) -> None:
        if is_a_runs_config(self.output.with_name("config.yaml")):  # the run's folder holds no key
            table = table.assign(
                **{str(name): table[name].map(redacted) for name in table.select_dtypes(["object", "string"])}
            )
        with replacing(self.output) as scratch:
            _write(table.sort_values("row", kind="stable"), scratch, self.output.suffix.lower())
        leave_receipt(self.output)
        log.info(f"Wrote {len(table):,} {'answers' if self.samples else 'rows'} to {self.output}")


class ScoredRows(Predictions):
    """Write one line for each row that `validate` or `test` scores."""

    stages = ("validate", "test")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Ask for an answer to every row."""
        super().setup(trainer, pl_module, stage)
        cast(Algorithm, pl_module).answers_every_row = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the table."""
        if trainer.is_global_zero:
            table = cast(Algorithm, pl_module).scored_rows("test" if trainer.testing else "val")
            if len(table):
                self._write(table)

    on_test_end = on_validation_end


def answering_model(module: LightningModule, data: object, need: str) -> LanguageAlgorithm:
    """Return an algorithm as one that answers prompts, and refuse any other. `need` names what asks for answers."""
    if not isinstance(module, LanguageAlgorithm) or not module.writes_answers:
        raise UsageError(
            f"{need} needs a model that writes text, and {type(module).__name__} writes none. Plain predict gives its "
            f"{'scores' if isinstance(module, LanguageAlgorithm) else 'actions'}."
        )
    search = data.search_task() if isinstance(data, TextRows) else None
    require(
        search is None or not search.predicts_alone,
        f"{need} needs a model that answers prompts, and this run is a search. Plain predict applies what it found.",
    )
    return module


def _write(table: pd.DataFrame, file: Path, ending: str) -> None:
    if ending == ".parquet":
        table.to_parquet(file, index=False)
    elif ending == ".jsonl":
        table.to_json(file, orient="records", lines=True, date_format="iso", force_ascii=False)
    else:
        write_csv(table, file)
