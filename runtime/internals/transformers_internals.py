"""The one place that reaches into transformers' private parts."""

import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel


def attention_of(config: "PreTrainedConfig") -> str | None:
    """Return the name of the attention function that a model uses."""
    name: str | None = config._attn_implementation
    return name


def set_attention(config: "PreTrainedConfig", name: str | None) -> None:
    """Switch a model's attention function. The public way walks the whole model, which is too slow for every pass."""
    config._attn_implementation = name


def has_custom_lora_layers(config: object) -> bool:
    """Whether layers of the user's own have been registered with a `LoraConfig` of PEFT."""
    return bool(getattr(config, "_custom_modules", None))


def attention_is_replaceable(model: "PreTrainedModel") -> bool:
    """Whether a model calls its attention through `AttentionInterface`, and passes our keywords on to it."""
    return bool(getattr(model, "_supports_attention_backend", False))


def is_stateful(model: "PreTrainedModel") -> bool:
    """Whether a model says that it carries a recurrent state. Later releases say so in `layer_types` alone."""
    return bool(getattr(model, "_is_stateful", False))


def kept_in_fp32(model: "PreTrainedModel", dtype: "torch.dtype") -> Callable[[str], bool]:
    """Return a test for the names of the weights that a family holds in fp32 when it is loaded in a narrower dtype."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def expert_activation(experts: Any) -> Callable[["Tensor"], "Tensor"]:
    """Return what a layer of experts does between its two projections."""
    from transformers.integrations import moe

    if not getattr(experts, "has_gate", True):
        return cast(Callable[["Tensor"], "Tensor"], experts.act_fn)
    return partial(getattr(type(experts), "_apply_gate", moe._default_apply_gate), experts)


def normalised_by_expert(experts: Any, rows: "Tensor", chosen: "Tensor") -> "Tensor":
    """Apply the norm that some experts have after their second projection. `chosen` is each row's expert."""
    normalised: Tensor = experts._apply_post_expert_norm(rows, chosen)
    return normalised


@contextmanager
def reading_unmapped() -> Iterator[None]:
    """Have `from_pretrained` read each tensor of a safetensors file by itself, as it does on Windows."""
    names = vars(importlib.import_module("transformers.modeling_utils"))
    opening = names["safe_open"]
    names["safe_open"] = lambda *given, **options: opening(*given, **options | {"backend": "pread"})
    try:
        yield
    finally:
        names["safe_open"] = opening


def functions_beside(layer: object) -> dict[str, Any]:
    """Return the names of the module that a layer's class is in, among which its forward finds its kernels."""
    return vars(sys.modules[type(layer).__module__])


@contextmanager
def replacing_functions(layer: object, replacements: Mapping[str, object]) -> Iterator[None]:
    """Have a layer call other functions in place of those of its module, for a while."""
    names = functions_beside(layer)
    originals = {name: names[name] for name in replacements if name in names}
    names.update({name: replacements[name] for name in originals})
    try:
        yield
    finally:
        names.update(originals)
