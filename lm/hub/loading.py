"""Load a model for training: all its weights, or a LoRA adapter."""

import copy
import re
import warnings
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import torch

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.runtime.internals.transformers_internals import reading_unmapped
from litpolicy.runtime.machine.memory import is_out_of_memory
from litpolicy.runtime.types import Json

from . import quantisation
from .lora import add_adapter, copy_on_host, merged, require_same_adapter, using_peft
from .multimodal import auto_class, put_text_part, towers
from .source import ModelSource, loading

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_NOISE = re.compile(r"dropout|pdrop|layerdrop|jitter")


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model."""

    lora: Json | None = None
    frozen_dtype: torch.dtype = torch.float32
    gradient_checkpointing: bool = False
    use_dropout: bool = False  # the model's own
    adapter_dropout: bool = True
    train_towers: bool = False
    quantised_on: torch.device | None = None  # where the base is to be in 4 bits, if it is


def noise_settings(config: "PreTrainedConfig") -> dict[str, float]:
    """Return a config's dropout rates and router noise."""
    return {key: value for key, value in vars(config).items() if _NOISE.search(key) and isinstance(value, float)}


def embedding_shape(model: "PreTrainedModel") -> tuple[int, int]:
    """Return the size of a model's vocabulary, and its width."""
    weight = cast(torch.Tensor, model.get_input_embeddings().weight)
    return weight.shape[-2], weight.shape[-1]


def load_model(source: ModelSource, options: LoadOptions) -> "PreTrainedModel":
    """Load a model in training mode. What is trained is in fp32, where small updates are not rounded away.

    The towers of a multimodal model stay as they are, unless a checkpoint that holds them needs `train_towers`.
    """
    lora = options.lora
    if source.adapter_needs_4_bits and options.quantised_on is None:  # it is to be merged into the rounded weights
        options = replace(options, quantised_on=torch.device("cpu"))
    model = _load_base(source, options)
    left_alone = [] if options.train_towers else towers(model)
    if source.adapter is not None:
        model = _load_adapter(model, source, lora)
    elif lora is not None:
        model = add_adapter(model, lora, source.weights.commit, left_alone)
    if lora is None:
        train_all_but(model, left_alone)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    prepare_for_training(model, source, options)
    return model


def prepare_for_training(model: "PreTrainedModel", source: ModelSource, options: LoadOptions) -> None:
    """Set the adapter's dropout, gradient checkpointing and training mode."""
    if not options.adapter_dropout:
        for name, layer in model.named_modules():
            if "lora_dropout" in name and isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
    if options.gradient_checkpointing:
        require(model.supports_gradient_checkpointing, f"{source.base} does not support model.gradient_checkpointing.")
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model.train()


def train_all_but(model: "PreTrainedModel", parts: list[str]) -> None:
    """Have every weight trained, except for those of the named parts."""
    model.requires_grad_(True)
    for name in parts:
        model.get_submodule(name).requires_grad_(False)


def with_towers(text: "PreTrainedModel", source: ModelSource) -> "PreTrainedModel":
    """Load the source's whole multimodal model on the host, with this in place of its text part."""
    from transformers import AutoModelForImageTextToText

    options = {"trust_remote_code": source.trust_remote_code, "use_kernels": False, **source.weights.options}
    with loading(source.base):
        whole: PreTrainedModel = AutoModelForImageTextToText.from_pretrained(source.base, **options)
    put_text_part(whole, text)
    return whole


def _load_base(source: ModelSource, options: LoadOptions) -> "PreTrainedModel":
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    if not options.use_dropout:
        text.update(dict.fromkeys(noise_settings(text), 0.0))
    dtype = torch.float32 if options.lora is None else options.frozen_dtype
    given = {"trust_remote_code": source.trust_remote_code, "use_kernels": False, **source.weights.options}
    if getattr(text, "attn_logit_softcapping", None):
        given["attn_implementation"] = "eager"  # SDPA cannot cap scores
    if options.quantised_on is not None:
        given |= quantisation.loading_options(dtype, options.quantised_on, is_stored=source.is_quantised)
    # A mapped file would stay in memory beside the weights that are made from it.
    with loading(source.adapter or source.base), nullcontext() if options.quantised_on is None else reading_unmapped():
        loaded = auto_class(config).from_pretrained(
            source.base, config=config, dtype=dtype, output_loading_info=True, **given
        )
    model: PreTrainedModel = loaded[0]
    _require_all_weights(model, loaded[1]["missing_keys"], source)
    if options.quantised_on is not None:
        quantisation.prepare_layers(model, dtype)
    return model


def _require_all_weights(model: "PreTrainedModel", missing: Collection[str], source: ModelSource) -> None:
    """Refuse files that lack weights of the text model, which transformers would fill with random numbers.

    A classifier has no output head, and may start a reward model all the same.
    """
    unused = tuple(f"{tower}." for tower in towers(model))
    head = getattr(model.get_output_embeddings(), "weight", None)
    names = [name for name, weight in model.named_parameters() if name in missing and weight is not head]
    names = [name for name in names if not name.startswith(unused)]
    require(
        not names,
        f"model.model_name_or_path: the files of {source.base} lack weights that its config asks for "
        f"({listing(names, 3)}). Save or download the model again.",
    )


def _load_adapter(base: "PreTrainedModel", source: ModelSource, lora: Json | None) -> "PreTrainedModel":
    """Put the source's adapter on its base: to go on training it, or merged where all weights are trained."""
    name = source.named.name
    require(
        source.adapter_base is None or source.adapter_base == source.base_fingerprint,
        f"The weights in {source.base} have changed since the adapter {name} was trained on them. Restore them, or "
        "name a copy of them as base_model_name_or_path in its adapter_config.json.",
    )
    with loading(name), using_peft() as peft, warnings.catch_warnings():
        file = source.named.file("adapter_model.safetensors") or source.named.file("adapter_model.bin")
        if file is None:
            raise OSError("it has no adapter_model.safetensors")
        warnings.filterwarnings("error", "Found missing adapter keys")  # PEFT would go on with an empty adapter
        try:
            model = peft.PeftModel.from_pretrained(base, str(file.parent), is_trainable=lora is not None)
        except (UserWarning, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise UsageError(f"The adapter {name} does not fit its base {source.base}: {brief(error, 160)}") from error
    if lora is None:
        return merged(copy_on_host(model) if source.adapter_needs_4_bits else model)
    settings = model.peft_config["default"]
    require_same_adapter(settings, lora, name)
    # Another tool's adapter may name its base loosely, and the export must find this very one.
    settings.base_model_name_or_path = source.base
    settings.revision = source.weights.commit
    return cast("PreTrainedModel", model)
