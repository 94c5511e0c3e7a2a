"""Long chats, tokenised piece by piece, against each turn tokenised after its whole history."""

import random

import pytest

from litpolicy.errors import UsageError
from litpolicy.lm import tokenising
from litpolicy.lm.chat.encoding import PieceEncoder
from litpolicy.lm.tokenising import Example, Tokeniser
from support.lm.templates import STOCK, stock_tokeniser
from support.models import CHATML, chat, tokenizer

TOOLS = [{"type": "function", "function": {"name": "f", "description": "A", "parameters": {"properties": {}}}}]
FAR_SIGHTED = {
    "numbers its turns": CHATML.replace("{{ m.content }}", "{{ loop.index }} {{ m.content }}"),
    "shortens old turns": CHATML.replace("{{ m.content }}", "{{ m.content[:3] if loop.revindex > 13 else m.content }}"),
}


def talk(rounds=11):
    messages = chat(*(f"{'so ' * (i % 3)}text {i % 5}" for i in range(2 * rounds)), system="be brief")
    messages[6]["weight"] = 0
    messages[10]["reasoning_content"] = "the thought"
    return messages


def tool_loop():
    messages = chat("go")
    for step in range(10):
        call = {"id": f"call0000{step}", "type": "function", "function": {"name": "f", "arguments": {"step": step}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": f"state {step}", "tool_call_id": call["id"], "name": "f"})
    return [*messages, *chat("", "done", "sure?", "yes")[1:]]


def tokenised(reader, messages, tools=None):
    remarks = []
    try:
        sequences = reader.demonstration(Example(messages[:-1], messages[-1:], tools, True), remarks)
    except UsageError as error:
        return str(error)
    return [(tokens.ids.tolist(), tokens.is_target.tolist()) for tokens in sequences], remarks


@pytest.mark.parametrize("name", [*STOCK[::3], "qwen3", *FAR_SIGHTED])
def test_the_tokens_and_targets_are_those_of_each_turn_after_its_whole_history(name, monkeypatch):
    def results():
        reader = Tokeniser(tokenizer(FAR_SIGHTED[name]), [0]) if name in FAR_SIGHTED else stock_tokeniser(name)
        return tokenised(reader, talk()), tokenised(reader, tool_loop(), TOOLS)

    fast = results()
    monkeypatch.setattr(tokenising, "TURNS_AT_ONCE", 999)
    monkeypatch.setattr(PieceEncoder, "__call__", PieceEncoder._whole)
    assert fast == results()


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_the_work_grows_with_the_length_and_not_with_its_square(name, monkeypatch):
    def work(rounds):
        reader, rendered = stock_tokeniser(name), []
        render = reader.template.render
        monkeypatch.setattr(
            reader.template, "render", lambda turns, *a, **k: rendered.extend(turns) or render(turns, *a, **k)
        )
        assert not isinstance(tokenised(reader, talk(rounds)), str)
        return len(rendered)

    assert work(100) < 5.5 * work(20)


@pytest.mark.parametrize("spaces", ["bytes", "metaspace"])
def test_pieces_give_the_tokenizers_own_ids(spaces):
    words, rng = tokenizer(spaces=spaces), random.Random(0)
    encode = PieceEncoder(words)
    for _ in range(300):
        text = "".join(rng.choices(["<|im_start|>", "<|im_end|>", " ", "\n", "the", " answer", "<|im_", "é"], k=9))
        assert encode(text) == words.encode(text, add_special_tokens=False)
