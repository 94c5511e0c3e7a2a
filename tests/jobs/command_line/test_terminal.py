import io
import sys
from pathlib import Path

import yaml

from support.jobs import in_a_fork
from support.running import SMALL_IQL, fit

# Equal unions share an entry in typing's cache, so the first to be written sets the order of all the others.
FLOAT_FIRST = """
from typing import Optional, Union
import lightning, typing

for clear in typing._cleanups:
    clear()
hint = Optional[Union[float, int, None]]
annotations = lightning.Trainer.__init__.__annotations__
annotations.update({key: hint for key in annotations if key.startswith("limit_")})

from litpolicy.cli import main
main(LINE)
"""


def test_one_batch_and_all_batches_stay_apart_whatever_was_imported_first():
    Path("limit.yaml").write_text("trainer: {limit_val_batches: 1}")
    flags = ("--config=limit.yaml", "--trainer.limit_train_batches=1", "--trainer.limit_test_batches=1.0")
    line = ["fit", "--config=iql.yaml", *flags, "--print_config"]
    read = yaml.safe_load(in_a_fork(f"LINE = {line}{FLOAT_FIRST}"))["trainer"]
    assert [repr(read[f"limit_{split}_batches"]) for split in ("train", "val", "test")] == ["1", "1", "1.0"]


def test_a_terminal_that_lacks_a_character_shows_its_code(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    fit(*SMALL_IQL, "--trainer.max_epochs=1", name="Zoë")
    assert b"Zo\\xeb" in sys.stdout.buffer.getvalue()
