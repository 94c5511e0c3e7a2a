"""Every chat template that TRL ships, against its own rendering."""

import json
from functools import lru_cache

import pytest

from litpolicy.errors import UsageError
from litpolicy.lm.chat import omissions
from litpolicy.lm.tokenising import Example
from support.lm import templates
from support.lm.templates import ALL, STOCK, source
from support.models import chat

THOUGHT = "Six sevens make 42."
ON = {"enable_thinking": True, "thinking": True}
PARAMETERS = {"type": "object", "properties": {"bed": {"type": "integer", "description": "A"}}, "required": ["bed"]}
TOOLS = [{"type": "function", "function": {"name": "water", "description": "Waters.", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "water", "arguments": {"bed": 731}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "wet", "tool_call_id": "abcdefghi", "name": "water"}
PARTS_ONLY = ("idefics", "llava_next", "smolvlm")
stock_tokeniser = lru_cache(4)(templates.stock_tokeniser)


@pytest.fixture(scope="module", params=ALL)
def name(request):
    """Each template in turn. Its tests run together, so that it is compiled and probed once."""
    return request.param


def rendered(name, messages, **options):
    """Render with transformers alone, giving the template its input in whichever form it takes."""
    if name.startswith(PARTS_ONLY):
        messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    return stock_tokeniser(name).tokenizer.apply_chat_template(messages, tokenize=False, **options)


def trained(name, messages, tools=None, **variables):
    """Return the prompt and the trained text of a chat's last turn, and the remarks on it."""
    reader, remarks = stock_tokeniser(name, **variables), []
    (tokens,) = reader.demonstration(Example(messages[:-1], messages[-1:], tools), remarks)
    assert tokens.ids[-1] in reader.stop_token_ids
    assert not set(tokens.ids[tokens.is_target][:-1].tolist()) & set(reader.stop_token_ids)
    return reader.decode(tokens.ids[~tokens.is_target]), reader.decode(tokens.ids[tokens.is_target]), remarks


def parts(name, prompt, text):
    reader = stock_tokeniser(name)
    ids = reader.tokenizer.encode(text, add_special_tokens=False)[:-1]
    found = reader.parted(reader.tokenizer.encode(prompt, add_special_tokens=False), reader.decode(ids))
    reasoning, answer = found or ("", reader.decode(ids, special=False))
    return reasoning, answer.strip()


def follows_the_template(prompt, text, whole):
    """Where the template's rendering continues its own generation prompt, that is what must be trained."""
    return not whole.startswith(prompt) or whole.startswith(prompt + text) or (prompt + text).startswith(whole)


def test_a_plain_chat_is_trained_after_the_generation_prompt(name):
    messages = chat("Hello.", "Hi.", "6 times 7?", "42", system=None)
    prompt, text, remarks = trained(name, messages)
    assert prompt == rendered(name, messages[:-1], add_generation_prompt=True)
    assert follows_the_template(prompt, text, rendered(name, messages))
    assert parts(name, prompt, text) == ("", "42")
    assert not remarks


def test_reasoning_is_trained_and_parted_again_or_else_counted(name):
    messages = [*chat("6 times 7?"), {"role": "assistant", "content": "42", "reasoning_content": THOUGHT}]
    prompt, text, remarks = trained(name, messages, **ON)
    assert prompt == rendered(name, messages[:-1], add_generation_prompt=True, **ON)
    whole = rendered(name, messages, **ON)
    if remarks:
        assert "no place" in remarks[0].reason
        assert THOUGHT not in text + whole
        assert "</think>" not in source(name)
        return
    assert parts(name, prompt, text) == (THOUGHT, "42")
    assert THOUGHT not in whole or (whole.startswith(prompt) and follows_the_template(prompt, text, whole))
    cut_off = text[: text.index("make")] + "x"
    assert parts(name, prompt, cut_off) == ("Six sevens", "")


def test_a_think_block_in_the_text_is_trained_once(name):
    prompt, text, _ = trained(name, chat("6 times 7?", f"<think>\n{THOUGHT}\n</think>\n\n42"), **ON)
    assert parts(name, prompt, text) == (THOUGHT, "42")
    assert (prompt.partition("6 times 7?")[2] + text).count("</think>") == 1


def test_a_tool_call_is_trained_where_the_template_shows_calls(name):
    reader = stock_tokeniser(name)
    messages = [*chat("Water it."), CALLING, RESULT, {"role": "assistant", "content": "Done."}]
    if not omissions.shown_calls(reader.template, CALLING):
        as_text = {**CALL, "function": {"name": "water", "arguments": json.dumps({"bed": 731})}}
        for turn in (CALLING, {**CALLING, "tool_calls": [as_text]}):
            assert "731" not in rendered(name, [messages[0], turn], tools=TOOLS)
        return
    if name.startswith("mistral_v2"):
        with pytest.raises(UsageError, match="template rejects this conversation: Assistant message content"):
            trained(name, messages[:2], TOOLS)
        return
    prompt, text, _ = trained(name, messages[:2], TOOLS)
    assert prompt == rendered(name, messages[:1], tools=TOOLS, add_generation_prompt=True)
    assert text.count("731") == 1
    assert '\\"' not in text
    if not name.startswith("deepseek"):  # they take arguments only as text
        assert follows_the_template(prompt, text, rendered(name, messages[:2], tools=TOOLS))
    prompt, text, _ = trained(name, messages, TOOLS)
    assert "wet" in prompt
    assert parts(name, prompt, text)[1].endswith("Done.")


@pytest.mark.parametrize(
    ("family", "variables", "opened", "written"),
    [
        ("qwen3", {"enable_thinking": False}, "assistant\n<think>\n\n</think>\n\n", "42<|im_end|>"),
        ("qwen3", {}, "assistant\n", "<think>\n\n</think>\n\n42<|im_end|>"),
        ("deepseek_r1_distill", {}, "<think>\n", "\n</think>\n\n42<｜end▁of▁sentence｜>"),
        ("gemma4_v10", {}, "model\n<|channel>thought\n<channel|>", "42<turn|>"),
        ("glm5", {}, "<|assistant|><think>", "</think>42<|user|>"),
        ("nemotron_3_nano", {}, "<think>\n", "\n</think>\n42<|im_end|>"),
        ("olmo3_think", {}, "<think>", "\n</think>\n\n42<|endoftext|>"),
    ],
)
def test_the_exact_text_of_some_families(family, variables, opened, written):
    prompt, text, _ = trained(family, chat("6 times 7?", "42"), **variables)
    assert prompt.endswith(opened)
    assert text == written


def test_the_last_step_keeps_its_channel_though_the_template_then_drops_earlier_reasoning():
    messages = [*chat("Water it."), {**CALLING, "thinking": "First."}, RESULT]
    prompt, text, _ = trained(
        "gptoss", [*messages, {"role": "assistant", "content": "Done.", "reasoning": "So."}], TOOLS
    )
    assert "First." in prompt
    assert (
        text == "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Done.<|return|>"
    )


@pytest.mark.parametrize("family", [family for family in STOCK if "enable_thinking" in source(family)])
def test_reasoning_is_never_trained_after_a_prompt_that_has_closed_it(family):
    messages = [*chat("6 times 7?"), {"role": "assistant", "content": "42", "reasoning_content": THOUGHT}]
    prompt, text, remarks = trained(family, messages, enable_thinking=False)
    is_closed = prompt.rstrip().endswith(("</think>", "<channel|>"))
    assert (THOUGHT not in text) == is_closed == any("enable_thinking" in remark.remedy for remark in remarks)
