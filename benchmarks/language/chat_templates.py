"""Count what each of TRL's chat templates trains, and what the prefix tree saves on recorded agent episodes.

python benchmarks/run.py chat_templates [EPISODES.json]
"""

import sys
from collections import Counter

import torch
from transformers import AutoTokenizer

from litpolicy.data.text.encoders import Demonstrations
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from litpolicy.lm.chat.template import CALL, TOOL
from litpolicy.lm.packing import tree_passes
from litpolicy.lm.tokenising import Example, Tokeniser
from support.lm.templates import ALL, STOCK, source, stock_tokeniser

TURNS = {
    "a plain answer": {"content": "WANTED"},
    "reasoning": {"content": "42", "reasoning_content": "WANTED"},
    "a tool call": {"content": "", "tool_calls": [{**CALL, "function": {"name": "WANTED", "arguments": {"key": "a"}}}]},
}


def fate(name, turn):
    reader = stock_tokeniser(name, enable_thinking=True, thinking=True)
    tools = [TOOL] if "tool_calls" in turn else None
    try:
        (tokens,) = reader.demonstration(
            Example([{"role": "user", "content": "?"}], [{"role": "assistant", **turn}], tools)
        )
    except UsageError:
        return "rejected by the template"
    return "trained" if "WANTED" in reader.decode(tokens.ids[tokens.is_target]) else "no place in the template"


def saving(file, template, batch_size=8):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=source(template))
    data = TextData(file, max_length=32768, val_fraction=0, test_fraction=0, seed=0)
    data.prepare(Demonstrations(Tokeniser(tokenizer, [tokenizer.eos_token_id]), None))
    laid_out = computed = 0
    for batch in torch.arange(data.size("train")).split(batch_size):
        sequences = [tokens for row in data.fetch("train", batch) for tokens in row.sequences]
        laid_out += sum(len(tokens.ids) for tokens in sequences)
        computed += sum(tree.ids.numel() for tree in tree_passes(dict(enumerate(sequences)), 1 << 30))
    print("\n".join(data.account().lines()))
    print(f"{template}: {computed:,} of {laid_out:,} tokens are computed, which saves {1 - computed / laid_out:.1%}")


if __name__ == "__main__":
    for what, turn in TURNS.items():
        for title, names in (("stock", STOCK), ("all", ALL)):
            print(f"{what}, {title}: {dict(Counter(fate(name, turn) for name in names))}")
    for file in sys.argv[1:]:
        for template in ("qwen2_5", "qwen3"):
            saving(file, template)
