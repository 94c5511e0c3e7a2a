"""Load a model for training: all its weights, or a LoRA adapter."""

import copy
import hashlib
import re
from typing import TYPE_CHECKING, cast

import torch

from litpolicy.errors import require
from litpolicy.runtime.types import Json

from .lora import add_adapter, merged, require_same_adapter
from .multimodal import auto_class, put_text_part, towers
from .source import Source, loading

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NOISE = re.compile(r"dropout|pdrop|layerdrop|jitter")


def noise_settings(config: "PreTrainedConfig") -> dict[str, float]:
    """Return a config's dropout rates and router noise."""
    return {key: value for key, value in vars(config).items() if _NOISE.search(key) and isinstance(value, float)}


def embedding_shape(model: "PreTrainedModel") -> tuple[int, int]:
    """Return the size of a model's vocabulary, and its width."""
    weight = cast(torch.Tensor, model.get_input_embeddings().weight)
    return weight.shape[-2], weight.shape[-1]


def load_model(
    source: Source,
    *,
    lora: Json | None = None,
    frozen_dtype: torch.dtype = torch.float32,
    gradient_checkpointing: bool = False,
    use_dropout: bool = False,
    adapter_dropout: bool = True,
    train_towers: bool = False,
) -> "PreTrainedModel":
    """Load a model in training mode. What is trained is in fp32, where small updates are not rounded away.

    The towers of a multimodal model stay as they are, unless a checkpoint that holds them needs `train_towers`.
    """
    model = _load_base(source, torch.float32 if lora is None else frozen_dtype, use_dropout=use_dropout)
    left_alone = [] if train_towers else towers(model)
    if source.adapter is not None:
        model = _load_adapter(model, source, lora)
    elif lora is not None:
        model = add_adapter(model, lora, source.weights.commit, left_alone)
    if lora is None:
        train_all_but(model, left_alone)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    if not adapter_dropout:
        for name, layer in model.named_modules():
            if "lora_dropout" in name and isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
    if gradient_checkpointing:
        require(model.supports_gradient_checkpointing, f"{source.base} does not support model.gradient_checkpointing.")
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model.train()
    return model


def train_all_but(model: "PreTrainedModel", parts: list[str]) -> None:
    """Have every weight trained, except for those of the named parts."""
    model.requires_grad_(True)
    for name in parts:
        model.get_submodule(name).requires_grad_(False)


def with_towers(text: "PreTrainedModel", source: Source) -> "PreTrainedModel":
    """Load the source's whole multimodal model on the host, with this in place of its text part."""
    from transformers import AutoModelForImageTextToText

    options = {"trust_remote_code": source.trust_remote_code, "use_kernels": False, **source.weights.options}
    with loading(source.base):
        whole: PreTrainedModel = AutoModelForImageTextToText.from_pretrained(source.base, **options)
    put_text_part(whole, text)
    return whole


def weights_fingerprint(model: "PreTrainedModel", *, new_adapter: bool) -> str:
    """Hash a few numbers of every loaded weight. It is the same in fp32 and bf16, and whatever layers are called."""
    samples = []
    for name, weight in model.named_parameters():
        if not (new_adapter and "lora_" in name):
            sample = weight.detach().flatten()[:: 1 + weight.numel() // 256]
            samples.append(sample.bfloat16().float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]


def _load_base(source: Source, dtype: torch.dtype, *, use_dropout: bool) -> "PreTrainedModel":
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    if not use_dropout:
        text.update(dict.fromkeys(noise_settings(text), 0.0))
    options = {"trust_remote_code": source.trust_remote_code, "use_kernels": False, **source.weights.options}
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA cannot cap scores
    with loading(source.adapter or source.base):
        model: PreTrainedModel = auto_class(config).from_pretrained(source.base, config=config, dtype=dtype, **options)
    return model


def _load_adapter(base: "PreTrainedModel", source: Source, lora: Json | None) -> "PreTrainedModel":
    """Put the source's adapter on its base: to go on training it, or merged where all weights are trained."""
    from peft import PeftModel

    with loading(source.named.name):
        file = source.named.file("adapter_model.safetensors") or source.named.file("adapter_model.bin")
        if file is None:
            raise OSError("it has no adapter_model.safetensors")
        model = PeftModel.from_pretrained(base, str(file.parent), is_trainable=lora is not None)
    if lora is None:
        return merged(model)
    require_same_adapter(model.peft_config["default"], lora, source.named.name)
    return cast("PreTrainedModel", model)
