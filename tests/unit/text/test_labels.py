"""Single answers with a label: how KTO reads them, and how SFT keeps the bad ones out."""

import pandas as pd
import pytest

from litpolicy.data.text.pairs.unpaired import labelled_answers
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from support.models import chat, write_rows


def rows_with(labels, column="label"):
    return [{"prompt": f"{n}?", "completion": f"It is {n}.", column: label} for n, label in enumerate(labels)]


def read(rows, reading="labelled", **settings):
    path = rows if isinstance(rows, str) else write_rows(rows)
    data = TextData(path, val_fraction=0, test_fraction=0, **settings)
    splits = data.prepare(None, RowRequest(reading))
    data.check_for_training()
    examples = splits.examples("train", splits.file_rows("train").argsort())
    return [answer for example in examples for answer in labelled_answers(example)], data.account()


def verdicts(rows, reading="labelled", **settings):
    return [is_good for _, is_good in read(rows, reading, **settings)[0]]


@pytest.mark.parametrize("reading", ["labelled", "rows"])
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "FALSE"),
        ("label", 1.0, 0.0),
        ("label", "+1", "\N{MINUS SIGN}1"),
        ("label", "Thumbs Up", "thumbs-down"),
        ("label", "👍🏽", "👎️"),
        ("feedback", "positive", "negative"),
        ("rating", 1, -1),
        ("vote", "up", "down"),
        ("thumbs_down", False, True),
        ("what_they_clicked", "thumbsUp", "thumbsDown"),
    ],
)
def test_labels_as_products_log_them_are_read_from_json_and_from_a_table(column, good, bad, reading):
    rows = rows_with([good, bad, bad, good], column)
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    for source in (rows, "rows.csv"):
        answers, account = read(source, reading)
        assert [is_good for _, is_good in answers] == [True, False, False, True]
        assert not account.unread


@pytest.mark.parametrize(
    ("labels", "values", "expected"),
    [
        ([1, 0, -1], [1, -1], [True, False]),
        ([-1, 0, 1], [1, 0, -1], [False, True]),
        ([1, 2, 1], [2, 1], [False, True, False]),
        ([5, 4, 3, 2, 1], [5, 1], [True, True, False, False]),
        (["Kept", "edited"], ["kept", "edited"], [True, False]),
    ],
)
def test_labels_that_can_be_read_in_two_ways_are_refused_until_their_values_are_given(labels, values, expected):
    with pytest.raises(UsageError, match=r"Set data\.label_values"):
        read(rows_with(labels))
    assert verdicts(rows_with(labels), label_values=values) == expected


def test_a_row_without_a_verdict_is_counted_under_kto_and_trained_under_sft():
    rows = rows_with(["thumbs_up", "neutral", None, "thumbs_down", ""])
    answers, account = read(rows)
    assert answers == [("It is 0.", True), ("It is 3.", False)]
    assert {entry.reason: entry.count for entry in account.dropped} == {
        "their label is neither good nor bad": 1,
        "they have no label, and no pair of answers": 2,
    }
    assert verdicts(rows, "rows") == [True, True, True, False, True]


def test_sft_trains_on_a_sentiment_that_the_answers_name_and_asks_about_one_that_they_do_not():
    rows = rows_with(["positive", "negative"] * 2)
    with pytest.raises(UsageError, match="may judge its answer or name a class"):
        read(rows, "rows")
    assert verdicts(rows, "rows", columns={"label": "label"}) == verdicts(rows) == [True, False] * 2
    named = [row | {"completion": f"Review {row['prompt']} is {row['label']}."} for row in rows]
    assert verdicts(named, "rows") == [True] * 4


@pytest.mark.parametrize("cells", [[1, 5, 3], [0, 0, 0], ["Too long.", "bad", "👍"]])
def test_a_column_that_holds_no_verdicts_is_not_taken_for_the_label(cells):
    assert verdicts(rows_with(cells, "rating"), "rows") == [True] * 3
    with pytest.raises(UsageError, match=r"data\.columns\.label names its column.*It has: prompt, completion, rating"):
        read(rows_with(cells, "rating"))


@pytest.mark.parametrize(
    ("rows", "settings", "cause"),
    [
        ([row | {"vote": "up"} for row in rows_with([1, 0], "liked")], {}, "each of liked, vote may be its label"),
        (rows_with(["a", "c"]), {"label_values": ["a", "b"]}, "not in data.label_values"),
        (rows_with([True, False, True, "oops"]), {"reading": "rows"}, "line 4: its label is oops"),
        (rows_with([1, -1, "#REF!", 1], "rating"), {"reading": "rows"}, "line 3: its label is #REF!"),
        (rows_with([5, 0]), {"label_values": [5, 1]}, "its label is 0, which is not in data.label_values"),
        (rows_with([1, 0]), {"label_values": [1, True]}, "data.label_values takes"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], {"label_values": [1, 0]}, "would have no effect"),
        (rows_with([{"ok": 1}, {"ok": 0}], "user"), {}, "probably be read with --data.columns.label user.ok"),
        (rows_with([True, False]), {"reading": "pairs"}, "use KTO"),
        (rows_with([1, -1], "rating"), {"reading": "pairs"}, "use KTO"),
    ],
)
def test_each_refusal_names_its_remedy(rows, settings, cause):
    with pytest.raises(UsageError, match=cause):
        read(rows, **settings)


def test_a_label_is_found_by_a_dotted_path():
    rows = rows_with([{"vote": "down", "by": "Ann"}, {"vote": "up", "by": "Bo"}], "feedback")
    assert verdicts(rows, columns={"label": "feedback.vote"}) == [False, True]


def test_chats_pairs_and_rated_lists_give_labelled_answers():
    rows = [
        {"messages": chat("a?", "first", "b?", "last"), "label": False},
        {"prompt": "c?", "chosen": "good", "rejected": "bad"},
        {"prompt": "d?", "response_a": "lost", "response_b": "won", "winner": "b"},
        {"prompt": "e?", "answers": ["best", "middle", "worst", "as bad"], "ratings": [3, 2, 1, 1]},
    ]
    assert read(rows)[0] == [
        ([{"role": "assistant", "content": "last"}], False),
        *(("good", True), ("bad", False), ("lost", False), ("won", True)),
        *(("best", True), ("worst", False), ("as bad", False)),
    ]
