"""A model that the caller has loaded with transformers, perhaps within a `PeftModel`.

A run trains a copy of its layers, which shares the weights that stay frozen. So the caller's model gets no adapter,
fast path or other precision, and whatever is done with it later changes no run.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from warnings import catch_warnings

import torch
from torch import nn

from litpolicy.errors import listing, require
from litpolicy.lm.hub.loading import NOISE, LoadOptions, set_noise
from litpolicy.lm.hub.location import Location, cached, locate
from litpolicy.lm.hub.lora import is_adapter
from litpolicy.lm.hub.source import (
    EXPORT_FILE,
    GivenTokenizer,
    ModelSource,
    loading,
    read_text_files,
    require_causal,
    stop_token_ids,
)
from litpolicy.lm.pictures.towers import unwrapped
from litpolicy.runtime.internals.transformers_internals import attention_of, set_attention
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Json

from .comparison import ADAPTER, base_tensors, exact_hash, is_as_stored
from .lora_config import settings_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

BY_NAME = "Give the model's Hub id or folder in place of the loaded model"


def label(given: object) -> str:
    """Name a loaded model or tokenizer, where a file or a message would have its Hub id."""
    return f"<{type(given).__name__} in memory>"


def is_label(name: str) -> bool:
    """Whether a name from a checkpoint stands for an object that was not stored."""
    return name.startswith("<") and name.endswith(" in memory>")


class LoadedModel:
    """The caller's model.

    Attributes:
        model: As it was given.
        base: The transformers model, which is that or lies within it.
        lora: The settings of its adapter, if it has one.
    """

    def __init__(self, model: Any) -> None:
        from transformers import PreTrainedModel

        self.model = model
        self.base: PreTrainedModel = unwrapped(model)
        require(
            isinstance(self.base, PreTrainedModel),
            "model.model_name_or_path takes a Hub id, a folder, a model of transformers or a PeftModel, not "
            f"{type(model).__name__}.",
        )
        self.label = label(self.base)
        require(
            self.base.can_generate() and self.base.get_output_embeddings() is not None,
            f"{self.label} has no head that writes text. Load it with AutoModelForCausalLM, also for a reward model.",
        )
        require(
            not getattr(self.base.config, "quantization_config", None),
            f"{self.label} is quantised. {BY_NAME}, with quantization='nf4'.",
        )
        devices = {str(weight.device) for weight in model.parameters()}
        require(
            len(devices) == 1 and devices != {"meta"},
            f"{self.label} has its weights on {listing(sorted(devices))}. Load it without device_map.",
        )
        self.lora = self._adapter_settings()

    def _adapter_settings(self) -> Json | None:
        lora_layers = [layer for layer in self.base.modules() if hasattr(layer, "lora_A")]
        if not is_adapter(self.model):
            require(
                not lora_layers,
                f"{self.label} has an adapter's layers inside it. Give the PeftModel, or the adapter's folder.",
            )
            return None
        names = list(self.model.peft_config)
        require(
            names == [ADAPTER],
            f"The PeftModel must have one adapter, named {ADAPTER}. It has: {listing(names)}.",
        )
        settings = settings_of(self.model.peft_config[ADAPTER])
        require(
            not any(layer.merged or layer.disable_adapters for layer in lora_layers),
            "The PeftModel's adapter is merged or disabled. Undo that, or give what merge_and_unload returns.",
        )
        return settings

    @property
    def has_trained_adapter(self) -> bool:
        """Whether it has an adapter that changes its output."""
        weights = self.base.named_parameters()
        return any(weight.any() for name, weight in weights if "lora_B" in name or "lora_embedding_A" in name)

    @property
    def checkpoints_gradients(self) -> bool:
        """Whether the caller has turned gradient checkpointing on."""
        with catch_warnings(action="ignore", category=FutureWarning):  # older releases lack its successor
            return self.base.is_gradient_checkpointing

    # The small files

    def source(
        self, tokenizer: GivenTokenizer, chat_template: str | None, *, trust_remote_code: bool, warnings: Warnings
    ) -> ModelSource:
        """Describe the model. The files that it was loaded from supply only what the object does not hold."""
        config = self._config()
        require_causal(config, self.label, trust_remote_code=trust_remote_code)
        origin = self._origin(warnings)
        require(
            tokenizer is not None or {"tokenizer_config.json", "tokenizer.json"} & origin.files,
            f"No tokenizer is known for {self.label}. Give it as `tokenizer`.",
        )
        with loading(origin.name):
            export = origin.json(EXPORT_FILE)
            if export is not None:
                upgrade("export", export, origin.name)
            files = read_text_files(origin, origin, config, tokenizer, chat_template, trust_remote_code, warnings)
        generation = self.base.generation_config.to_diff_dict()
        generation.pop("_from_model_config", None)
        return ModelSource(
            named=origin,
            weights=origin,
            adapter_settings=None,
            exported_by=(export or {}).get("algorithm"),
            config=config,
            tokenizer=files.tokenizer,
            stop_token_ids=stop_token_ids(files.tokenizer.eos_token_id, generation.get("eos_token_id")),
            trust_remote_code=trust_remote_code,
            generation=generation,
            processor_files=files.processor_files,
            sentencepiece=files.sentencepiece,
            grammar=(export or {}).get("grammar"),
        )

    def checked(self, source: ModelSource) -> ModelSource:
        """Let the model's files stand for its weights only if they hold these very weights, as they are now."""
        self._require_described()
        origin = source.named
        source = replace(source, config=self._config())
        if origin.files and is_as_stored(self.base, origin):
            return replace(source, weights=origin, unsaved_base=None)
        return replace(source, weights=Location(self.label, frozenset()), unsaved_base=exact_hash(self.base))

    def _config(self) -> "PreTrainedConfig":
        config = copy.deepcopy(self.base.config)
        set_attention(config, None)
        return config

    def _origin(self, warnings: Warnings) -> Location:
        """Find the files that it was loaded from. Where there are none, the place is empty."""
        name = self.base.name_or_path
        with suppress(OSError, ValueError):  # a folder that is gone has a name that is no Hub id
            if name and Path(name).expanduser().is_dir():
                return locate(name, None, warnings)
            if name and (in_cache := cached(name, None)):
                return locate(name, in_cache.commit, warnings)
        return Location(self.label, frozenset())

    def _require_described(self) -> None:
        """Refuse layers that were added, removed or resized without the config: no export of them would load."""
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            described = type(self.base)(self._config())
        ours, theirs = ({(name, t.shape) for name, t in base_tensors(one).items()} for one in (self.base, described))
        odd = sorted({name for name, _ in ours ^ theirs})
        require(not odd, f"The config of {self.label} does not describe {listing(odd, 3)}, so no export would load.")

    # The weights

    def copy(self, source: ModelSource, options: LoadOptions) -> "PreTrainedModel":
        """Copy the layers, as they would have been loaded for this run. Weights of the right type are shared."""
        is_widened = options.lora is None or options.frozen_dtype == torch.float32
        shared: dict[int, object] = {}
        for name, weight in self.model.named_parameters():
            dtype = torch.float32 if is_widened or ADAPTER in name.split(".") else options.frozen_dtype
            shared[id(weight)] = nn.Parameter(weight.detach().to(dtype), weight.requires_grad)
        model: PreTrainedModel = copy.deepcopy(self.model, shared)
        base = unwrapped(model)
        base.name_or_path = base.config.name_or_path = source.base  # which a new adapter records
        base.use_kernels = False  # or transformers would fetch code from the Hub, once the copy is on a GPU
        for layer in model.modules():  # it may be the model of an earlier run, with that run's fast paths
            if getattr(getattr(vars(layer).get("forward"), "func", None), "__module__", "").startswith("litpolicy."):
                del layer.forward
        if self.checkpoints_gradients:  # the run turns that on again in its own way
            with catch_warnings(action="ignore", category=FutureWarning):  # older releases lack its successor
                base.gradient_checkpointing_disable()
        if not options.use_dropout:
            _turn_dropout_off(base)
        if getattr(base.config.get_text_config(), "attn_logit_softcapping", None):
            base.set_attn_implementation("eager")  # SDPA cannot cap scores
        elif attention_of(base.config.get_text_config()) not in ("eager", "sdpa"):
            base.set_attn_implementation(base.get_correct_attn_implementation(None))
        if self.lora is not None:
            _continue_adapter(model, source)
        return model

    def take_weights(self, trained: "PreTrainedModel") -> bool:
        """Give the caller's model the trained weights, each in its own type. A new adapter has no place in it."""
        if is_adapter(trained) != is_adapter(self.model):
            return False
        own = dict(self.model.named_parameters())
        for name, weight in trained.named_parameters():
            if weight.requires_grad:  # in new memory, since another run may share the old
                own[name].data = weight.detach().to(own[name].device, own[name].dtype, copy=True)
        return True


def _turn_dropout_off(base: "PreTrainedModel") -> None:
    """Layers have copied their rates from the config, so both must change. An adapter keeps its own."""
    set_noise(base.config, None)
    for name, layer in base.named_modules():
        if isinstance(layer, nn.Dropout) and "lora_dropout" not in name:
            layer.p = 0.0
        rates = [key for key, value in vars(layer).items() if NOISE.search(key) and isinstance(value, float)]
        vars(layer).update(dict.fromkeys(rates, 0.0))


def _continue_adapter(model: Any, source: ModelSource) -> None:
    """Have an adapter trained, also one that PEFT has loaded only to run it, and let it name this very base."""
    settings = model.peft_config[ADAPTER]
    settings.inference_mode = False
    settings.base_model_name_or_path = source.base
    settings.revision = source.weights.commit
    if not any(weight.requires_grad for weight in model.parameters()):
        model.set_requires_grad(ADAPTER)
