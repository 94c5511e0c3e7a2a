"""Databases as people have them: with virtual tables, awkward names, other encodings, and a writer at work."""

import os
import re
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from litpolicy.datamodules import SQLData
from litpolicy.errors import UsageError
from litpolicy.tasks.sql import sandbox
from litpolicy.tasks.sql.reward import Grader
from support.models import sft_line, write_rows

VIRTUAL = """
CREATE VIRTUAL TABLE notes USING fts5(title, body);
CREATE VIRTUAL TABLE "old notes" USING fts4(body);
CREATE VIRTUAL TABLE boxes USING rtree(id, low, high, +label);
CREATE TABLE pages_content (body);
CREATE VIRTUAL TABLE pages USING fts5(body, content='pages_content');
CREATE TABLE notes_archive (body);
CREATE VIEW recent AS SELECT body FROM "old notes";
INSERT INTO notes VALUES ('one', 'red fox'), ('two', 'blue hen');
INSERT INTO "old notes" VALUES ('red fox'), ('blue hen');
INSERT INTO boxes VALUES (1, 0, 2, 'near'), (2, 5, 9, 'far');
INSERT INTO pages_content VALUES ('red fox'), ('blue hen');
INSERT INTO pages(pages) VALUES ('rebuild');
"""
NUMBERS = "CREATE TABLE t (x); INSERT INTO t VALUES (1);"


def connect(script):
    connection = sqlite3.connect("x.db", isolation_level=None, check_same_thread=False)
    connection.executescript(script)
    return connection


def database(script):
    connect(script).close()
    return Path("x.db")


def questions(*golds, **settings):
    if golds:
        write_rows([{"question": f"Q{number}", "sql": gold} for number, gold in enumerate(golds)])
    return SQLData("rows.jsonl", database="x.db", val_fraction=0, test_fraction=0, **settings)


def shown_schema(data):
    (example,) = data.text_splits.examples("train", [0])
    return example.prompt[-1]["content"].split("\n\n")[0].splitlines()[1:]


def grade(answer, gold):
    return Grader(5).grade(answer, gold, "x.db")


def age_files():
    for file in Path().glob("x.db*"):
        os.utime(file, ns=(0, file.stat().st_mtime_ns - 60 * 10**9))


@pytest.mark.parametrize(
    ("sql", "rows"),
    [
        ("SELECT title FROM notes WHERE notes MATCH 'fox' ORDER BY rank", [("one",)]),
        ("SELECT highlight(notes, 1, '<', '>') FROM notes('hen') ORDER BY bm25(notes)", [("blue <hen>",)]),
        ("""SELECT snippet("old notes") FROM "old notes" WHERE body MATCH 'fox'""", [("red <b>fox</b>",)]),
        ("SELECT label FROM boxes WHERE low > 3", [("far",)]),
        ("SELECT body FROM pages WHERE pages MATCH 'hen'", [("blue hen",)]),
        ("SELECT count(*) FROM recent", [(2,)]),
    ],
)
def test_virtual_tables_can_be_read(sql, rows):
    assert sandbox.run(database(VIRTUAL), sql, 5).rows == rows
    assert grade(sql, sql) == 1


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO notes(notes) VALUES ('optimize')",
        "DELETE FROM boxes",
        "DELETE FROM notes_data",
        "PRAGMA page_size=512",
    ],
)
def test_virtual_tables_cannot_be_written(sql):
    before = database(VIRTUAL).read_bytes()
    with pytest.raises(sandbox.QueryError):
        sandbox.run(Path("x.db"), sql, 5)
    assert Path("x.db").read_bytes() == before


def test_the_prompt_hides_shadow_tables_and_only_those():
    database(VIRTUAL)
    assert shown_schema(questions("SELECT title FROM notes")) == [
        "notes(title, body)",
        '"old notes"(body)',
        "boxes(id, low, high, label)",
        "pages_content(body)",
        "pages(body)",
        "notes_archive(body)",
        "recent(body)",
    ]
    assert len(shown_schema(questions(schema_style="full"))) == 7


def test_every_name_can_be_copied_from_the_prompt():
    names = ["order", "Group", "current_date", "null", "cast", "with", "2nd", 'a"b', "key", "desc", "rank", "größe"]
    columns = ", ".join('"{}"'.format(name.replace('"', '""')) for name in names)
    generated = "twice AS (key * 2), inside AS (json_extract('[9]', '$[0]')) STORED"
    database(f'CREATE TABLE "index" ({columns}, {generated}); INSERT INTO "index" VALUES {tuple(range(len(names)))}')
    (line,) = shown_schema(questions('SELECT key FROM "index"'))
    table, shown = re.fullmatch(r"(.*?)\((.*)\)", line).groups()
    assert sandbox.run(Path("x.db"), f"SELECT {shown} FROM {table}", 5).rows == [(*range(len(names)), 16, 9)]
    assert shown.endswith(", key, desc, rank, größe, twice, inside")  # what needs no quotes has none


def test_a_table_that_cannot_be_read_is_named_in_the_account():
    database(f"{NUMBERS} CREATE VIEW broken AS SELECT * FROM gone")
    converted = questions("SELECT x FROM t").task.convert({"question": "Q", "sql": "SELECT x FROM t"})
    assert converted.remarks == ("their prompt leaves out broken, which SQLite cannot read",)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("CAST(x'4dfc6c6c6572' AS TEXT)", "CAST(x'4df66c6c6572' AS TEXT)"),  # Müller and Möller in Latin-1
        ("1700000000.5", "1700000900.5"),
        ("1700000000.001", "1700000000.003"),
        ("1700000000", "1700000000.25"),
        ("1700000000000.5", "1700000000900.5"),
        ("julianday('2024-05-01 10:00:00')", "julianday('2024-05-01 10:00:01')"),
        ("12345678.91", "12345678.92"),
        ("48.858370", "48.858391"),
        ("3e-12", "8e-10"),
        ("9007199254740993", "9007199254740992"),
    ],
)
def test_values_that_differ_are_told_apart(first, second):
    database(f"CREATE TABLE t (id, x); INSERT INTO t VALUES (1, {first}), (2, {second})")
    gold = "SELECT x FROM t WHERE id = 1"
    assert grade("SELECT x FROM t WHERE id < 2", gold) == 1
    assert grade("SELECT x FROM t WHERE id = 2", gold) < 0.5


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("SELECT sum(x) FROM (SELECT x FROM t ORDER BY x DESC LIMIT 9999)", "SELECT sum(x) FROM t"),
        ("SELECT sum(x / 5000) FROM t", "SELECT avg(x) FROM t"),
        ("SELECT round(avg(x), 6) FROM t", "SELECT avg(x) FROM t"),
        ("SELECT max(x) * 0 + 0.1 + 0.2 - 0.3 FROM t", "SELECT max(x) * 0 FROM t"),
    ],
)
def test_the_same_number_computed_in_another_way_is_right(answer, gold):
    count = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 5000)"
    database(f"CREATE TABLE t AS {count} SELECT n * 7919 % 10007 * 1234.567 + 1.0 / n AS x FROM r")
    assert grade(answer, gold) == 1


@pytest.mark.parametrize(
    "lock",
    [
        "BEGIN EXCLUSIVE",
        "BEGIN EXCLUSIVE; INSERT INTO t VALUES (2)",
        "PRAGMA journal_mode=MEMORY; BEGIN EXCLUSIVE; INSERT INTO t VALUES (2)",
        "PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; INSERT INTO t VALUES (2)",
    ],
)
def test_a_locked_database_is_named_and_gives_no_score_to_remember(lock, monkeypatch):
    monkeypatch.setattr(sandbox, "LOCK_SECONDS", 0.1)
    database(NUMBERS)
    grader = Grader(5)
    with closing(connect(lock)):
        age_files()
        with pytest.raises(UsageError, match=r"x\.db is locked"):
            questions("SELECT x FROM t").check_for_training()
        with pytest.raises(UsageError, match=r"x\.db is locked"):
            grader.grade("SELECT x FROM t", "SELECT x FROM t", "x.db")
    assert grader.grade("SELECT x FROM t", "SELECT x FROM t", "x.db") == 1
    assert questions().size("train") == 1


def test_a_locked_database_in_a_folder_stops_the_command_before_any_model_is_looked_for(refused, monkeypatch):
    monkeypatch.setattr(sandbox, "LOCK_SECONDS", 0.1)
    Path("other.db").write_bytes(database(NUMBERS).read_bytes())
    write_rows([{"question": "Q", "sql": "SELECT x FROM t", "db_id": "x"}])
    line = (flag.replace("TextData", "SQLData") for flag in sft_line("./absent"))
    with closing(connect("BEGIN EXCLUSIVE")):
        assert "x.db is locked" in refused("fit", *line, "--data.database=.")


def test_a_short_lock_is_waited_for_beyond_the_time_limit_of_a_query():
    database(NUMBERS)
    threading.Timer(1, connect("BEGIN EXCLUSIVE; INSERT INTO t VALUES (2)").close).start()
    assert Grader(0.2).grade("SELECT x FROM t", "SELECT x FROM t", "x.db") == 1


@pytest.mark.parametrize("settled", [False, True])
def test_changes_that_are_only_in_the_wal_file_are_seen(settled):
    grader = Grader(5)
    with closing(connect(f"PRAGMA journal_mode=WAL; {NUMBERS}")) as writer:
        if settled:
            age_files()
        assert questions("SELECT x FROM t", "SELECT y FROM later").size("train") == 1
        assert grader.grade("SELECT min(x) FROM t", "SELECT max(x) FROM t", "x.db") == 1
        writer.executescript("INSERT INTO t VALUES (2); CREATE TABLE later AS SELECT 1 AS y")
        if settled:
            os.utime("x.db-wal", (1, 1))
        assert grader.grade("SELECT min(x) FROM t", "SELECT max(x) FROM t", "x.db") < 1
        assert grader.grade("SELECT count(x) FROM t", "SELECT max(x) FROM t", "x.db") == 1
        assert shown_schema(questions()) == ["t(x)", "later(y)"]
        assert questions().size("train") == 2
