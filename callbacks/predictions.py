"""Write what `predict` returns."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from ..errors import UsageError, brief, listing, require
from ..formats import replacing
from ..notices import log

ENDINGS = (".jsonl", ".csv", ".parquet")


class Predictions(Callback):
    """Write one row for each row of the data, in the data's order.

    Args:
        output: The file: JSON Lines, CSV or Parquet by its ending.
    """

    def __init__(self, output: str | Path) -> None:
        self.output = Path(output).expanduser()
        require(self.output.suffix.lower() in ENDINGS, f"output: {output} must end in one of {listing(ENDINGS)}.")
        self._frames: list[pd.DataFrame] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Find out now, not after the work, whether the file can be written."""
        if stage != "predict" or not trainer.is_global_zero:
            return
        source = getattr(getattr(trainer, "datamodule", None), "path", None)
        require(
            source is None or Path(source).expanduser().resolve() != self.output.resolve(),
            f"output: {self.output} is the input, which would be lost. Choose another file.",
        )
        require(not self.output.is_dir(), f"output: {self.output} is a folder. Name a file.")
        try:
            self.output.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"output: cannot write {self.output} ({brief(error)}).") from error

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Keep a batch's table, whose `row` column counts the data's rows from 0."""
        if outputs is not None and len(outputs):
            self._frames.append(outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Join the tables of all processes."""
        frames, self._frames = self._frames, []
        if trainer.world_size > 1:
            parts: list[Any] = [None] * trainer.world_size
            dist.all_gather_object(parts, frames)
            frames = [frame for part in parts for frame in part]
        if trainer.is_global_zero and frames:
            table = pd.concat(frames).sort_values("row")
            with replacing(self.output) as scratch:
                _write(table, scratch, self.output.suffix.lower())
            log.info(f"Wrote {len(table):,} rows to {self.output}")


def _write(table: pd.DataFrame, file: Path, ending: str) -> None:
    if ending == ".parquet":
        table.to_parquet(file, index=False)
    elif ending == ".jsonl":
        table.to_json(file, orient="records", lines=True, date_format="iso", force_ascii=False)
    else:
        texts = table.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"]).columns
        table.assign(**{name: table[name].map(_cell) for name in texts}).to_csv(file, index=False)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
