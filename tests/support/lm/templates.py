"""The chat templates that TRL ships, each with a tiny tokenizer that has its special tokens."""

import copy
import importlib.util
import re
from functools import cache
from pathlib import Path

import torch

from litpolicy.data.text.encoders import Demonstrations
from litpolicy.data.text.tokens import marked
from litpolicy.datamodules import TextData
from litpolicy.lm.tokenising import Tokeniser
from support.models import CHATML, tokenizer, write_rows

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
ALL = sorted(file.stem for file in FOLDER.glob("*.jinja"))
STOCK = [name for name in ALL if not name.endswith("_training")]
# Markers with a bar are special tokens in the real tokenizers, as are these. <think> and <tool_call> are plain text.
SPECIAL = r"<[^<>\s'\"]*[|｜][^<>\s'\"]*>|<end_of_\w+>|<start_of_turn>|</s>|</?assistant>|\[/?(?:INST|THINK)\]"
# What the real generation configs stop at, where a template alone does not tell.
STOPS = {"glm": ("<|user|>", "<|observation|>"), "cohere": ("<|END_OF_TURN_TOKEN|>",)}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


_plain_tokenizer = cache(tokenizer)


@cache
def stock_tokenizer(name):
    made = copy.deepcopy(_plain_tokenizer(bos=True))
    made.chat_template = source(name)
    made.add_special_tokens({"extra_special_tokens": sorted(set(re.findall(SPECIAL, source(name))))})
    return made


def stock_tokeniser(name, **variables):
    made = stock_tokenizer(name)
    stops = [token for family, tokens in STOPS.items() if name.startswith(family) for token in tokens]
    return Tokeniser(made, [0, *made.convert_tokens_to_ids(stops)], template_variables=variables)


def load(source, template=CHATML, **settings):
    """Read rows or a file for SFT, with a template's text or the name of one of TRL's."""
    path = write_rows(source) if isinstance(source, list) else source
    data = TextData(str(path), **{"val_fraction": 0, "test_fraction": 0, **settings})
    data.reader = stock_tokeniser(template) if template in ALL else Tokeniser(tokenizer(template), [0])
    data.prepare(Demonstrations(data.reader, 50_000))
    return data


def shown(data, split="train"):
    rows = data.fetch(split, torch.arange(data.size(split)))
    return sorted(marked(tokens, data.reader) for row in rows for tokens in row.sequences)
