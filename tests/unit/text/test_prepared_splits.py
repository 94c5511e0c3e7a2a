"""Text splits and their evaluation, each built alone."""

import pandas as pd
import pytest

from litpolicy.data.text.encoders import Demonstrations, Prompts
from litpolicy.data.text.sources import generated_rows
from litpolicy.data.text.splits.record import PromptRecord
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.splits.selection import SplitSettings
from litpolicy.data.text.splits.store import RowStore
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.stored import Converted, SourceRows
from litpolicy.datamodules import TextData
from litpolicy.lightning_modules.language.evaluation.evaluator import Evaluator, HeldOut, Measurement
from litpolicy.lightning_modules.language.evaluation.scores import ScoredRow
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Tokeniser
from support.models import tokenizer

ROWS = [{"prompt": f"q{number}", "completion": "a " * (number % 2 * 40 + 1), "number": number} for number in range(60)]


def members(splits):
    return {split: splits.file_rows(split).tolist() for split in ("train", "val", "test")}


def test_splits_need_no_datamodule_and_read_nothing_until_they_are_asked():
    readings = []

    def read(source, reading):
        readings.append(reading)
        return SourceRows(generated_rows(0, lambda: ROWS), lambda row: Converted(Example(row["prompt"])))

    store = RowStore([], read)
    settings = SplitSettings({"val": 0.2, "test": 0.2}, {"val": None, "test": None})
    first, second = (TextSplits(store, RowRequest("prompts"), settings) for _ in range(2))
    assert readings == []
    assert sorted(row for rows in members(first).values() for row in rows) == list(range(60))
    assert all(members(first).values())
    assert members(second) == members(first)
    assert readings == ["prompts"]


def test_a_later_request_leaves_earlier_splits_as_they_were():
    data = TextData(pd.DataFrame(ROWS), val_fraction=0.2, test_fraction=0.2, max_length=30, over_length="drop")
    tokeniser = Tokeniser(tokenizer(), [0])
    prompts = data.prepare(Prompts(tokeniser, None, 4), RowRequest("prompts"))
    before = members(prompts), prompts.describe()

    short = data.prepare(Demonstrations(tokeniser, None))
    assert members(short) == {split: [row for row in rows if row % 2 == 0] for split, rows in before[0].items()}
    seen_the_test = RowRequest("prompts", trained=PromptRecord(prompts.selection.record().test))
    assert members(data.prepare(None, seen_the_test)) == before[0] | {"test": []}
    assert (members(prompts), prompts.describe()) == before


def test_the_evaluator_joins_a_measurement_with_the_scores_of_the_task():
    class Parity(TextData):
        def score(self, example, answer):
            return {"right": float(answer.text == str(example.columns["number"] % 2))}

    data = Parity(pd.DataFrame(ROWS), val_fraction=0.3)
    splits = data.prepare(None, RowRequest("prompts"))
    numbers = splits.file_rows("val")
    rows = [ScoredRow({"reward": float(number)}, Answer("1", "1", True)) for number in numbers]
    held_out = HeldOut(splits, "val", len(numbers))
    result = Evaluator(data, lm=None, collector=None).evaluate(held_out, Measurement({"reward": 7.0}, rows))
    assert result.metrics == {"reward": 7.0, "right": pytest.approx((numbers % 2).mean())}
    assert result.scores.standard_errors()["reward"] == pytest.approx(numbers.std(ddof=1) / len(numbers) ** 0.5)
    assert result.scores.table()["right"].tolist() == (numbers % 2).tolist()
