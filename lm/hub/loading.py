"""Load a model for training: all its weights, or a LoRA adapter."""

import copy
import dataclasses
import hashlib
import re
import warnings
from typing import Any

import torch

from litpolicy.errors import UsageError, brief, listing, require

from .source import Source, loading

_NOISE = re.compile(r"dropout|pdrop|layerdrop|jitter")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_LORA_NAMES = {"alpha": "lora_alpha", "dropout": "lora_dropout"}


def lora_settings(given: dict[str, Any]) -> dict[str, Any]:
    """`model.lora` under PEFT's own names."""
    from peft import LoraConfig

    settings = {_LORA_NAMES.get(key, key): value for key, value in given.items()}
    unknown = set(settings) - {field.name for field in dataclasses.fields(LoraConfig) if field.init}
    require(not unknown, f"model.lora has no key {listing(sorted(unknown))}. Use r, alpha or any of PEFT's LoraConfig.")
    rank = settings.get("r", 1)
    require(isinstance(rank, int) and rank >= 1, f"model.lora.r must be a whole number above 0, not {rank}.")
    return settings


def noise_settings(config: Any) -> dict[str, float]:
    """A config's dropout rates and router noise."""
    return {key: value for key, value in vars(config).items() if _NOISE.search(key) and isinstance(value, float)}


def load_model(
    source: Source,
    *,
    lora: dict[str, Any] | None = None,
    frozen_dtype: torch.dtype = torch.float32,
    gradient_checkpointing: bool = False,
    use_dropout: bool = False,
    adapter_dropout: bool = True,
) -> Any:
    """The model in training mode. What is trained is in fp32, where small updates are not rounded away."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    if not use_dropout:
        text.update(dict.fromkeys(noise_settings(text), 0.0))
    options = {"dtype": torch.float32 if lora is None else frozen_dtype, "trust_remote_code": source.trust_remote_code}
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA cannot cap scores
    with loading(source.adapter or source.base):
        options |= {"use_kernels": False, **source.weights.options}
        model: Any = AutoModelForCausalLM.from_pretrained(source.base, config=config, **options)
        if source.adapter is not None:
            model = PeftModel.from_pretrained(model, _adapter_folder(source), is_trainable=lora is not None)
    if lora is None:
        model = (model if source.adapter is None else merged(model)).requires_grad_(True)
    elif source.adapter is None:
        model = add_adapter(model, lora)
        model.peft_config["default"].revision = source.weights.commit  # so that the export finds this very base
    else:
        _require_same_adapter(model.peft_config["default"], lora, source.adapter)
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
    return model.train()


def weights_fingerprint(model: Any, *, new_adapter: bool) -> str:
    """A hash of a few numbers from every loaded weight: the same in fp32 and bf16, and whatever layers are called."""
    loaded = (weight for name, weight in model.named_parameters() if not (new_adapter and "lora_" in name))
    samples = (weight.detach().flatten()[:: 1 + weight.numel() // 256].bfloat16().float().cpu() for weight in loaded)
    return hashlib.sha256(b"".join(sorted(sample.numpy().tobytes() for sample in samples))).hexdigest()[:16]


def is_recurrent(model: Any) -> bool:
    """Whether a model has layers that carry state along the row, which no attention mask can stop."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return getattr(model, "_is_stateful", False) or bool(kinds - _ATTENTION_LAYERS)


def merged(model: Any) -> Any:
    """A PEFT model as a plain one. It changes the model that it is given."""
    base = model.get_base_model()
    inputs = base.get_input_embeddings()
    outputs = base.get_output_embeddings()
    adapted = any(hasattr(layer, "base_layer") or hasattr(layer, "modules_to_save") for layer in (inputs, outputs))
    if adapted and getattr(base.config, "tie_word_embeddings", False):
        # Each end has a change of its own, which one shared matrix cannot hold.
        head = getattr(outputs, "base_layer", getattr(outputs, "original_module", outputs))
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie")
        return model.merge_and_unload()


def _adapter_folder(source: Source) -> str:
    file = source.named.file("adapter_model.safetensors") or source.named.file("adapter_model.bin")
    if file is None:
        raise OSError("it has no adapter_model.safetensors")
    return str(file.parent)


def add_adapter(model: Any, lora: dict[str, Any]) -> Any:
    """Wrap a model in a new LoRA adapter."""
    from peft import LoraConfig, get_peft_model

    settings = {"r": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **lora_settings(lora)}
    settings.setdefault("lora_alpha", 2 * settings["r"])
    if settings["target_modules"] == "all-linear" and is_recurrent(model):
        # Recurrent layers read two of their weights directly, and would never see an adapter on them.
        linear = {
            name.rpartition(".")[2] for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)
        }
        settings["target_modules"] = sorted(linear - {"out_proj", "dt_proj", "lm_head"})
    if settings["target_modules"] == "all-linear":
        # Some routers are linear layers by inheritance only: they return several tensors, which LoRA cannot add to.
        routers = [name for name, layer in model.named_modules() if type(layer).__name__.endswith("Router")]
        settings.setdefault("exclude_modules", routers or None)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")  # PEFT and `merged` handle them
            return get_peft_model(model, LoraConfig(**settings))
    except (ValueError, TypeError) as error:
        raise UsageError(f"model.lora: {brief(error)}") from error


def _require_same_adapter(stored: Any, lora: dict[str, Any], name: str) -> None:
    for key, value in lora_settings(lora).items():
        was = getattr(stored, key)
        if key == "target_modules" and not isinstance(was, str):  # PEFT stores the layers that a setting chose
            leaves = [{target.rpartition(".")[2] for target in names} for names in (was, value)]
            same = isinstance(value, str) or leaves[0] == leaves[1]
        else:
            same = was == value
        require(
            same,
            f"The adapter {name} has {key}={brief(was, 80)}, not model.lora's {brief(value, 80)}. Match it to continue "
            "that adapter, or export it with export.merge_lora to start a new one on top.",
        )
