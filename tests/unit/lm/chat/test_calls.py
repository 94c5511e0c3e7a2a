"""Reading tool calls, and joining turns, under the stock templates."""

import random
import time

import pytest

from litpolicy.errors import UsageError
from litpolicy.lm.chat.calls import CallError, find_call_format
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.rollouts.agents.tools import schemas_of
from litpolicy.rollouts.dialogue.replies import ReplyReader
from support.lm.templates import stock_tokeniser, stock_tokenizer
from support.models import chat, tokenizer
from support.rollouts.agents import play

FAMILIES = "qwen2_5 qwen3 qwen3_5_think qwen3_5_nothink qwen3_coder llama3_1 llama3_2 gptoss glm4moe".split()
FAMILIES += ["mistral_medium_3_5", "qwen3_coder_v2"]
ARGUMENTS = {"zip_code": "75001", "days": 3, "units": ["°C", 'a "b"']}


def weather(zip_code: str, days: int, units: list[str]) -> str:
    """Look the weather up.

    Args:
        zip_code: Where.
        days: For how long.
        units: In what.
    """
    return f"sunny {zip_code!r} {days!r} {units!r}"


def calling(*arguments, **fields):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": given}} for given in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def as_written(tokeniser, turn):
    """The text that SFT would train for a turn, which is how the model writes it."""
    (tokens,) = tokeniser.demonstration(Example(chat("go"), [turn], tools=schemas_of([weather])))
    return tokeniser.decode(tokens.ids[tokens.is_target])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_is_read_back_with_its_types_and_the_next_prompt_is_the_templates_own(family):
    tokeniser = stock_tokeniser(family)
    ReplyReader(tokeniser).require_tools()
    script = [as_written(tokeniser, calling(ARGUMENTS)), as_written(tokeniser, chat("go", "It is sunny.")[1])]
    (episode,), _ = play(tokeniser, [script], tools=[weather])
    answer = episode.answer()
    call, result, _ = answer.episode.messages
    assert [entry["function"] for entry in call["tool_calls"]] == [{"name": "weather", "arguments": ARGUMENTS}]
    assert (result["role"], result["content"]) == ("tool", weather(**ARGUMENTS))
    assert (answer.final_answer.strip(), episode.ending) == ("It is sunny.", "answer")
    expected = tokeniser.template.render([*chat("go"), call, result], episode.example.context, answer_next=True)
    assert tokeniser.decode(episode.turns[1].prompt) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_breaks_off_is_told_to_the_model_and_counted(family):
    tokeniser = stock_tokeniser(family)
    whole = as_written(tokeniser, calling(ARGUMENTS))
    script = [whole[: whole.index("75001")], as_written(tokeniser, chat("go", "Sorry.")[1])]
    (episode,), _ = play(tokeniser, [script], tools=[weather])
    metrics = episode.answer().episode.metrics
    assert [metrics[name] for name in ("turns", "unparsed_calls", "failed_calls", "ended/answer")] == [2, 1, 1, 1]
    assert "The tool call cannot be read" in tokeniser.decode(episode.turns[1].prompt)


def read(family, text, tool=weather):
    return find_call_format(stock_tokeniser(family).template).split(text, schemas_of([tool]))


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_coder", "llama3_1", "gptoss", "glm4moe", "mistral_medium_3_5"])
def test_a_text_argument_keeps_its_spaces_its_line_breaks_and_any_closing_tag(family):
    arguments = {**ARGUMENTS, "zip_code": "  a < b\n  </tool_call> to=functions.other [ARGS]\n"}
    written = as_written(stock_tokeniser(family), calling(arguments))
    for text in (written, written.replace("\\n", "\n")):  # models do write line breaks into JSON's strings
        assert read(family, text)[1] == [("weather", arguments)]


def test_tagged_arguments_get_the_types_of_their_schema():
    def mixed(note: str | None, count: int | list[int], words: list[str], flag: bool) -> str:
        """Take all kinds.

        Args:
            note: A.
            count: B.
            words: C.
            flag: D.
        """

    written = {"note": "None", "count": "[1, 2]", "words": "['a', 'b']", "flag": "True"}
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>" for key, text in written.items())
    expected = {"note": None, "count": [1, 2], "words": ["a", "b"], "flag": True}
    text = f"Well.\n<tool_call>\n<function=mixed>{tags}</function>"
    assert read("qwen3_coder", text, mixed) == ("Well.\n", [("mixed", expected)])


@pytest.mark.parametrize(
    ("family", "text", "said"),
    [
        ("qwen3_coder", "<function=a><parameter=b>1</parameter>", "a tag is not closed"),
        ("qwen3_coder", "<function=a><function=a></function></function>", "a tag is not closed"),
        ("qwen3_coder", "<function=a><parameter=b>1<parameter=c>2</parameter></function>", "a tag is not closed"),
        ("qwen3_coder", "<tool_call>weather()</tool_call>", "it has no <function="),
        ("glm4moe", "<tool_call><arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", "it names no tool"),
        ("qwen2_5", '<tool_call>{"arguments": {}}</tool_call>', "it needs a name"),
        ("qwen2_5", '<tool_call>{"name": "a", "arguments": {"b": "\\ud800"}}</tool_call>', "not valid JSON"),
        ("qwen2_5", f'<tool_call>{{"name": "a", "arguments": {{"b": {"[" * 600}{"]" * 600}}}}}', "nested more than"),
    ],
    ids=lambda value: value[:40],
)
def test_the_model_is_told_what_is_wrong_with_a_call(family, text, said):
    with pytest.raises(CallError, match=said):
        read(family, text)


@pytest.mark.parametrize(
    ("family", "start", "piece"),
    [
        ("qwen3_coder", "<function=a><parameter=b>", "\n"),
        ("qwen3_coder", "<function=a>", "<parameter=b>"),
        ("glm4moe", "<tool_call>a", "<arg_key>b</arg_key><arg_value>"),
        ("qwen2_5", '<tool_call>{"name": "', '\\"'),
        ("llama3_1", '{"name": ', " "),
    ],
)
def test_a_model_that_repeats_itself_within_a_call_costs_little_time(family, start, piece):
    form, begun = find_call_format(stock_tokeniser(family).template), time.process_time()
    with pytest.raises(CallError):
        form.split(start + piece * (200_000 // len(piece)), [])
    assert time.process_time() - begun < 2


def test_the_tokenizers_own_parser_comes_first():
    made = tokenizer()
    made.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "tool_calls": {
                "open": "CALL ",
                "close": " END",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": {"name": "weather", "arguments": "{content}"}},
            },
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    script = ['CALL {"zip_code": "1", "days": 2, "units": []} END<|im_end|>', "ok<|im_end|>"]
    (episode,), _ = play(Tokeniser(made, [0]), [script], tools=[weather])
    assert episode.answer().episode.messages[1]["content"] == "sunny '1' 2 []"


def test_two_calls_run_in_order_and_one_within_the_reasoning_does_not_run():
    tokeniser = stock_tokeniser("qwen3")
    thought = '<tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    turn = calling(ARGUMENTS, {**ARGUMENTS, "zip_code": "<tool_call>"}, reasoning_content=thought)
    (episode,), _ = play(tokeniser, [[as_written(tokeniser, turn), "done<|im_end|>"]], tools=[weather])
    call, *results, _ = episode.answer().episode.messages
    assert [result["content"].split()[1] for result in results] == ["'75001'", "'<tool_call>'"]
    assert call["reasoning_content"] == episode.answer().reasoning == thought


def test_other_json_is_an_answer_where_calls_are_bare():
    (episode,), _ = play(stock_tokeniser("llama3_1"), [['{"total": 3}<|eot_id|>']], tools=[weather])
    assert (episode.ending, episode.answer().final_answer) == ("answer", '{"total": 3}')


@pytest.mark.parametrize("family", FAMILIES)
def test_mangled_calls_parse_or_give_a_call_error(family):
    tokeniser, rng = stock_tokeniser(family), random.Random(0)
    form, whole = find_call_format(tokeniser.template), as_written(tokeniser, calling(ARGUMENTS))
    tools, errors = schemas_of([weather]), 0
    for _ in range(300):
        start = rng.randrange(len(whole))
        inserted = rng.choice(["", "[" * 5000, "null", '"\\ud800"', "9" * 5000, whole, "}"])
        try:
            _, calls = form.split(whole[:start] + inserted + whole[start + rng.randrange(9) :], tools)
        except CallError:
            errors += 1
        else:
            assert all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls)
    assert 0 < errors < 300


def test_sampled_ids_stay_although_the_template_would_space_and_tokenise_them_otherwise():
    tokeniser = stock_tokeniser("qwen2_5")
    made = tokeniser.tokenizer

    def letter_by_letter(text):
        letters = [made.encode(letter, add_special_tokens=False) for letter in text]
        return [*(token for tokens in letters for token in tokens), made.convert_tokens_to_ids("<|im_end|>")]

    text = 'the answer<tool_call>{"name":"weather","arguments":{"zip_code":"yes","days":1,"units":[]}}</tool_call>'
    assert letter_by_letter(text)[:-1] != made.encode(text, add_special_tokens=False)
    (episode,), _ = play(tokeniser, [[text, text, "the answer"]], tools=[weather], encode=letter_by_letter)
    (tokens,) = episode.answer().episode.sequences
    assert tokens.ids[tokens.is_target].tolist() == 2 * letter_by_letter(text) + letter_by_letter("the answer")
    assert tokeniser.decode(tokens.ids[~tokens.is_target]).count("sunny 'yes' 1 []") == 2


def test_the_sequence_forks_where_the_template_drops_earlier_reasoning():
    class Again:
        def reset(self): ...

        def step(self, text):
            return f"you said {text}", 1, False

    tokeniser = stock_tokeniser("qwen3")
    script = [f"<think>\nthought {n}\n</think>\n\nsaid {n}<|im_end|>" for n in range(3)]
    (episode,), _ = play(tokeniser, [script], environment=Again, max_turns=3)
    sequences = episode.answer().episode.sequences
    assert [tokeniser.decode(tokens.ids[tokens.is_target]) for tokens in sequences] == script
    history = chat("go", "said 0", "you said said 0", "said 1", "you said said 1")
    expected = stock_tokenizer("qwen3").apply_chat_template(history, add_generation_prompt=True)["input_ids"]
    assert sequences[-1].ids[~sequences[-1].is_target].tolist() == expected


@pytest.mark.parametrize("family", ["smollm2", "gemma", "phi3"])
def test_a_template_that_cannot_show_tools_is_refused(family):
    with pytest.raises(UsageError, match=r"cannot show tools.*chatml_tools"):
        ReplyReader(stock_tokeniser(family)).require_tools()
