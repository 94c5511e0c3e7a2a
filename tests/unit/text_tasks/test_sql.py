import random
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from litpolicy.tasks.sql import shop
from litpolicy.tasks.sql.reward import Grader, bare_sql, compare
from litpolicy.tasks.sql.sandbox import QueryError, Result, run
from litpolicy.tasks.sql.ties import orders_its_result

GOLD = "SELECT name, price FROM products WHERE price > 150"


@pytest.fixture(scope="module")
def shop_bytes():
    shop.write_shop(file := Path("shop.sqlite"))
    return file.read_bytes()


@pytest.fixture
def database(shop_bytes):
    Path("data #1").mkdir()
    file = Path("data #1/shop?.sqlite")
    file.write_bytes(shop_bytes)
    return file


@pytest.fixture
def grade(database):
    grader = Grader(0.5)
    return lambda answer, gold=GOLD: grader.grade(answer, gold, str(database))


@pytest.mark.parametrize(
    "answer",
    [
        f"{GOLD};",
        f"Here it is:\n```sql\n{GOLD}\n```\nIt lists ```things```.",
        f"```SQLite\r\n{GOLD}",
        f"```{GOLD}```",
        f"{GOLD}\n```",
        f"{GOLD} ORDER BY name DESC -- any order will do",
        "select p.name as a, p.price * 3 / 3.0000000001 b from products p where not price <= 150",
        "WITH t AS (SELECT * FROM products) SELECT name, price FROM t, json_each('[150]') WHERE price > value",
    ],
)
def test_any_query_with_the_gold_rows_is_exact(grade, answer):
    assert grade(answer) == 1


def test_partial_credit_rises_with_the_overlap_and_stays_below_a_half(grade):
    answers = [
        "SELECT nme FROM products",
        "SELECT name FROM products",
        "SELECT name, price FROM products WHERE price < 150",
        "SELECT name, price FROM products",
        f"{GOLD} AND price < 190",
    ]
    scores = list(map(grade, answers))
    assert scores == sorted(set(scores))
    assert (scores[0], scores[-1] <= 0.5) == (0, True)
    assert grade(f"{GOLD} UNION ALL {GOLD}") <= 0.5  # rows are a multiset


def test_order_counts_only_where_the_gold_query_orders_its_result(grade):
    assert grade(f"{GOLD} ORDER BY price DESC", f"{GOLD} ORDER BY price") == pytest.approx(0.5)
    assert grade(f"{GOLD} ORDER BY price DESC", f"SELECT * FROM ({GOLD} ORDER BY price)") == 1
    assert orders_its_result("select a from (select 1 a) union select ')' order\n by 1")
    for sql in (
        "SELECT RANK() OVER (ORDER BY a)",
        "SELECT 'order by', \"order\", [order] -- order by",
        "SELECT order_id",
    ):
        assert not orders_its_result(sql)


@pytest.mark.parametrize("gold", [GOLD, "SELECT COUNT(*) FROM categories WHERE id = 1", f"{GOLD} AND stock < 0"])
def test_constants_and_empty_results_earn_nothing(grade, gold):
    assert grade(gold, gold) == 1
    lazy = ["SELECT 1", "SELECT 1, 1", "SELECT 1, 1 WHERE 0", "SELECT 2, 2 FROM products", "", "-- no", "```"]
    assert {grade(answer, gold) for answer in [*lazy, "SELECT name, price FROM products LIMIT 0"]} == {0}


def test_numbers_are_compared_within_rounding_in_any_order():
    def score(found, gold):
        results = (Result(len(rows[0]), rows, frozenset({("t", "c")})) for rows in (found, gold))
        return compare(*results, ordered=False)

    rng = random.Random(0)
    for _ in range(200):
        cells = [None, "a", b"a", 3, 0.5, 1.0000005, 1e9 / 7, rng.random()]
        gold = [tuple(rng.choices(cells, k=2)) for _ in range(rng.randint(1, 9))]
        noisy = [
            tuple(v * (1 + rng.uniform(-1e-13, 1e-13)) if isinstance(v, float) else v for v in row) for row in gold
        ]
        assert score(rng.sample(noisy, len(noisy)), gold) == 1
        assert score([*noisy[1:], (0.501, None)], gold) <= 0.5
    assert score([(3.0,)], [(3,)]) == 1
    assert score([(10**9 + 1,)], [(10**9,)]) < 0.5
    assert score([("3",)], [(3,)]) < 0.5


ENDLESS = "WITH RECURSIVE r(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM r)"


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM products",
        "UPDATE products SET price = 0 RETURNING name, price",
        f"{GOLD}; DROP TABLE products",
        "CREATE TEMP TABLE t AS SELECT 1",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'copy.db'",
        "PRAGMA query_only=0",
        "SELECT * FROM pragma_database_list",
        "SELECT load_extension('absent')",
        "BEGIN EXCLUSIVE",
        f"{ENDLESS} SELECT COUNT(*) FROM r",
        f"{ENDLESS} SELECT x FROM r",
        f"{ENDLESS} SELECT randomblob(900000) FROM r ORDER BY 1",
        "SELECT zeroblob(1000000000)",
        "SELECT hex(zeroblob(500000)) FROM orders",
        "WITH RECURSIVE r(x) AS (SELECT 'a' UNION ALL SELECT x || x FROM r) SELECT max(length(x)) FROM r",
        # One function call, in which SQLite never looks at the clock.
        "SELECT trim(hex(zeroblob(400000)), replace(hex(zeroblob(25000)), '0', 'x') || '0')",
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
        "SELECT '\0'",
        "SELECT '\ud800'",
    ],
    ids=lambda sql: ascii(sql[-40:]),
)
def test_harmful_sql_fails_within_the_limit_and_changes_nothing(database, grade, sql):
    before, start = database.read_bytes(), time.monotonic()
    with pytest.raises(QueryError):
        run(database, sql, 0.2)
    assert time.monotonic() - start < 10
    assert grade(GOLD) == 1
    assert database.read_bytes() == before
    assert [file for file in Path().rglob("*") if file.is_file()] == [database]


@pytest.mark.parametrize("sql", ["DELETE FROM products", f"{ENDLESS} SELECT COUNT(*) FROM r"])
def test_a_refused_or_endless_query_scores_zero(database, sql):
    assert Grader(0.1).grade(sql, GOLD, str(database)) == 0


def test_a_database_in_wal_mode_is_read_whole_and_gets_no_new_files(database):
    with closing(sqlite3.connect(database, isolation_level=None)) as writer:
        writer.executescript("PRAGMA journal_mode=WAL; INSERT INTO categories VALUES (99, CAST(x'ff' AS TEXT))")
        assert run(database, "SELECT name, x'01' FROM categories WHERE id = 99", 5).rows == [("\udcff", b"\x01")]
    assert run(database, "SELECT COUNT(*) FROM categories", 5).rows == [(9,)]
    assert list(database.parent.iterdir()) == [database]


def test_every_shop_question_is_distinct_and_has_rows(database):
    rows = list(shop.questions())
    assert len({row["question"] for row in rows}) == len({row["sql"] for row in rows}) == len(rows) > 500
    assert {row["task_name"] for row in rows} == {"filter", "join", "window"}
    for row in rows:
        assert bare_sql(row["sql"]) == row["sql"]
        assert run(database, row["sql"], 5).rows not in ([], [(None,)]), row
