import pytest

from litpolicy.errors import UsageError
from litpolicy.lm.tokenising import Example, Tokeniser
from support.models import CHATML, chat, tokenizer

DIALOGUE = chat("first?", "<think>hm</think>one", "second?", "<think>so</think>two")


def tokeniser(*arguments, **options):
    return Tokeniser(tokenizer(*arguments, **options), [0])


def conversation(messages, **options):
    return Example(messages[:-1], messages[-1:], learn_prompt_turns=True, **options)


def learned(reader, example):
    return [reader.decode(tokens.ids[tokens.is_target]) for tokens in reader.demonstration(example)]


def test_the_stop_token_is_a_target_although_it_is_also_the_pad_token():
    reader = tokeniser()
    assert reader.tokenizer.pad_token_id == reader.tokenizer.eos_token_id
    assert learned(reader, Example("Q: ", "no")) == ["no<|endoftext|>"]
    assert learned(reader, Example("Q: ", "no<|endoftext|>")) == ["no<|endoftext|>"]


def test_every_assistant_turn_is_found_without_generation_markers():
    reader = tokeniser()
    assert learned(reader, conversation(DIALOGUE)) == ["<think>hm</think>one<|im_end|><think>so</think>two<|im_end|>"]
    assert learned(reader, Example(DIALOGUE[:-1], DIALOGUE[-1:])) == ["<think>so</think>two<|im_end|>"]
    assert reader.stop_token_ids == [0, 2]


def test_bos_comes_once_and_ids_are_the_templates_own():
    reader = tokeniser("{{ bos_token }}" + CHATML, bos=True)
    (tokens,) = reader.demonstration(conversation(DIALOGUE))
    own = reader.tokenizer.apply_chat_template(DIALOGUE, return_dict=True)["input_ids"]
    assert tokens.ids.tolist() == own[:-1]  # all but the newline after the last turn
    for example in (
        conversation(DIALOGUE),
        Example("the", " answer"),
        Example("<s>the", " answer"),
        Example(None, "the"),
    ):
        assert reader.demonstration(example)[0].ids.tolist().count(3) == 1
    assert learned(reader, Example(None, "the answer")) == ["the answer<|endoftext|>"]


def test_a_template_that_rewrites_earlier_turns_keeps_every_target_in_its_true_context():
    reader = tokeniser(
        CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    )
    assert learned(reader, conversation(DIALOGUE)) == [
        "<think>hm</think>one<|im_end|>",
        "<think>so</think>two<|im_end|>",
    ]
    last = reader.demonstration(conversation(DIALOGUE))[-1]
    assert last.ids[~last.is_target].tolist() == reader.prompt(conversation(DIALOGUE))
    assert "hm" not in reader.decode(last.ids)


def test_a_turn_follows_the_generation_prompt_where_the_template_opens_finished_turns_in_another_way():
    reader = tokeniser(CHATML.replace("assistant\n{% endif %}", "assistant\n<other>{% endif %}"))
    (tokens,) = reader.demonstration(conversation(chat("Q", "A")))
    assert reader.decode(tokens.ids).endswith("assistant\n<other>A<|im_end|>")


def test_a_template_that_never_shows_an_answer_is_refused():
    reader = tokeniser("{{ messages[0].content }}{{ ' Answer:' if add_generation_prompt }}")
    with pytest.raises(UsageError, match=r"model\.chat_template"):
        reader.demonstration(conversation(DIALOGUE))


def test_a_template_without_an_end_token_still_teaches_stopping():
    reader = tokeniser(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert learned(reader, conversation(chat("a", "b", "c", "d"))) == [" b\n<|endoftext|>", " d\n<|endoftext|>"]


@pytest.mark.parametrize("spaces", ["bytes", "sentencepiece"])
def test_training_sees_the_prompt_ids_of_inference_wherever_the_seam_falls(spaces):
    reader, text = tokeniser(spaces=spaces), "the answer is yes, the answer is no"
    whole, merged = reader.prompt(Example(text)), 0
    for cut in range(1, len(text)):
        example = Example(text[:cut], text[cut:])
        (tokens,), prompt = reader.demonstration(example), reader.prompt(example)
        assert tokens.ids[~tokens.is_target].tolist() == prompt
        assert reader.decode(tokens.ids) == text + "<|endoftext|>"
        merged += whole[: len(prompt)] != prompt
    assert merged > 10


def test_tool_calls_are_learned_and_tool_results_are_not():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
    messages = [*chat("sum?"), call, {"role": "tool", "content": "RESULT"}, {"role": "assistant", "content": "done"}]
    reader, example = tokeniser(), conversation(messages, tools=[{"name": "add", "description": "SCHEMA"}])
    assert learned(reader, example) == ['<call>{"name": "add", "arguments": {"a": 1}}</call><|im_end|>done<|im_end|>']
    assert "SCHEMA" in reader.decode(reader.prompt(example))
