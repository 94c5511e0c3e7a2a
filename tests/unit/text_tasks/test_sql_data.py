import json
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from lightning.pytorch import seed_everything

from litpolicy.datamodules import SQLData
from litpolicy.errors import UsageError
from litpolicy.lm.sampling.requests import Answer
from litpolicy.tasks.sql.task import SQLAgentTask, SQLSettings, SQLTask
from support.models import write_rows

ALL_TRAIN = {"val_fraction": 0, "test_fraction": 0}


def database(file, value=1):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript(
            f'CREATE TABLE a (id); CREATE TABLE "b c" (x, "a id" REFERENCES a); INSERT INTO a VALUES ({value})'
        )
    return file


def rows(data, split="train"):
    return sorted(data.text_splits.examples(split, list(range(data.size(split)))), key=lambda e: e.columns["question"])


def own_rewards(data, examples, answers):
    (reward,) = data.rewards()
    return reward(answers, *([example.columns[name] for example in examples] for name in ("sql", "database")))


def test_the_shops_held_out_questions_are_new_and_the_same_for_every_run_seed():
    found = []
    for seed in (1, 2):
        seed_everything(seed)
        data = SQLData()
        found.append([{e.columns["sql"] for e in rows(data, split)} for split in ("train", "val", "test")])
    train, val, test = found[0]
    assert found[0] == found[1]
    assert len(train | val | test) == len(train) + len(val) + len(test)
    assert min(len(val), len(test)) > 50
    assert "generated" in data.warnings[0]


def test_spiders_and_birds_rows_are_graded_against_their_own_question_and_database():
    database("dbs/one/one.sqlite", 1)
    database("dbs/two.db", 2)
    spider = {"db_id": "one", "question": "A?", "query": "SELECT id FROM a", "sql": {"select": []}}
    bird = {"db_id": "two", "question": "B?", "SQL": "SELECT id + 1 FROM a", "evidence": "add 1", "difficulty": "easy"}
    data = SQLData(write_rows([spider, bird]), database="dbs", **ALL_TRAIN)
    examples = rows(data)
    assert examples[1].prompt[1]["content"] == 'SCHEMA:\na(id)\n"b c"(x, "a id" -> a)\n\nQUESTION: B?\nEVIDENCE: add 1'
    assert (examples[0].completion[0]["content"], examples[1].columns["task_name"]) == ("SELECT id FROM a", "easy")
    assert own_rewards(data, examples, ["SELECT 1 FROM a", "SELECT 3 FROM a"]) == [1, 1]
    assert own_rewards(data, examples, ["SELECT 3 FROM a", "SELECT 1 FROM a"]) == [0, 0]
    full = SQLData("rows.jsonl", database="dbs", schema_style="full", system_prompt="", **ALL_TRAIN)
    assert rows(full)[0].prompt[0]["content"].startswith("SCHEMA:\nCREATE TABLE a (id);\n")


@pytest.mark.parametrize(("kind", "right"), [(SQLTask, "SELECT id + 0 FROM a"), (SQLAgentTask, "1")])
def test_a_task_scores_alone_under_the_task_names_of_its_held_out_rows(kind, right):
    task = kind(SQLSettings(database("x.db")))

    def example(name):
        converted = task.convert({"question": "Q", "query": "SELECT id FROM a", "task_name": "", "difficulty": name})
        assert set(converted.read) == {"question", "query", "difficulty"}
        assert "database" not in converted.example.columns
        return task.with_database(converted.example)

    def scores(text, held_out):
        return task.scorer(lambda split: held_out)(easy, Answer(text, text, True))

    easy = example("easy")
    assert scores(right, [easy]) == {task.metric: 1, f"{task.metric}/easy": 1}
    assert scores("2", [example("hard")]) == {task.metric: 0}
    assert scores(right, [easy, *(example(f"name {number}") for number in range(20))]) == {task.metric: 1}


def test_gold_queries_that_fail_are_dropped_and_counted():
    golds = ["SELECT id FROM a", "SELECT y FROM a", "SELECT z FROM a", "SELEC", "DELETE FROM a", None]
    write_rows([{"Question": f"Q{i}", "SQL": sql} for i, sql in enumerate(golds)])
    data = SQLData("rows.jsonl", database=database("x.db"), **ALL_TRAIN)
    assert data.size("train") == 1
    dropped = data.account().dropped
    assert str(dropped[0]) == "2 rows: their gold query fails (no such column) (first at rows.jsonl, line 2)"
    assert all(why in str(dropped) for why in ("syntax error", "not authorized", "no gold query"))


def test_a_changed_database_is_read_again():
    write_rows([{"question": "Q", "sql": "SELECT * FROM a"}])
    before = rows(SQLData("rows.jsonl", database=database("x.db"), **ALL_TRAIN))
    with closing(sqlite3.connect("x.db")) as connection:
        connection.execute("CREATE TABLE later (id)")
    assert rows(SQLData("rows.jsonl", database="x.db", **ALL_TRAIN))[0].prompt != before[0].prompt


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        (None, {}, "Set data.database"),
        ("absent.db", {}, "absent.db does not exist"),
        ("rows.jsonl", {}, "is not a SQLite database"),
        ("empty.db", {}, "has no tables"),
        ("cut.db", {}, "is damaged"),
        ("dbs", {}, "line 1: .*each row needs a db_id"),
        ("dbs", {"db_id": "../x"}, "line 1: .*no database called '../x'"),
        ("x.db", {"sql": "SELECT * FROM absent"}, "No row is left.*no such table"),
    ],
)
def test_mistakes(name, row, expected):
    for file in ("x.db", "dbs/a.db", "dbs/b.db"):
        database(file)
    Path("empty.db").touch()
    Path("cut.db").write_bytes(Path("x.db").read_bytes()[:200])
    write_rows([{"question": "Q", "sql": "SELECT 1", **row}])
    with pytest.raises(UsageError, match=expected):
        SQLData("rows.jsonl", database=name).check_for_training()


def test_every_geoquery_gold_query_scores_one_against_itself(real_data):
    questions = real_data / "geoquery/questions.jsonl"
    data = SQLData(str(questions), database=str(real_data / "geoquery/geography-db.added-in-2020.sqlite"))
    examples = [example for split in ("train", "val", "test") for example in rows(data, split)]
    golds = [json.loads(line)["sql"] for line in questions.read_text().splitlines()]
    assert sorted(example.columns["sql"] for example in examples) == sorted(golds)
    assert set(own_rewards(data, examples, [example.columns["sql"] for example in examples])) == {1}


def test_questions_without_gold_rows_are_remarked_on_if_they_are_to_be_kept():
    empty = {"question": "Empty", "sql": "SELECT id FROM a WHERE id < 0"}
    write_rows([{"question": "Full", "sql": "SELECT id FROM a"}, empty])
    kept = SQLData("rows.jsonl", database=database("x.db"), drop_empty=False, **ALL_TRAIN)
    dropped = SQLData("rows.jsonl", database="x.db", **ALL_TRAIN)
    assert (kept.size("train"), dropped.size("train")) == (2, 1)
    assert "returns no rows" in kept.task.convert(empty).remarks[0]
    assert "data.drop_empty" in dropped.task.convert(empty).remedy


def test_spider_dk_runs_in_spiders_layout_and_every_question_is_accounted_for(real_data):
    questions = real_data / "spider_dk/questions.jsonl"
    data = SQLData(str(questions), database=str(real_data / "spider_dk/database"), **ALL_TRAIN)
    converted = [data.task.convert(json.loads(line)) for line in questions.read_text().splitlines()]
    fates = Counter((bool(row.problem), len(row.remarks)) for row in converted)
    assert fates == {(False, 0): 110, (True, 0): 17}
    examples = rows(data)
    assert own_rewards(data, examples, [example.columns["sql"] for example in examples]) == [1] * 110
