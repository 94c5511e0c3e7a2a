"""What a gold query leaves open: the order of tied rows, and a result without rows."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from litpolicy.datamodules import SQLAgentData, SQLData
from litpolicy.errors import UsageError
from litpolicy.rollouts.rewards.signature import NamedReward
from litpolicy.tasks.sql.reward import Grader
from support.models import write_rows

SCORES = [("ann", 9), ("bob", 7), ("cy", 7), ("di", 7), ("ed", 3), ("flo", None), ("gus", None)]
BEST = "SELECT name FROM t ORDER BY score DESC"


def database(rows=SCORES, file="x.db"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("CREATE TABLE t (name, score)")
        connection.executemany("INSERT INTO t VALUES (?, ?)", rows)
    return file


def returning(names):
    """Write a query that reads the table, and returns exactly these names."""
    values = ", ".join(f"('{name}')" for name in names)
    return f"SELECT column1 FROM (VALUES {values}) WHERE EXISTS (SELECT name FROM t)"


def questions(kind, *golds):
    write_rows([{"question": f"Q{number}", "sql": gold} for number, gold in enumerate(golds)])
    return kind("rows.jsonl", database=database(), val_fraction=0, test_fraction=0)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (BEST, "ann di bob cy ed gus flo", "ann di bob ed cy gus flo"),
        (f"{BEST}, name DESC", "ann di cy bob ed gus flo", "ann bob cy di ed gus flo"),
        (f"{BEST} LIMIT 2; -- the top two", "ann di", "ann ed"),
        (f"{BEST} -- limit 1\nLIMIT 3", "ann di cy", "ann di di"),
        (f"{BEST} LIMIT 2", "ann cy", "ann bob cy di"),
        (f"{BEST} LIMIT 2 OFFSET 1 + 2", "bob ed", "ed bob"),
        (f"{BEST} LIMIT 3, 2", "cy ed", "ann ed"),
        ("SELECT name FROM t ORDER BY score NULLS FIRST LIMIT 1", "gus", "ed"),
        ("SELECT DISTINCT name AS n FROM t ORDER BY length(n) LIMIT 1", "ed", "ann"),
        (
            "WITH u AS (SELECT * FROM t LIMIT 4) SELECT name FROM u GROUP BY name ORDER BY sum(score) LIMIT 1",
            "cy",
            "ed",
        ),
    ],
)
def test_tied_rows_may_come_in_any_order_and_no_others(gold, right, wrong):
    grader = Grader(5)
    database()
    assert grader.grade(returning(right.split()), gold, "x.db") == 1
    assert grader.grade(returning(wrong.split()), gold, "x.db") <= 0.5


def test_ties_of_a_compound_query_compare_within_rounding():
    database()
    gold = "SELECT name, score / 3.0 FROM t WHERE score > 3 UNION SELECT 'zed', 7 / 3.0 ORDER BY 2 LIMIT 1"
    assert Grader(5).grade("SELECT name, round(score / 3.0, 7) FROM t WHERE name = 'di'", gold, "x.db") == 1


def test_a_result_is_right_exactly_if_some_way_of_breaking_the_ties_gives_it():
    rng = random.Random(0)
    grader = Grader(5)
    for number in range(30):
        rows = [(f"n{index}", rng.randrange(3)) for index in range(rng.choice([6, 60]))]
        file = database(rows, f"{number}.db")
        start, count = rng.randrange(3), rng.randint(1, 3)
        gold = f"SELECT name FROM t ORDER BY score LIMIT {count} OFFSET {start}"
        wanted = sorted(score for _, score in rows)[start : start + count]
        tie_broken = sorted(rng.sample(rows, len(rows)), key=lambda row: row[1])[start : start + count]
        for answer in (tie_broken, rng.sample(rows, count)):
            is_right = grader.grade(returning(name for name, _ in answer), gold, file) == 1
            assert is_right == ([score for _, score in answer] == wanted)


def test_the_agents_answer_may_break_a_tie_in_any_way():
    data = questions(SQLAgentData, f"{BEST} LIMIT 3")
    (example,) = data.text_splits.examples("train", [0])
    answers = ["ann\nbob\ncy", "Ann\nDi\nBob", "di\nann\nbob", "ann\nbob\ned", "ann\nbob", ""]
    offered = {name: [cell] * len(answers) for name, cell in example.columns.items()} | {"final_answers": answers}
    reward = NamedReward("answer", data.rewards()[0])
    assert reward.function(**reward.keywords(offered, len(answers))) == [0.5, 0.5, 0, 0, 0, 0]


@pytest.mark.parametrize("kind", [SQLData, SQLAgentData])
def test_questions_whose_gold_query_has_no_rows_are_left_out_and_counted(kind):
    data = questions(kind, f"{BEST} LIMIT 1", "SELECT name FROM t WHERE score > 9")
    assert data.size("train") == 1
    (dropped,) = data.account().dropped
    assert (dropped.count, dropped.reason) == (1, "their gold query returns no rows")


def test_different_databases_of_one_name_are_never_taken_for_each_other():
    database(SCORES, "dbs/new/shop.db"), database(SCORES[:1], "dbs/old/shop.db")
    database(SCORES, "dbs/same.db"), database(SCORES, "dbs/copy/same.db")

    def size(db_id):
        write_rows([{"question": "Q", "sql": BEST, "db_id": db_id}])
        return SQLData("rows.jsonl", database="dbs", val_fraction=0, test_fraction=0).size("train")

    with pytest.raises(UsageError, match=r"new/shop\.db, old/shop\.db"):
        size("shop")
    assert size("new/shop.db") == size("same") == 1
