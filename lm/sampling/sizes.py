"""The shares of memory that sampling takes."""

from typing import TYPE_CHECKING

import torch

from litpolicy.runtime.machine.memory import available_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CACHED_PER_TRAINED_TOKEN = 16  # a token's keys and values take about a sixteenth of its activations in training
PREFILLED_PER_TRAINED_TOKEN = 4  # a pass without a gradient keeps far less
CACHE_SHARE = 0.1  # of the device's memory, for keys and values that outlast one batch
COPY_SHARE = 0.6  # the weights, their training state and their copies for decoding may take this share


def room_for_copies(model_bytes: int, device: torch.device) -> float:
    """Return the bytes that copies of the weights may take, beside a model and its training state."""
    return max(0.0, COPY_SHARE * available_bytes(device) - model_bytes)


def attention_width(config: "PreTrainedConfig", *, keys: bool = False) -> int:
    """Count the numbers in one token's queries, or in its keys."""
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if keys:
        heads = getattr(config, "num_key_value_heads", None) or heads
    return int(size * heads)


def cache_bytes_per_token(config: "PreTrainedConfig") -> int:
    """Return the most that one token takes in the cache: its keys and values in fp32, in every layer."""
    return int(8 * config.num_hidden_layers * attention_width(config, keys=True))


def cached_tokens(config: "PreTrainedConfig", budget: int, device: torch.device) -> int:
    """Return how many tokens' keys and values the sampler may hold at once."""
    tokens = CACHED_PER_TRAINED_TOKEN * budget
    if device.type == "cuda":
        return min(tokens, history_tokens(config, device))
    return tokens


def history_tokens(config: "PreTrainedConfig", device: torch.device) -> int:
    """Return how many tokens' keys and values fit in `CACHE_SHARE`, which bounds the history of episodes."""
    return int(CACHE_SHARE * available_bytes(device) / cache_bytes_per_token(config))


def kept_states(state_bytes: int, device: torch.device) -> int:
    """Return for how many sequences the states of recurrent layers, which are large, fit in `CACHE_SHARE`."""
    return max(1, int(CACHE_SHARE * available_bytes(device) / max(1, state_bytes)))
