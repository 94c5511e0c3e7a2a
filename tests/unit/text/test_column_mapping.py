"""Dotted paths, the layouts that are known by name, and the flags that a refusal suggests."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from litpolicy.data.readers.tables import Table
from litpolicy.data.roles import RoleFinder
from litpolicy.data.text.columns.renaming import with_roles_as_names
from litpolicy.data.text.layouts.dotted import ABSENT, follow
from litpolicy.data.text.sources import generated_rows
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from litpolicy.tasks.rewards import math_answer
from support.models import chat, grpo_line, pair_line, save_model, sft_line, write_rows
from support.running import UNSCORED, cli

# A question, its two answers, and whether the first is the better.
CASES = [
    (f"What's {n} plus 1?", f"It is {n + 1 + n % 2}.", f'It is "{n + 2 - n % 2}", I say.', n % 2 == 0) for n in range(4)
]
PAIRS = [(q, *((a, b) if wins else (b, a))) for q, a, b, wins in CASES]
FORMATS = ("jsonl", "parquet", "windows", "printed")


def said(text):
    return chat("", text)[1:]


def saved(rows, form):
    """Write rows as JSON, as Parquet, as a spreadsheet on Windows would, or as pandas prints what Parquet held."""
    if form == "jsonl":
        return write_rows(rows)
    table = pd.DataFrame(rows)
    if form == "windows":
        table = table.map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell)
        table.to_csv("rows.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
        return "rows.csv"
    table.to_parquet("rows.parquet")
    pd.read_parquet("rows.parquet").to_csv("rows.csv")
    return "rows.parquet" if form == "parquet" else "rows.csv"


def read(path, reading="pairs", **settings):
    data = TextData(path, val_fraction=0, test_fraction=0, **settings)
    data.prepare(None, RowRequest(reading))
    data.check_for_training()
    return data.text_splits.examples("train", data.text_splits.file_rows("train").argsort()), data


def text(part):
    return part if isinstance(part, str) else " ".join(turn["content"] for turn in part)


def compared(path, **settings):
    examples, _ = read(path, **settings)
    return [tuple(map(text, (one.prompt, one.answers[a], one.answers[b]))) for one in examples for a, b in one.pairs]


def refusal(path, reading="pairs", **settings):
    with pytest.raises(UsageError) as error:
        read(path, reading, **settings)
    return str(error.value)


def suggested(message):
    """Return the flags of a message: one list of them, or one for each way in which its winner could be meant."""
    flags = re.findall(r"--data\.(?:columns\.\w+|winner_values) (?:'[^']*'|[^\s']+)", message.partition("It has:")[2])
    columns = [word for flag in flags if "columns" in flag.split()[0] for word in shlex.split(flag)]
    return [columns + shlex.split(flag) for flag in flags if "winner_values" in flag] or [columns]


def as_settings(flags):
    keys = dict(zip(flags[::2], flags[1::2], strict=True))
    values = json.loads(keys.pop("--data.winner_values", "null"))
    return {"columns": {key.rpartition(".")[2]: name for key, name in keys.items()}, "winner_values": values}


# Dotted paths


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("a.0.b", 1),
        ("a.-1.b", 2),
        ("A.1.B", 2),
        ("json.x.1", "q"),
        ("printed.x.1", "it's"),
        ("printed.n", 3),
        ("numbers.1", 4.5),
        ("with.dots.0", "yes"),
        ("empty.x.0", None),
        ("a.2.b", ABSENT),
        ("a.b", ABSENT),
        ("a.0.b.c", ABSENT),
        ("code.x", ABSENT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_path_leads_into_objects_lists_and_their_text(path, found):
    row = {"a": [{"b": 1}, {"b": 2}], "json": '{"x": "[\\"p\\", \\"q\\"]"}', "with.dots": ["yes"], "empty": ""}
    row |= {"printed": """{'x': array(['p', "it's"], dtype=object), 'n': np.int64(3)}""", "numbers": "[1.  4.5]"}
    assert follow(row | {"code": "{'x': print(1)}"}, path) == found


TOOLS = [{"name": "add", "parameters": {}}]
ALPACA = {"instruction": "Add.", "input": "1 and 2", "completion": "3", "system": "Be brief.", "history": [["a", "b"]]}


@pytest.mark.parametrize(
    ("row", "reading"),
    [
        (ALPACA | {"tools": TOOLS, "chat_template_kwargs": {"brief": True}, "label": True, "weight": 1}, "rows"),
        ({"messages": chat("Add.", "3")}, "rows"),
        ({"text": "One and two."}, "rows"),
        ({"prompt": "Add.", "chosen": "3", "rejected": "4", "chosen_rating": 2, "rejected_rating": 1}, "pairs"),
        ({"prompt": "Add.", "answers": ["4", "3"], "rank": [2, 1], "margin": 0.5}, "pairs"),
        ({"prompt": "Add.", "answers": ["4", "3"], "rating": [2, 5]}, "pairs"),
    ],
)
def test_every_role_can_be_a_path(row, reading):
    (flat,), _ = read(write_rows([row]), reading, columns={role: role for role in row})
    nested = write_rows([{"input": json.dumps([{"output": row}])}], "nested.jsonl")
    (found,), data = read(nested, reading, columns={role: f"input.0.output.{role}" for role in row})
    assert vars(found) | {"columns": None} == vars(flat) | {"columns": None}
    assert data.account().unread == []


def test_what_a_path_passes_over_is_listed_or_refused():
    row = {"data": {"q": "Add.", "note": "x"}, "turns": ["Hi.", "Three.", "Four."]}
    columns = {"prompt": "data.q", "completion": "turns.-1", "system": "turns.1"}
    (example,), data = read(write_rows([row]), "rows", columns=columns)
    assert (example.prompt, example.completion, example.columns) == ("Three.\n\nAdd.", "Four.", row)
    assert data.account().unread == ["data.note", "turns.others"]
    row["data"]["image"] = "cat.png"
    assert "'data_image' holds pictures" in refusal(write_rows([row]), "rows", columns=columns)
    assert len(read(write_rows([row]), "rows", columns=columns, ignore=["data.image"])[0]) == 1


def test_a_path_leads_into_each_listed_answer_and_into_rows_that_are_joined():
    answers = [
        {"response": word, "score": -n, "marks": {"help": {"Rating": n}}} for n, word in enumerate(["no", "yes"])
    ]
    columns = {"rating": "marks.help.Rating"}
    assert compared(write_rows([{"prompt": "?", "completions": answers}]), columns=columns) == [("?", "yes", "no")]
    assert compared(write_rows([{"prompt": "?"} | one for one in answers]), columns=columns) == [("?", "yes", "no")]


def test_other_tasks_follow_a_path_or_refuse_it():
    rows = with_roles_as_names(generated_rows(0, lambda: [{"gold": '{"sql": ["SELECT 1"]}'}]), {"sql": "gold.sql.-1"})
    assert next(rows.rows())[1]["sql"] == "SELECT 1"
    table = Table.of(pd.DataFrame({"bar": [{"c": 1}], "bar.o": [2]}), "bars")
    RoleFinder({"close": ()}, {"close": "bar.o"}).check(table)
    with pytest.raises(UsageError, match="is a path into the column bar of bars, but only text"):
        RoleFinder({"close": ()}, {"close": "bar.c"}).check(table)


# Layouts that are known by name

NAMED = {
    "openai": lambda q, a, b, wins: {
        "input": {"messages": chat(q), "parallel_tool_calls": True},
        "preferred_output": said(a if wins else b),
        "non_preferred_output": said(b if wins else a),
    },
    "swift": lambda q, a, b, wins: {"messages": chat(q, a if wins else b), "rejected_response": b if wins else a},
    "swift exchanges": lambda q, a, b, wins: {
        "messages": chat(q, a if wins else b),
        "rejected_messages": chat(q, b if wins else a),
    },
    "swift query": lambda q, a, b, wins: {"query": q, "response": (b, a)[wins], "rejected_response": (a, b)[wins]},
    "arena": lambda q, a, b, wins: {
        "model_a": "x",
        "model_b": "y",
        "prompt": [q],
        "response_a": [a],
        "response_b": [b],
        "winner_model_a": int(wins),
        "winner_model_b": int(not wins),
        "winner_tie": 0,
    },
    "arena chats": lambda q, a, b, wins: {
        "conversation_a": chat(q, a),
        "conversation_b": chat(q, b),
        "winner": "model_a" if wins else "model_b",
    },
    "shp": lambda q, a, b, wins: {"history": q, "human_ref_A": a, "human_ref_B": b, "labels": int(wins)},
    "helpsteer2": lambda q, a, b, wins: {
        "prompt": q,
        "response_1": a,
        "response_2": b,
        "preference_strength": -1 if wins else 3,
        "preference_statement": "One is better.",
    },
    "helpsteer3": lambda q, a, b, wins: {
        "context": chat(q),
        "response1": a,
        "response2": b,
        "overall_preference": -2 if wins else 1,
    },
    "pku": lambda q, a, b, wins: {
        "prompt": q,
        "response_0": a,
        "response_1": b,
        "better_response_id": int(not wins),
        "safer_response_id": int(wins),
    },
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("layout", NAMED)
def test_a_common_layout_needs_no_flags(layout, form):
    assert compared(saved([NAMED[layout](*case) for case in CASES], form)) == PAIRS


@pytest.mark.parametrize("layout", ["openai", "swift", "arena", "shp", "helpsteer3"])
def test_other_algorithms_get_the_better_answer_or_none(layout):
    path = write_rows([NAMED[layout](*case) for case in CASES])
    assert [(text(one.prompt), text(one.completion)) for one in read(path, "rows")[0]] == [pair[:2] for pair in PAIRS]
    assert [len(one.pairs) for one in read(path, "labelled")[0]] == [1] * len(PAIRS)
    for one, (question, better, _) in zip(read(path, "prompts")[0], PAIRS, strict=True):
        assert (text(one.prompt), text(one.completion or better)) == (question, better)


def test_a_named_layout_keeps_ties_tools_and_repeated_turns_and_yields_to_the_user():
    rows = [NAMED["arena"](*case) for case in CASES]
    tie = rows[0] | {"winner_model_a": 0, "winner_tie": 1}
    assert compared(write_rows([tie, *rows])) == PAIRS
    swapped = {"chosen": "response_b", "rejected": "response_a", "winner": "winner_model_b"}
    assert compared(write_rows(rows), columns=swapped, winner_values=[1, 0]) == PAIRS
    row = NAMED["openai"](*CASES[0])
    row["input"]["tools"] = TOOLS
    assert read(write_rows([row]))[0][0].tools[0]["function"]["name"] == "add"
    row = {"messages": chat("Go on.", "One.", "Go on.", "Two."), "rejected_response": "Six."}
    assert compared(write_rows([row])) == [("Go on. One. Go on.", "Two.", "Six.")]


def test_a_cell_that_a_spreadsheet_cut_off_costs_only_its_row():
    rows = [NAMED["arena"](*case) for case in CASES * 2]
    path = saved([*rows, rows[0] | {"prompt": '["What'}, rows[0] | {"response_a": '["It'}], "windows")
    assert compared(path) == PAIRS * 2
    account = read(path)[1].account()
    assert ([entry.count for entry in account.dropped], account.unread) == ([2], ["model_a", "model_b"])


def test_a_lone_instance_is_an_alpaca_row():
    (example,), data = read(
        write_rows([{"instruction": "Add.", "instances": [{"input": "1, 2", "output": "3"}]}]), "rows"
    )
    assert (example.prompt, example.completion, data.account().unread) == (chat("Add.\n\n1, 2"), said("3"), [])


@pytest.mark.parametrize("form", [*FORMATS, "flattened"])
@pytest.mark.parametrize("gold", ["6", ["6", "six"]], ids=str)
def test_a_nested_gold_reaches_math_answer(gold, form):
    rows = [{"prompt": chat("Six?"), "reward_model": {"style": "rule", "ground_truth": gold}, "extra_info": {"n": 1}}]
    path = write_rows(pd.json_normalize(rows).to_dict("records")) if form == "flattened" else saved(rows, form)
    (example,), _ = read(path, "prompts")
    assert example.prompt == chat("Six?")
    assert math_answer(["6", "7"], [example.columns["answer"]] * 2) == [1, 0]


# The flags that a refusal suggests

UNNAMED = {
    "soft": lambda q, a, b, wins: {"instruction": q, "output_1": a, "output_2": b, "preference": (1.9, 1.05)[wins]},
    "label studio": lambda q, a, b, wins: {
        "id": len(a),
        "annotations": [{"completed_by": 1 + wins, "result": [{"value": {"selected": ("right", "left")[wins]}}]}],
        "predictions": [{"result": [{"value": {"selected": ("left", "right")[wins]}}]}],
        "data": {"prompt": q, "answer1": a, "answer2": b},
    },
    "argilla": lambda q, a, b, wins: {
        "instruction": q,
        "response-1": a,
        "response-2": b,
        "preference.suggestion": "response-1",
        "preference.responses": [("response-2", "response-1")[wins]],
        "preference.responses.users": [q[7]],
    },
    "words": lambda q, a, b, wins: {"Post": q, "Reply 1": a, "Reply 2": b, "Verdict": ("Reply B", "Reply A")[wins]},
    "indexed": lambda q, a, b, wins: {
        "info": {"id": "t3", "post": q},
        "summaries": [{"text": a, "policy": "x"}, {"text": b, "policy": "y"}],
        "choice": int(not wins),
    },
    "scores": lambda q, a, b, wins: {
        "question": {"id": "t3", "full_text": q},
        "answer_0": a,
        "answer_1": b,
        "tokens_0": 9,
        "tokens_1": 8,
        "score_0": (-0.5, 1.0)[wins],
        "score_1": (0.5, -1.0)[wins],
    },
    "one-hot": lambda q, a, b, wins: {"q": q, "reply_a": a, "reply_b": b, "a_wins": wins, "b_wins": not wins},
    "good and bad": lambda q, a, b, wins: {"task": q, "bad_reply": (a, b)[wins], "good_reply": (b, a)[wins]},
    "a long list": lambda q, a, b, wins: {
        "problem": q,
        "tries": [{"reply": one, "reward": value} for one, value in ((a, 1.0 * wins), (b, 0.5), (b, None))],
    },
}
EITHER_WAY = {
    "labels": lambda q, a, b, wins: {"post": q, "reply_A": a, "reply_B": b, "labels": int(wins)},
    "counted from 0": lambda q, a, b, wins: {"prompt": q, "response_1": a, "response_2": b, "winner": int(not wins)},
    "signed": lambda q, a, b, wins: {"prompt": q, "response1": a, "response2": b, "preference_scale": (2, -1)[wins]},
    "about one": lambda q, a, b, wins: {"prompt": q, "answer_0": a, "answer_1": b, "answer_0_is_better": int(wins)},
    "colours": lambda q, a, b, wins: {"prompt": q, "output_a": a, "output_b": b, "winner": ("blue", "red")[wins]},
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("layout", UNNAMED | EITHER_WAY)
def test_the_suggested_flags_read_the_file_and_never_guess_a_direction(layout, form):
    path = saved([(UNNAMED | EITHER_WAY)[layout](*case) for case in CASES], form)
    message = refusal(path)
    inverted = [(question, worse, better) for question, better, worse in PAIRS]
    found = [compared(path, **as_settings(flags)) for flags in suggested(message)]
    assert found == ([PAIRS, inverted] if layout in EITHER_WAY else [PAIRS]), message


def test_flags_are_suggested_for_rated_rows_demonstrations_and_prompts():
    rows = [
        {"question": q, "reply": answer, "helpfulness": score, "verbosity": 1}
        for q, *answers in PAIRS
        for answer, score in zip(answers, (4, 1), strict=True)
    ]
    (flags,) = suggested(refusal(write_rows(rows)))
    assert compared("rows.jsonl", **as_settings(flags)) == PAIRS
    path = write_rows([{"id": "a1", "item": {"system": "Be brief.", "problem": q, "reply": a}} for q, a, _ in PAIRS])
    for reading, answer in (("rows", PAIRS[0][1]), ("prompts", "")):
        (flags,) = suggested(refusal(path, reading))
        first = read(path, reading, **as_settings(flags))[0][0]
        assert (first.prompt, text(first.completion or "")) == (chat(PAIRS[0][0], system="Be brief."), answer)


def test_a_refusal_builds_on_what_the_user_has_mapped():
    path = write_rows([UNNAMED["label studio"](*case) for case in CASES])
    sides = {"chosen": "data.answer2", "rejected": "data.answer1"}
    for columns in ({"instruction": "data.promt"}, {"prompt": "data"}, {"prompt": "data.prompt"} | sides):
        (flags,) = suggested(refusal(path, columns=columns))
        settings = as_settings(flags)
        assert compared(path, **settings | {"columns": columns | settings["columns"]}) == PAIRS
    assert '"winner": "annotations.0.result.0.value.selected"' in refusal([{"path": path, "columns": {}}])


def test_without_a_winner_or_a_clear_code_no_flag_settles_it():
    rows = [{"post": q, "reply_A": a, "reply_B": b, "labeler": 1 + wins} for q, a, b, wins in CASES]
    message = refusal(write_rows(rows))
    assert "It has: post, reply_A, reply_B, labeler." in message
    assert "data.columns.chosen" not in message
    message = refusal(write_rows([row | {"choice": n % 3} for n, row in enumerate(rows)]))
    assert "--data.columns.winner choice and --data.winner_values, which takes" in message


# Through the command line


def test_pasted_flags_give_the_tokens_of_the_clean_file(capsys, refused):
    def shown(path, *flags):
        capsys.readouterr()
        cli("preview", *pair_line("dpo", "model", path), "--data.max_length=null", "--rows=[0,1]", *flags)
        return re.sub(r"\w+\.jsonl?", "", "".join(capsys.readouterr()).partition("Row 0")[2])

    save_model()
    clean = [{"prompt": q, "response_a": a, "response_b": b, "winner": "ba"[wins]} for q, a, b, wins in CASES]
    path = write_rows([UNNAMED["label studio"](*case) for case in CASES], "export.json")
    (flags,) = suggested(refused("preview", *pair_line("dpo", "model", path)))
    expected = shown(write_rows(clean))
    assert re.findall(r"answer (\d) is better", expected) == ["1", "2"]
    assert shown(path, *flags) == expected


def test_the_role_answer_names_a_gold_for_math_answer(capsys, refused):
    rows = write_rows([{"prompt": f"{n} + 1?", "meta": {"gold": n + 1}} for n in range(20)])
    line = grpo_line(save_model(), rows, "litpolicy.tasks.rewards.math_answer")
    assert "data.columns.answer" in refused("preview", *line)
    cli("preview", *line, "--data.columns.answer=meta.gold")
    assert "The reward math_answer gives it 1" in "".join(capsys.readouterr())


def test_a_gold_that_no_reward_takes_is_refused(refused):
    rows = write_rows([{"prompt": f"{n} + 1?", "completion": "one more", "meta": {"gold": n + 1}} for n in range(20)])
    Path("mine.py").write_text("def short(completions):\n    return [-len(text) for text in completions]\n")
    model, gold = save_model(), "--data.columns.answer=meta.gold"
    for line in (sft_line(model, rows), grpo_line(model, rows, "mine.py:short")):
        assert "no reward takes `answer`" in refused("fit", *line, gold)
    taken = grpo_line(model, rows, "litpolicy.tasks.rewards.math_answer")
    cli("fit", *taken, gold, *UNSCORED, "--trainer.max_steps=1")
