"""LoRA adapters: their settings, adding one to a model, and merging one into it."""

import copy
import dataclasses
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import torch

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.kernels.experts.stacks import expert_layers, matrix_names
from litpolicy.lm.kernels.four_bits import is_quantised, is_quantised_stack, matrices_of
from litpolicy.lm.kernels.structure import routers
from litpolicy.runtime.internals.transformers_internals import is_stateful
from litpolicy.runtime.types import Json

from . import quantisation

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedModel

DEFAULT_RANK = 16
ALL_LINEAR = "all-linear"  # PEFT's own choice of layers
WITHOUT_EXPERTS = "set model.lora.exclude_modules to [experts]"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_NEVER_MERGED = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_NOT_ON_EXPERTS = ("lora_dropout", "lora_bias", "use_dora", "alora_invocation_tokens", "velora_config", "kasa_config")
_READ_DIRECTLY = {"out_proj", "dt_proj"}  # by recurrent layers, which would never see an adapter on them
_PEFT_NAMES = {"alpha": "lora_alpha", "dropout": "lora_dropout"}


@contextmanager
def using_peft() -> Iterator[Any]:
    """Yield PEFT, for making or loading an adapter. It does not get to import bitsandbytes, where no run has."""
    import peft
    from peft import import_utils

    def forget() -> None:
        for check in (import_utils.is_bnb_available, import_utils.is_bnb_4bit_available):
            check.cache_clear()

    forget()
    with nullcontext() if "bitsandbytes" in sys.modules else quantisation.hidden("bitsandbytes"):
        try:
            yield peft
        finally:
            forget()


def lora_settings(given: Json) -> Json:
    """Check `model.lora`, and return it under PEFT's own names."""
    from peft import LoraConfig

    settings = {_PEFT_NAMES.get(key, key): value for key, value in given.items()}
    unknown = set(settings) - {field.name for field in dataclasses.fields(LoraConfig) if field.init}
    require(not unknown, f"model.lora has no key {listing(sorted(unknown))}. Use r, alpha or any of PEFT's LoraConfig.")
    rank = settings.get("r", 1)
    require(isinstance(rank, int) and rank >= 1, f"model.lora.r must be a whole number above 0, not {rank}.")
    return settings


def is_adapter(model: "PreTrainedModel") -> bool:
    """Whether a model is wrapped by PEFT. The wrapper passes every attribute on, so it is typed as the model is."""
    return hasattr(model, "get_base_model")


def is_recurrent(model: "PreTrainedModel") -> bool:
    """Whether a model has layers that carry state along the row, which no attention mask can stop."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return is_stateful(model) or bool(kinds - _ATTENTION_LAYERS)


def add_adapter(
    model: "PreTrainedModel", lora: Json, base_commit: str | None = None, left_alone: Collection[str] = ()
) -> "PreTrainedModel":
    """Wrap a model in a new LoRA adapter, which stays out of the parts that are to be left alone.

    It records the commit, so that its export finds this very base.
    """
    given = lora_settings(lora)
    settings = {"r": DEFAULT_RANK, "target_modules": ALL_LINEAR, "task_type": "CAUSAL_LM", **given}
    settings.setdefault("lora_alpha", 2 * settings["r"])
    layers = dict(model.named_modules())
    is_default_mixture = "target_modules" not in given and bool(routers(model))
    if is_default_mixture:
        settings["target_modules"] = _linear_layers_of_mixture(model, left_alone)
    if settings["target_modules"] == ALL_LINEAR and is_recurrent(model):
        linear = {name.rpartition(".")[2] for name, layer in layers.items() if isinstance(layer, torch.nn.Linear)}
        settings["target_modules"] = sorted(linear - _READ_DIRECTLY - {"lm_head"})
    if settings["target_modules"] == ALL_LINEAR:
        # Some routers are linear layers by inheritance only: they return several tensors, which LoRA cannot add to.
        by_class = [name for name, layer in layers.items() if type(layer).__name__.endswith("Router")]
        settings.setdefault("exclude_modules", by_class or None)
    if left_alone:
        parts = "|".join(map(re.escape, left_alone))
        settings["exclude_modules"] = rf"(?:{parts})(?:\..*)?{_or_excluded(settings.get('exclude_modules'))}"
    try:
        with using_peft() as peft, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")  # PEFT and `merged` handle them
            config = peft.LoraConfig(**settings)
            if is_default_mixture and "target_parameters" not in given:
                config.target_parameters = _matrices_of_experts(model, config) or None
            _require_fit_for_experts(config)
            wrapped = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise UsageError(f"model.lora: {brief(error)}") from error
    wrapped.peft_config["default"].revision = base_commit
    return cast("PreTrainedModel", wrapped)


def _linear_layers_of_mixture(model: "PreTrainedModel", left_alone: Collection[str]) -> list[str]:
    """Choose every linear layer of a mixture of experts but its head and its routers."""
    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    outside = tuple(f"{part}." for part in left_alone)  # which `exclude_modules` keeps out
    names = [name for name in linear if not f"{name}.".startswith(outside)]
    routing = tuple(f"{router}." for router in routers(model))
    unseen = _READ_DIRECTLY if is_recurrent(model) else set()
    chosen = [
        name
        for name in names
        if linear[name] is not model.get_output_embeddings()
        and not f"{name}.".startswith(routing)
        and name.rpartition(".")[2] not in unseen
    ]
    return _endings(chosen, names)


def _matrices_of_experts(model: "PreTrainedModel", config: "PeftConfig") -> list[str]:
    """Choose the stacked matrices of the experts that the settings allow. PEFT would heed those only for modules."""
    from peft.tuners.tuners_utils import check_target_module_exists

    layers = expert_layers(model)
    probe = copy.copy(config)
    vars(probe)["target_modules"] = {name.rpartition(".")[2] for name in layers}
    chosen = [
        f"{name}.{matrix}"
        for name, layer in layers.items()
        if check_target_module_exists(probe, name)
        for matrix in matrix_names(layer)
    ]
    return _endings(chosen, [name for name, _ in model.named_parameters()])


def _endings(chosen: list[str], names: list[str]) -> list[str]:
    """Shorten some names as far as they match no other, and keep their parents.

    PEFT would take a bare `up_proj` to mean the experts too, in some families, and double their rank.
    """
    others = [name.split(".") for name in set(names) - set(chosen)]
    taken = {".".join(parts[start:]) for parts in others for start in range(len(parts))}

    def shortest(name: str) -> str:
        parts = name.split(".")
        least = 1 if len(parts) == 1 or parts[-2].isdigit() else 2
        endings = (".".join(parts[-count:]) for count in range(least, len(parts) + 1))
        return next((ending for ending in endings if ending not in taken), name)

    return sorted(set(map(shortest, chosen)))


def _require_fit_for_experts(config: Any) -> None:
    """Refuse what PEFT cannot do on stacked matrices, and so could not load either."""
    obstacles = [key for key in _NOT_ON_EXPERTS if getattr(config, key, None)]
    if config.init_lora_weights not in (True, False, "gaussian"):
        obstacles.append(f"init_lora_weights {config.init_lora_weights}")
    require(
        not (obstacles and config.target_parameters),
        f"An adapter on experts cannot have {listing(obstacles)}. Leave that out of model.lora, or {WITHOUT_EXPERTS}.",
    )


def _or_excluded(exclude_modules: str | Collection[str] | None) -> str:
    """Write PEFT's `exclude_modules`, a pattern or the ends of names, as the last alternative of a pattern."""
    if not exclude_modules:
        return ""
    if isinstance(exclude_modules, str):
        return f"|(?:{exclude_modules})"
    return rf"|(?:.*\.)?(?:{'|'.join(map(re.escape, sorted(exclude_modules)))})"


def require_mergeable(model: "PreTrainedModel", settings: Json, need: str) -> None:
    """Refuse an adapter that plain weights cannot hold. The model may be an empty one with the same layers adapted."""
    obstacles = [key for key in _NEVER_MERGED if settings.get(key)]
    adapted = [layer.base_layer for layer in model.modules() if getattr(layer, "lora_A", None)]
    if settings.get("lora_bias") and any(getattr(layer, "bias", None) is None for layer in adapted):
        obstacles.append("lora_bias on layers without a bias")
    require(not obstacles, f"An adapter with {listing(obstacles)} cannot be merged, and {need}.")


def merged(model: Any) -> "PreTrainedModel":
    """Merge a PEFT model's adapter into its weights, in place, and return the plain model."""
    need = "this run merges it. Keep it as an adapter: set model.lora, and leave export.merge_lora off"
    require_mergeable(model, vars(model.peft_config["default"]), need)
    base = model.get_base_model()
    inputs = base.get_input_embeddings()
    outputs = base.get_output_embeddings()
    adapted = any(hasattr(layer, "base_layer") or hasattr(layer, "modules_to_save") for layer in (inputs, outputs))
    if adapted and getattr(base.config, "tie_word_embeddings", False):
        # Each end has a change of its own, which one shared matrix cannot hold.
        head = getattr(outputs, "base_layer", getattr(outputs, "original_module", outputs))
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        base.config.tie_word_embeddings = False
        base.config.get_text_config().tie_word_embeddings = False
    with using_peft(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie")
        plain: PreTrainedModel = model.merge_and_unload()
    return plain


def copy_on_host(model: "PreTrainedModel") -> "PreTrainedModel":
    """Copy a model to the host in fp32, weight by weight, since a GPU may have no room for a second model.

    A 4-bit base is dequantised: an adapter that was merged into 4 bits would be rounded away.
    """
    copies: dict[int, object] = {
        id(layer): quantisation.plain_layer(layer) for layer in model.modules() if is_quantised(layer)
    }
    has_4_bits = bool(copies)
    for weight in model.parameters():
        if is_quantised_stack(weight):
            read = matrices_of(weight)
            matrices = [read(expert).to("cpu", torch.float32) for expert in range(vars(weight)["quant_state"].shape[0])]
            copies[id(weight)] = torch.nn.Parameter(torch.stack(matrices), requires_grad=False)
        elif not hasattr(weight, "quant_state"):
            on_cpu = weight.detach().to("cpu", torch.float32, copy=True)
            copies[id(weight)] = torch.nn.Parameter(on_cpu, weight.requires_grad)
    on_host = copy.deepcopy(model, copies)
    if has_4_bits:
        _as_plain_adapter(on_host)
    torch.nn.Module.to(on_host, "cpu", torch.float32)
    return on_host


def _as_plain_adapter(model: "PreTrainedModel") -> None:
    """Make an adapter for 4-bit layers an ordinary one, once those layers have been replaced by plain ones."""
    from peft.tuners import lora

    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":  # PEFT's own would quantise the merged weights again
            vars(layer).pop("forward", None)
            is_transposed = not isinstance(layer.base_layer, torch.nn.Linear)
            vars(layer).update(fan_in_fan_out=is_transposed, is_target_conv_1d_layer=is_transposed)
            layer.__class__ = lora.Linear
    quantisation.forget_quantisation(model)


def require_same_adapter(stored: "PeftConfig", lora: Json, name: str) -> None:
    """Refuse settings that differ from those of the adapter which is to be continued."""
    for key, value in lora_settings(lora).items():
        was = getattr(stored, key)
        if key == "target_modules" and value == ALL_LINEAR:
            same = True
        elif key == "target_modules" and not isinstance(was, str):  # PEFT stores the layers that a setting chose
            same = isinstance(value, str) or _last_names(was) == _last_names(value)
        elif key == "exclude_modules" and was:  # the adapter's own may begin with a model's towers
            same = was == value or _or_excluded(value) == _or_excluded(was) or str(was).endswith(_or_excluded(value))
        else:
            same = was == value
        require(
            same,
            f"The adapter {name} has {key}={brief(was, 80)}, not model.lora's {brief(value, 80)}. Match it to continue "
            "that adapter, or export it with export.merge_lora to start a new one on top.",
        )


def _last_names(paths: list[str]) -> set[str]:
    return {path.rpartition(".")[2] for path in paths}
