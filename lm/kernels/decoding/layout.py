"""Which models decode with compiled code, and the parts of one in Llama's layout."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from litpolicy.lm.kernels.fused import is_hooked, is_plain_lora
from litpolicy.runtime.machine import products
from litpolicy.runtime.machine.c_code import UnsuitedError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

HYBRID = "qwen3_5_text"  # its attention is gated, its norms are centred, and some of its blocks have the delta rule
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", HYBRID)
LANES = 16  # the most numbers that compiled code reads at once, so every width is a multiple of this


class LlamaBlock(NamedTuple):
    """One block's layers. It mixes tokens by attention, or else by `delta`. Only some have norms in their heads."""

    attention_norm: Any
    mlp_norm: Any
    gate: Any
    up: Any
    down: Any
    output: Any  # of the mixing
    query: Any = None
    key: Any = None
    value: Any = None
    query_norm: Any = None
    key_norm: Any = None
    scale: float = 0.0  # of attention's scores
    delta: Any = None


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
    return [_block(layer) for layer in decoder.layers]


def _block(layer: Any) -> LlamaBlock:
    norms = layer.input_layernorm, layer.post_attention_layernorm
    mlp = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
    delta = getattr(layer, "linear_attn", None)
    if delta is not None:
        _require_known([*norms], [*mlp, delta.out_proj, *delta_inputs(delta)])
        return LlamaBlock(*norms, *mlp, delta.out_proj, delta=delta)
    attention = layer.self_attn
    projections = attention.o_proj, attention.q_proj, attention.k_proj, attention.v_proj
    head_norms = getattr(attention, "q_norm", None), getattr(attention, "k_norm", None)
    _require_known([*norms, *head_norms], [*mlp, *projections])
    return LlamaBlock(*norms, *mlp, *projections, *head_norms, attention.scaling)


def delta_inputs(delta: Any) -> list[Any]:
    """List the projections that a delta-rule layer starts with."""
    return [delta.in_proj_qkv, delta.in_proj_z, delta.in_proj_b, delta.in_proj_a]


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
