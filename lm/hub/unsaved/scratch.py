"""A small transformer over a task's own symbols, with random weights."""

import atexit
import math
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from litpolicy.errors import require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

NAME = "scratch"
END = "<end>"
OTHER = "…"
SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
MAX_POSITIONS = 1024
SPREAD = 0.02  # of the starting weights: small, so that the symbols start with about their given odds


def is_asked_for(name: str) -> bool:
    """Whether a model's name stands for a new one. A folder of that name comes first."""
    return name == NAME and not Path(name, "config.json").exists() and not Path(name, "adapter_config.json").exists()


@cache
def new_model(symbols: tuple[tuple[str, float], ...]) -> Path:
    """Write a model into a folder that lasts as long as the process. Each symbol comes with its starting odds."""
    from safetensors.torch import save_model
    from transformers import AutoConfig, AutoModelForCausalLM

    require(
        symbols,
        f"model.model_name_or_path={NAME} needs GRPO or PPO on a task with symbols of its own, such as SymbolicData.",
    )
    odds = {END: 1.0, OTHER: 0.01} | dict(symbols)
    tokenizer = _tokenizer(list(odds))
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    # Phi is a plain transformer whose output layer has a bias.
    config = AutoConfig.for_model("phi", **SHAPE, **tokens, max_position_embeddings=MAX_POSITIONS)
    rng = np.random.default_rng(0)  # torch's own draws differ between CPUs
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.copy_(torch.from_numpy(rng.normal(0, SPREAD, weight.shape)))
        model.lm_head.bias.copy_(torch.tensor([math.log(value) for value in odds.values()]))
    folder = Path(tempfile.mkdtemp(), NAME)
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    folder.mkdir()
    config.to_json_file(folder / "config.json")  # `save_pretrained` would write on the main process alone
    save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
    tokenizer.save_pretrained(folder)
    return folder


def _tokenizer(symbols: list[str]) -> "PreTrainedTokenizerFast":
    """Make a token of each symbol. Other text, such as the words of a prompt, becomes `OTHER`."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token=OTHER, fuse_unk=True, ignore_merges=True))
    pattern = "|".join(map(re.escape, sorted(vocabulary, key=len, reverse=True)))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])  # a form that llguidance reads
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, unk_token=OTHER)
