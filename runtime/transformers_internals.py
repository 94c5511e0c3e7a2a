"""The one place that reaches into transformers' private parts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def attention_of(config: "PreTrainedConfig") -> str | None:
    """Return the name of the attention function that a model uses."""
    name: str | None = config._attn_implementation
    return name


def set_attention(config: "PreTrainedConfig", name: str | None) -> None:
    """Switch a model's attention function. The public way walks the whole model, which is too slow for every pass."""
    config._attn_implementation = name


def attention_is_replaceable(model: "PreTrainedModel") -> bool:
    """Whether a model calls its attention through `AttentionInterface`, and passes our keywords on to it."""
    return bool(getattr(model, "_supports_attention_backend", False))


def is_stateful(model: "PreTrainedModel") -> bool:
    """Whether a model says that it carries a recurrent state. Later releases say so in `layer_types` alone."""
    return bool(getattr(model, "_is_stateful", False))
