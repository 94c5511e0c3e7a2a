"""Turn a `LoraConfig` of PEFT into the plain settings of `model.lora`, which a checkpoint can hold."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

from litpolicy.errors import require
from litpolicy.runtime.internals.transformers_internals import has_custom_lora_layers
from litpolicy.runtime.types import Json

_ALWAYS = ("r", "lora_alpha", "target_modules")  # whose defaults in PEFT are not those of `model.lora`
# What PEFT notes about an adapter and its base, and what is checked below. None of it says how an adapter is made.
_NOTES = ("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision")
_CHECKED = ("task_type", "inference_mode", "runtime_config")
_NEEDS_A_PASS = ("eva", "corda", "astra", "lora_ga")  # initialisations
_UNSUPPORTED = {
    "arrow_config": "routes between trained adapters",
    "kasa_config": "needs a loss of its own",
    "megatron_config": "is for Megatron's layers",
    "monteclora_config": "needs a loss of its own",
    "use_qalora": "is for GPTQ models",
}


def plain_lora(lora: object, *, task_type: str = "CAUSAL_LM") -> Json | None:
    """Return the settings of a new adapter, given as a mapping or as a `LoraConfig`.

    Args:
        task_type: One that the config may have, beside CAUSAL_LM.
    """
    if lora is None or isinstance(lora, Mapping):
        return None if lora is None else {key: _plain(value) for key, value in lora.items()}
    settings = settings_of(lora, task_type)
    require_usable(settings, task_type)
    require(not vars(lora)["inference_mode"], "model.lora: inference_mode=True would train nothing. Set it to False.")
    require(
        not vars(lora)["runtime_config"].ephemeral_gpu_offload,
        "model.lora: runtime_config.ephemeral_gpu_offload is not supported. Leave it out.",
    )
    require(not has_custom_lora_layers(lora), "model.lora: custom LoRA layers are not supported.")
    return settings


def settings_of(config: object, task_type: str = "CAUSAL_LM") -> Json:
    """Return each field of a `LoraConfig` that differs from its default, and refuse those that could not work."""
    from peft import LoraConfig

    kind = type(config).__name__
    require(type(config) is LoraConfig, f"Only LoRA is supported, as a dict or a LoraConfig of PEFT, and not {kind}.")
    given = {field.name: _plain(getattr(config, field.name)) for field in dataclasses.fields(LoraConfig) if field.init}
    _require_supported(given, task_type)
    default = LoraConfig()
    return {
        key: value
        for key, value in given.items()
        if key in _ALWAYS or (key not in (*_NOTES, *_CHECKED) and value != _plain(getattr(default, key)))
    }


def require_usable(settings: Json, task_type: str) -> None:
    """Refuse settings of a new adapter that PEFT accepts, but that would have no effect here or the wrong one."""
    _require_supported(settings, task_type)
    start = settings.get("init_lora_weights")
    require(
        start not in _NEEDS_A_PASS,
        f"model.lora: init_lora_weights={start} needs a pass over data. Initialise the adapter with PEFT, and give the "
        "PeftModel or its folder as the model.",
    )


def _require_supported(settings: Json, task_type: str) -> None:
    kind = settings.get("task_type")
    require(
        kind in (None, "CAUSAL_LM", task_type),
        f"model.lora: task_type={kind} does not fit this algorithm. Leave it out.",
    )
    for key, reason in _UNSUPPORTED.items():
        require(
            settings.get(key) in (None, False), f"model.lora: {key} is not supported, since it {reason}. Leave it out."
        )


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in (sorted(value) if isinstance(value, set | frozenset) else value)]
    return value.value if isinstance(value, Enum) else value
