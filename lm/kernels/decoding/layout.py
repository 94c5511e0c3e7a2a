"""Which models decode with compiled code, and the parts of one in Llama's layout."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from litpolicy.lm.kernels.fused import is_hooked, is_plain_lora
from litpolicy.runtime.machine import products
from litpolicy.runtime.machine.c_code import UnsuitedError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
LANES = 16  # the most numbers that compiled code reads at once, so every width is a multiple of this


class LlamaBlock(NamedTuple):
    """One block's layers. Only some models have norms for their queries and keys."""

    attention_norm: Any
    query_norm: Any
    key_norm: Any
    mlp_norm: Any
    query: Any
    key: Any
    value: Any
    output: Any
    gate: Any
    up: Any
    down: Any
    scale: float  # of attention's scores


def is_worth_compiling(config: "PreTrainedConfig") -> bool:
    """Whether a model is large enough to win back the seconds that compiling takes."""
    return bool(getattr(config, "hidden_size", 0) ** 2 >= products.LARGE)


def has_llama_layout(config: "PreTrainedConfig") -> bool:
    """Whether a model's layers are those of the whole steps. A short test would not show a window, so names decide."""
    return (
        config.model_type in MODEL_TYPES
        and config.hidden_act == "silu"
        and not getattr(config, "sliding_window", None)
        and config.hidden_size % LANES == config.intermediate_size % LANES == 0
    )


def llama_blocks(model: Any) -> list[LlamaBlock]:
    """List a model's blocks, or raise `UnsuitedError` if a whole step would not compute what they do."""
    if not has_llama_layout(model.config.get_text_config()):
        raise UnsuitedError(f"its layers are not those of {', '.join(MODEL_TYPES)} without a sliding window")
    decoder = model.get_decoder()
    _require_known([decoder.norm], [model.get_output_embeddings()])
    blocks = []
    for layer in decoder.layers:
        attention = layer.self_attn
        head_norms = getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)
        norms = layer.input_layernorm, *head_norms, layer.post_attention_layernorm
        projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
        linears = *projections, layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        _require_known(list(norms), list(linears))
        blocks.append(LlamaBlock(*norms, *linears, attention.scaling))
    return blocks


def base_of(layer: Any) -> Any:
    """Return a linear layer without its adapter."""
    return getattr(layer, "base_layer", layer)


def _require_known(norms: list[Any], linears: list[Any]) -> None:
    for norm in norms:
        if norm is not None and not type(norm).__name__.endswith("RMSNorm"):
            raise UnsuitedError(f"it has a norm of the kind {type(norm).__name__}")
    for layer in linears:
        if type(layer.base_layer if is_plain_lora(layer) else layer) is not nn.Linear or is_hooked(layer):
            raise UnsuitedError("it has layers that are neither plain linear ones nor plain LoRA")
