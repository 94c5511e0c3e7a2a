"""Tokens that were cached under one tokenizer are not used under another, and huge rows are not tokenised whole."""

import pytest
import torch
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from litpolicy.data.text.encoders import Demonstrations, Prompts
from litpolicy.datamodules import TextData
from litpolicy.lm.tokenising import Tokeniser
from support.models import CHATML, chat, chats, tokenizer, write_rows


def tokenised(encoder, **settings):
    data = TextData("rows.jsonl", val_fraction=0, test_fraction=0, **settings)
    data.prepare(encoder)
    rows = data.fetch("train", torch.arange(data.size("train")))
    return [(tokens.ids.tolist(), tokens.is_target.tolist()) for row in rows for tokens in row.sequences]


@pytest.mark.parametrize("name", ["pad_token", "bos_token", "unk_token", "eos_token"])
def test_a_changed_special_token_changes_the_rows_of_a_template_that_prints_it(name):
    write_rows(chats(2))
    for token in ("<s>", "<|endoftext|>"):
        made = tokenizer(f"{{{{ {name} }}}}{CHATML}")
        setattr(made, name, token)
        (ids, _), _ = tokenised(Demonstrations(Tokeniser(made, [0]), None))
        assert made.decode(ids[0]) == token


def test_the_fingerprint_follows_the_settings_of_any_kind_of_tokenizer():
    def fingerprint(made):
        return Tokeniser(made, [0]).fingerprint

    splitting = tokenizer()
    splitting.split_special_tokens = True
    assert fingerprint(tokenizer()) == fingerprint(tokenizer()) != fingerprint(splitting)
    assert fingerprint(ByT5Tokenizer()) == fingerprint(ByT5Tokenizer()) != fingerprint(ByT5Tokenizer(pad_token="<unk>"))


@pytest.fixture
def lengths(monkeypatch):
    """The characters of each text that is tokenised."""
    seen, own = [], PreTrainedTokenizerFast.__call__

    def call(self, text, **options):
        seen.append(len(text))
        return own(self, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", call)
    return seen


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("kind", ["prompts", "demonstrations"])
def test_a_huge_prompt_is_dropped_from_its_start_alone(kind, as_chat, lengths):
    prompts = ["short", "the answer is yes " * 20_000]
    write_rows([{"prompt": chat(prompt) if as_chat else prompt, "completion": "no"} for prompt in prompts])
    reader = Tokeniser(tokenizer(), [0])
    encoder = Prompts(reader, None, 4) if kind == "prompts" else Demonstrations(reader, None)
    assert len(tokenised(encoder, max_length=64)) == 1
    assert sum(lengths) < 20_000


@pytest.mark.parametrize("words", ["the answer is yes, ", " direction", "é"])
def test_a_huge_answer_is_cut_to_the_tokens_that_the_whole_text_starts_with(words):
    messages = chat("one?", "yes", "two?", words * 3000, "three?", "no")
    write_rows([{"messages": messages}])
    made = tokenizer()
    ((ids, is_target),) = tokenised(Demonstrations(Tokeniser(made, [0]), None), max_length=64)
    assert ids == made.apply_chat_template(messages)["input_ids"][:64]
    assert made.decode([token for token, flag in zip(ids, is_target, strict=True) if flag]).startswith("yes<|im_end|>")
    assert is_target[-1]
