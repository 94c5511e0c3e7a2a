"""Rows that could be trained as something else than they say. Each is read rightly, or refused with its remedy."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest

from litpolicy.data.text.splits.request import RowRequest
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from support.models import chat, write_rows

ASK, RIGHT, WRONG = chat("What is 2 times 3?"), chat("", "It is 6.")[1:], chat("", "It is 7.")[1:]
PLAIN = {"messages": ASK + RIGHT}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "multiply", "arguments": {"a": 2, "b": 3}}]}
RESULT = {"role": "tool", "content": "6"}


def read(rows, reading="rows", *, as_csv=False, **settings):
    """Return the examples in the order of the file, and the data."""
    if as_csv:
        pd.DataFrame(rows).to_csv("rows.csv", index=False)
    data = TextData("rows.csv" if as_csv else write_rows(rows), val_fraction=0, test_fraction=0, **settings)
    data.prepare(None, RowRequest(reading))
    data.check_for_training()
    return data.text_splits.examples("train", data.text_splits.file_rows("train").argsort()), data


def exchanges(rows, reading="rows", **settings):
    return [(example.prompt, example.completion) for example in read(rows, reading, **settings)[0]]


def better(rows, **settings):
    return [one.answers[chosen] for one in read(rows, "pairs", **settings)[0] for chosen, _ in one.pairs]


def counted(data):
    return " ".join(str(entry) for entry in (*data.account().dropped, *data.account().partly_used))


def refusal(rows, reading="rows", **settings):
    with pytest.raises(UsageError) as error:
        read(rows, reading, **settings)
    assert len(str(error.value)) <= 480
    return str(error.value)


# Pictures


@pytest.mark.parametrize(
    "picture",
    [
        {"file_name": "2.jpeg"},
        {"output_image": "2.png"},
        {"extra": "data:image/png;base64,AAAA"},
        {"videos": '["clip.mp4"]'},
    ],
    ids=str,
)
def test_media_without_a_role_are_refused_until_its_column_is_ignored(picture):
    (name,) = picture
    assert f"'{name.lower()}' holds pictures" in refusal([PLAIN | picture])
    assert exchanges([PLAIN | picture], ignore=[name]) == [(ASK, RIGHT)]


@pytest.mark.parametrize("reading", ["pairs", "prompts", "requests", "starts"])
def test_sound_is_refused_under_every_algorithm(reading):
    row = {"prompt": ASK, "chosen": RIGHT, "rejected": WRONG, "audio": ["2.wav"]}
    assert "data.ignore" in refusal([row], reading)


def test_pictures_as_bytes_or_within_turns_are_not_passed_over():
    pd.DataFrame([PLAIN | {"scan": {"bytes": b"\x89PNG\r\n", "path": None}}]).to_parquet("rows.parquet")
    with pytest.raises(UsageError, match="'scan' holds pictures"):
        TextData("rows.parquet").check_for_training()
    assert "'images' holds pictures" in refusal([{"messages": [ASK[0] | {"images": ["2.png"]}, *RIGHT]}])
    part = {"type": "audio", "audio": "2.wav", "text": ""}
    assert "must be text" in refusal([{"messages": [{"role": "user", "content": [part]}, *RIGHT]}])
    assert "must be text" in refusal([{"messages": [*ASK, CALL, RESULT | {"content": [part]}, *RIGHT]}])
    assert "place of a picture" in refusal([{"id": 2, "messages": chat("<image>\nHow many?", "2")}])


def test_text_about_pictures_is_read():
    others = {"image": "python:3.11", "images": [], "has_image": False, "image_prompt": "a cat", "avatar": "me.png"}
    rows = [{"messages": chat("What does <image> do in SVG?", "It embeds a.png"), "answer": "a.png", **others}]
    assert len(exchanges([*rows, PLAIN | {"answer": "6"}])) == 2


# Winners


def judged(winners, names=("response_1", "response_2"), column="winner"):
    return [
        {"prompt": f"{number}?", names[0]: "first", names[1]: "second", column: winner}
        for number, winner in enumerate(winners)
    ]


@pytest.mark.parametrize(
    ("winners", "values", "expected"),
    [
        ([1, 0, 1], [0, 1], ["second", "first", "second"]),
        ([1.0, 0.0], [1, 0], ["first", "second"]),
        ([0, 1] * 3 + [2], [0, 1, 2], ["first", "second"] * 3),
        ([1, -1, 2, 0], [-3, 3], ["second", "first", "second"]),
        (["(1)", "2", "n/a"], [-3, 3], ["first", "second"]),
        ([1.97, "1,02", 1.5], [1, 2], ["second", "first"]),
        ([True, False], [True, False], ["first", "second"]),
        (["Right", "left", "tie", None], ["left", "right"], ["second", "first"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("as_csv", [False, True])
def test_a_winner_that_can_be_read_in_two_ways_is_refused_until_its_values_are_given(winners, values, expected, as_csv):
    assert "data.winner_values" in refusal(judged(winners), "pairs", as_csv=as_csv)
    assert better(judged(winners), winner_values=values, as_csv=as_csv) == expected


@pytest.mark.parametrize(
    ("winners", "names"),
    [
        (["A>B"], ("response_a", "response_b")),
        ([0, 1, -1], ("response_0", "response_1")),
        (["−1"], ("output1", "output2")),
    ],
)
def test_a_winner_is_not_read_by_its_last_character(winners, names):
    assert "data.winner_values" in refusal(judged(winners, names), "pairs")


def test_winners_that_name_their_answers_need_no_key():
    assert better(judged([0, 1, "2.0", "Response 1", "response_2", "tie"])) == ["first", "second"] * 2
    assert better(judged([1, 0], ("response_0", "response_1"))) == ["second", "first"]
    one_hot = [row | {"winner_tie": tie} for row, tie in zip(judged([1, 0, 0]), (0, 0, 1), strict=True)]
    assert better(one_hot, winner_values=[1, 0]) == ["first", "second"]


@pytest.mark.parametrize("seed", range(5))
def test_of_two_winner_values_the_nearer_wins(seed):
    rng = random.Random(seed)
    first, second = rng.sample(range(-9, 9), 2)
    shares = [0.5, 1.5, *(rng.randint(0, 10) / 10 for _ in range(20))]  # of the way from the first to the second
    rows = judged([first + share * (second - first) for share in shares])
    examples, data = read(rows, "pairs", winner_values=[first, second])
    assert [one.completion for one in examples] == ["second" if x > 0.5 else "first" for x in shares if x != 0.5]
    assert "1 row: their winner lies outside data.winner_values" in counted(data)


@pytest.mark.parametrize("values", [[1], [1, "1.0"], [0, 1, 2, 3]])
def test_winner_values_must_tell_the_answers_apart(values):
    with pytest.raises(UsageError, match=r"data\.winner_values takes"):
        TextData("rows.jsonl", winner_values=values)


# Mapped roles

SIDES = {"prompt": "post", "chosen": "reply_A", "rejected": "reply_B"}


def sides(*labels):
    return [{"post": f"{n}?", "reply_A": "first", "reply_B": "second", "labels": x} for n, x in enumerate(labels)]


@pytest.mark.parametrize("reading", ["rows", "pairs"])
def test_a_mapped_winner_decides_between_chosen_and_rejected(reading):
    columns = SIDES | {"winner": "labels"}
    expected = [("0?", "second"), ("1?", "first")]
    assert "data.winner_values" in refusal(sides(0, 1), reading, columns=columns)
    assert exchanges(sides(0, 1, None), reading, columns=columns, winner_values=[1, 0]) == expected
    assert exchanges(sides("B", "A"), reading, columns=columns) == expected
    assert "data.columns.winner" in refusal(sides(0, 1), reading, columns=SIDES)
    assert exchanges(sides(1, 1), reading, columns=SIDES) == [("0?", "first"), ("1?", "first")]


def test_mapped_ratings_decide_between_answers_that_are_named_by_position():
    rows = [row | {"score_A": score, "score_B": 3} for row, score in zip(sides(0, 1), (1, 5), strict=True)]
    ratings = {"chosen_rating": "score_A", "rejected_rating": "score_B"}
    assert better(rows, columns=SIDES | ratings) == ["second", "first"]


@pytest.mark.parametrize(
    ("role", "name", "reading"),
    [
        *((role, "extra", "rows") for role in ("input", "history", "rating", "rank", "answers", "margin")),
        *((role, "extra", "pairs") for role in ("label", "rating", "completion", "text")),
        *((role, "extra", "prompts") for role in ("winner", "label", "margin")),
        *((role, "misspelt", "rows") for role in ("system", "tools", "weight", "winner")),
        ("rating", "extra", "starts"),
    ],
)
def test_a_mapped_role_that_would_have_no_effect_is_refused(role, name, reading):
    row = {"prompt": ASK, "chosen": RIGHT, "rejected": WRONG, "extra": 1}
    columns = {role: name} | ({"prompt": "prompt"} if role == "text" else {})
    assert f"data.columns.{role} names {name}" in refusal([row], reading, columns=columns)


def test_a_mapped_role_need_not_be_in_every_row_and_wins_over_a_name():
    rows = [{"prompt": "a"}, {"prompt": "b", "rules": "Be brief."}]
    assert exchanges(rows, "prompts", columns={"system": "rules"}) == [("a", None), ("Be brief.\n\nb", None)]
    assert exchanges([{"prompt": "a", "response": "b", "best": "c"}], columns={"chosen": "best"}) == [("a", "c")]
    for messages in (ASK, ASK + WRONG):
        assert exchanges([{"messages": messages, "gold": "It is 6."}], columns={"completion": "gold"}) == [(ASK, RIGHT)]
    assert "goes with a chat" in refusal([{"prompt": "a", "apis": [{"name": "f"}]}], columns={"tools": "apis"})
    assert "data.winner_values would have no effect" in refusal([PLAIN], winner_values=[0, 1])


# JSON within a cell


@pytest.mark.parametrize(
    "wrap",
    [
        lambda turns: json.dumps({"messages": turns}),
        lambda turns: {"conversation": turns, "id": 7},
        lambda turns: json.dumps({"body": {"messages": turns}}),
        lambda turns: json.dumps(json.dumps(turns)),
        lambda turns: json.dumps([{"role": turn["role"], "text": turn["content"]} for turn in turns]),
        lambda turns: repr(turns),
        lambda turns: repr(turns).replace("}, {", "}\n {"),
    ],
)
def test_a_conversation_is_found_within_its_cell(wrap):
    whole = {"chosen": wrap(ASK + RIGHT), "rejected": wrap(ASK + WRONG)}
    for reading in ("rows", "pairs", "prompts"):
        assert exchanges([whole], reading) == [(ASK, RIGHT)]
    rows = [
        {"text": wrap(ASK + RIGHT)},
        {"messages": wrap(ASK + RIGHT)},
        {"prompt": wrap(ASK), "completion": wrap(RIGHT)},
    ]
    rows += [
        {"instruction": wrap(ASK), "output": "It is 6."},
        {"instruction": ASK[0]["content"], "output": wrap(RIGHT)},
    ]
    assert exchanges(rows) == [(ASK, RIGHT)] * 5


def test_what_a_cell_holds_beside_its_conversation_is_used_counted_or_refused():
    tools = [{"type": "function", "function": {"name": "multiply", "parameters": {}}}]
    (example,), data = read([{"text": json.dumps(PLAIN | {"tools": tools, "system": "Be brief.", "model": "m"})}])
    assert (example.tools, example.prompt[0]["content"]) == (tools, "Be brief.")
    assert "'model' beside their messages is not read" in counted(data)
    cell = json.dumps({"chat": ASK, "task": "Rate this chat."})
    assert "'task' beside a conversation" in refusal([{"prompt": cell, "completion": "5"}])
    assert exchanges([{"prompt": cell, "completion": "5"}], ignore=["chat"]) == [(cell, "5")]
    assert "cut off or malformed" in refusal([{"prompt": "a", "completion": json.dumps(PLAIN)[:-20]}])


@pytest.mark.parametrize(
    "wrap", [lambda text: [text], lambda text: {"text": text}, lambda text: [{"type": "text", "text": text}]]
)
def test_a_column_that_only_wraps_its_text_gives_that_text(wrap):
    row = {"prompt": "Six?", "response_a": "no", "response_b": "yes"}
    wrapped = {name: json.dumps(wrap(text)) for name, text in row.items()} | {"winner": "b"}
    assert exchanges([wrapped], "pairs", as_csv=True) == [("Six?", "yes")]
    assert exchanges([{"prompt": "Six?", "completion": json.dumps(wrap("It is six."))}]) == [("Six?", "It is six.")]


def test_a_row_that_wraps_several_turns_is_counted():
    _, data = read([{"prompt": '["Six?"]'}, {"prompt": '["Six?", "Sure?"]'}], "prompts")
    assert "1 row: a cell lists several texts" in counted(data)


@pytest.mark.parametrize(
    "cells",
    [
        [("Name the city.", '["New York"]')],
        [("Quote it.", '["It is six."]'), ("Quote both.", '["It is six.", "It is not."]')],
        [('["b", "a"]', '["a", "b"]'), ('["a"]', '["a"]'), ('["c", "a"]', '["a", "c"]')],
        [("Answer in JSON.", '{"answer": "It is six."}'), ("Tag it.", '[{"type": "PLACE", "text": "Rome"}]')],
        [("Write a chat as JSON.", json.dumps(PLAIN))],
        [(json.dumps(ASK + RIGHT) + "\nRate that chat.", "5")],
    ],
)
def test_json_that_is_meant_to_be_learnt_stays_text(cells):
    assert exchanges([{"prompt": prompt, "completion": answer} for prompt, answer in cells]) == cells


# Tool calls


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"apis": [{"request": {"api_name": "multiply", "parameters": {"a": 2}}, "response": {"product": 6}}]}, "apis"),
        ({"toolCalls": "multiply(a=2, b=3)"}, "toolCalls"),
        ({"additional_kwargs": {"tool_calls": CALL["tool_calls"]}}, "additional_kwargs"),
        ({"steps": json.dumps([{"tool": "multiply", "args": [2, 3]}])}, "steps"),
        ({"tool": "multiply", "arguments": {"a": 2}}, "arguments"),
        ({"tool_calls": [CALL["tool_calls"][0] | {"result": "six"}]}, "result"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls_in_a_field_that_is_not_read_are_refused(fields, name):
    row = {"messages": [*ASK, RIGHT[0] | fields]}
    assert f"'{name}' holds tool calls" in refusal([row])
    assert len(exchanges([row], ignore=[name])) == 1


def test_unread_calls_are_refused_only_where_the_model_would_miss_them():
    calling = RIGHT[0] | {"api_calls": CALL["tool_calls"]}
    assert exchanges([{"messages": [*ASK, calling]}], "prompts")[0][0] == ASK
    assert "'api_calls'" in refusal([{"messages": [*ASK, calling, *ASK]}], "prompts")
    assert "'api_calls'" in refusal([{"prompt": ASK, "chosen": RIGHT, "rejected": [calling | WRONG[0]]}], "pairs")
    column = {"tool_calls": CALL["tool_calls"]}
    assert "'tool_calls'" in refusal([PLAIN | column])
    assert len(exchanges([{"messages": [*ASK, CALL]} | column])) == 1
    labels = {"action": "inform", "tool_calls": [], "num_tool_calls": 3, "metadata": {"name": "Ann", "turn": 2}}
    assert len(exchanges([{"messages": [*ASK, RIGHT[0] | labels]}])) == 1


# Solved episodes

HISTORY = [*chat("Hello.", "Hello."), *ASK]


@pytest.mark.parametrize("reading", ["requests", "starts"])
def test_the_prompt_of_an_agent_ends_at_the_last_turn_of_the_user(reading):
    as_text = chat("", "<tool_call>…</tool_call>", "<tool_response>6</tool_response>", "6")[1:]
    rows = [{"messages": [*HISTORY, *rest]} for rest in ([CALL, RESULT, *RIGHT], [CALL, RESULT] * 2, as_text)]
    rows += [{"prompt": [*HISTORY, CALL, RESULT], "completion": "6"}, {"prompt": [*HISTORY, CALL, RESULT, *RIGHT]}]
    rows += [{"chosen": [*HISTORY, CALL, RESULT, *RIGHT], "prompt": ASK[0]["content"]}]
    examples, data = read(rows, reading)
    assert [example.prompt for example in examples] == [HISTORY] * 6
    assert "their prompt is cut" in counted(data)


def test_results_stay_in_a_prompt_that_needs_them_but_an_answer_never_does():
    for row, reading in [
        ({"messages": [*ASK, CALL, RESULT, *RIGHT]}, "prompts"),
        ({"prompt": [*ASK, CALL, RESULT]}, "requests"),
    ]:
        (example,), data = read([row], reading)
        assert example.prompt[-1] == RESULT
        assert "their prompt holds tool calls and results" in counted(data)
    assert exchanges([{"prompt": ASK + RIGHT}], "prompts") == [(ASK, RIGHT)]


def test_the_prompt_within_two_transcripts_ends_before_their_answers():
    asked = "Human: What is 2 times 3?\n\nAssistant:"
    assert exchanges([{"chosen": f"{asked} It is 6.", "rejected": f"{asked} It is 7."}], "prompts")[0][0] == asked


# Other parts of a row


@pytest.mark.parametrize(
    "beside", [{"context": "Ann has two boxes of three."}, {"history": [["Hi", "Hello."]]}], ids=str
)
def test_context_that_a_prompt_lacks_is_refused_until_it_is_joined(beside):
    row = {"query": "How many?", "response": "6"} | beside
    assert "data.columns.instruction" in refusal([row])
    ((prompt, _),) = exchanges([row], columns={"instruction": "query"})
    assert prompt != chat("How many?")
    assert len(exchanges([row | {"query": "Hi. Ann has two boxes of three. How many?"}])) == 1


def test_two_columns_of_one_name_are_refused_where_they_differ():
    Path("rows.csv").write_text("prompt,response,note,note,Response\na,b,c,d,b\ne,f,g,h,i\n")
    with pytest.raises(UsageError, match="line 3 has two different cells under the name 'response'"):
        TextData("rows.csv").check_for_training()


# Weights


@pytest.mark.parametrize("mark", [{"weight": 0.3}, {"loss_scale": "2", "train": True}])
def test_a_turn_that_is_to_count_in_part_is_refused(mark):
    row = {"messages": [*ASK, RIGHT[0] | mark, *ASK, *RIGHT]}
    assert "data.ignore" in refusal([row])
    assert "has a weight of" in refusal([{"prompt": ASK, "chosen": [RIGHT[0] | mark], "rejected": WRONG}], "pairs")
    assert len(exchanges([row], ignore=list(mark))) == len(exchanges([row], "prompts")) == 1


@pytest.mark.parametrize("reading", ["rows", "pairs"])
@pytest.mark.parametrize(("name", "columns"), [("weight", {}), ("sample_weight", {}), ("w", {"weight": "w"})])
def test_a_rows_weight_is_honoured_or_refused(reading, name, columns):
    def weighted(*weights):
        return [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no", name: x} for n, x in enumerate(weights)]

    examples, data = read(weighted(0, 1), reading, columns=columns)
    assert [example.prompt for example in examples] == ["1?"]
    assert "1 row: their weight is 0" in counted(data)
    assert f"its '{name}' is 0.3" in refusal(weighted(1, 0.3), reading, columns=columns)
    assert len(exchanges(weighted(0.3, 0.3), reading, columns=columns)) == 2


def test_a_weight_that_is_a_measure_or_a_rewards_business_is_left_alone():
    for weights, reading in [((72.5, 64), "rows"), (("1 kg", "0 kg"), "rows"), ((0.3, 0), "prompts")]:
        assert len(exchanges([PLAIN | {"weight": weight} for weight in weights], reading)) == 2
