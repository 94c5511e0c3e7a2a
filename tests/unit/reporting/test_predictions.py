"""The file that `predict` writes."""

import csv

import pandas as pd
import pytest
from lightning.pytorch import Trainer

from litpolicy.callbacks import Predictions
from support.running import QUIET


@pytest.mark.parametrize("text", ["a\r=1+1", "\r=1+1", " =1+1", "\n@x", "a\r\nb", 'a",=1+1', "＝1+1", "-", "plain"])
def test_a_predicted_csv_keeps_each_text_in_its_cell_and_as_text(text):
    writer, trainer = Predictions("out.csv"), Trainer(accelerator="cpu", **QUIET)
    writer.on_predict_batch_end(trainer, None, pd.DataFrame({"row": [0], text: [text], "note": ["end"]}), None, 0)
    writer.on_predict_end(trainer, None)
    with open("out.csv", newline="") as file:
        header, row = csv.reader(file)
    for cell in (header[1], row[1]):
        assert cell.removeprefix("'") == text
        assert not cell.lstrip().startswith(("=", "+", "-", "@", "＝"))
    assert row[::2] == ["0", "end"]
