"""Load a model for training: all its weights, or a LoRA adapter."""

import copy
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from litpolicy.errors import UsageError, brief, listing, require
from litpolicy.lm.kernels.experts.forward import route_adapters
from litpolicy.lm.pictures.towers import image_towers, tower_weights, towers, unwrapped, within
from litpolicy.runtime.internals.transformers_internals import reading_unmapped
from litpolicy.runtime.machine.memory import is_out_of_memory
from litpolicy.runtime.types import Json

from . import quantisation
from .lora import add_adapter, copy_on_host, is_adapter, merged, require_same_adapter, using_peft
from .multimodal import auto_class, moved, text_class_paths
from .source import ModelSource, loading

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class LoadOptions:
    """How to load a model."""

    lora: Json | None = None
    frozen_dtype: torch.dtype = torch.float32
    gradient_checkpointing: bool = False
    use_dropout: bool = False  # the model's own
    adapter_dropout: bool = True
    shows_pictures: bool = False
    train_towers: bool = False  # the image encoder and its projector
    train_every_tower: bool = False  # those for sound too, which only a checkpoint of an earlier release holds
    quantised_on: torch.device | None = None  # where the base is to be in 4 bits, if it is


def set_noise(config: "PreTrainedConfig", like: "PreTrainedConfig | None") -> None:
    """Give a model and its towers the dropout rates and router noise of another config of theirs, or none at all."""
    same_part = next((part for part in _parts(like or config) if type(part) is type(config)), config)
    for part, other in zip(_parts(config), _parts(same_part), strict=True):
        for key, value in list(vars(other).items()):
            if NOISE.search(key) and isinstance(value, float):
                setattr(part, key, 0.0 if like is None else value)


def _parts(config: "PreTrainedConfig") -> Iterator["PreTrainedConfig"]:
    yield config
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if hasattr(part, "sub_configs"):
            yield from _parts(cast("PreTrainedConfig", part))


def embedding_shape(model: "PreTrainedModel") -> tuple[int, int]:
    """Return the size of a model's vocabulary, and its width."""
    weight = cast(torch.Tensor, model.get_input_embeddings().weight)
    return weight.shape[-2], weight.shape[-1]


def load_model(source: ModelSource, options: LoadOptions, start: "PreTrainedModel | None" = None) -> "PreTrainedModel":
    """Load a model in training mode. What is trained is in fp32, where small updates are not rounded away.

    Args:
        start: Stands in for the source's weights. Layers of it that are frozen stay so, unless all are.
    """
    lora = options.lora
    if source.adapter_needs_4_bits and options.quantised_on is None:  # it is to be merged into the rounded weights
        options = replace(options, quantised_on=torch.device("cpu"))
    model = _load_base(source, options) if start is None else start
    left_alone = frozen_towers(unwrapped(model), options)
    weights = [] if start is None else list(start.parameters())
    frozen = [weight for weight in weights if not weight.requires_grad]
    if source.adapter is not None:
        model = _load_adapter(model, source, lora)
    elif lora is not None and not is_adapter(model):
        model = add_adapter(model, lora, source.weights.commit, left_alone)
    if lora is None:
        train_all_but(model, left_alone)
        for weight in frozen if len(frozen) < len(weights) else ():
            weight.requires_grad_(False)
    else:
        _freeze_in_adapter(model, left_alone, source, options)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(torch.float32, copy=start is not None)  # it may share its memory
    prepare_for_training(model, source, options)
    return model


def load_frozen(source: ModelSource, dtype: torch.dtype) -> "PreTrainedModel":
    """Load a model without an adapter that is only to be run."""
    model = _load_base(source, LoadOptions(lora={}, frozen_dtype=dtype))
    model.requires_grad_(False).eval()
    return model


def frozen_towers(model: "PreTrainedModel", options: LoadOptions) -> list[str]:
    """Name the towers of a multimodal model that stay as they are."""
    if options.train_every_tower:
        return []
    trained = image_towers(model) if options.train_towers else []
    require(trained or not options.train_towers, "model.train_vision: this model has no image tower. Leave it out.")
    return [name for name in towers(model) if name not in trained]


def _freeze_in_adapter(model: "PreTrainedModel", parts: list[str], source: ModelSource, options: LoadOptions) -> None:
    """Freeze the layers that an adapter has in some towers, and require some in the image tower if that is to train."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    frozen = within(parts, trained)
    for name in frozen:
        trained[name].requires_grad_(False)
    require(
        len(frozen) < len(trained),
        f"The adapter {source.named.name} has layers only in the towers. To train them, set model.train_vision.",
    )
    if options.train_towers and not within(image_towers(model), trained):
        require(source.adapter, "model.train_vision: model.lora chooses no layer of the image tower. Add some to it.")
        raise UsageError(
            f"model.train_vision: the adapter {source.adapter} has no layers in the image tower. Export it with "
            "export.merge_lora to start a new one on top."
        )


def prepare_for_training(model: "PreTrainedModel", source: ModelSource, options: LoadOptions) -> None:
    """Set the forward of frozen experts, the adapter's dropout, gradient checkpointing and training mode."""
    route_adapters(model)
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


def _load_base(source: ModelSource, options: LoadOptions) -> "PreTrainedModel":
    config = copy.deepcopy(source.config)
    text = config.get_text_config()
    if not options.use_dropout:
        set_noise(config, None)
    dtype = torch.float32 if options.lora is None else options.frozen_dtype
    given = {"trust_remote_code": source.trust_remote_code, "use_kernels": False, **source.weights.options}
    if getattr(text, "attn_logit_softcapping", None):
        given["attn_implementation"] = "eager"  # SDPA cannot cap scores
    if options.quantised_on is not None:
        given |= quantisation.loading_options(
            dtype, options.quantised_on, is_stored=source.is_quantised, rounds_experts=source.rounds_experts
        )
    # A mapped file would stay in memory beside the weights that are made from it.
    is_converted = options.quantised_on is not None or config.dtype not in (None, dtype)
    with loading(source.adapter or source.base), reading_unmapped() if is_converted else nullcontext():
        loaded = auto_class(config).from_pretrained(
            source.base, config=config, dtype=dtype, output_loading_info=True, **given
        )
    model: PreTrainedModel = loaded[0]
    _require_all_weights(model, loaded[1]["missing_keys"], source, options)
    if options.quantised_on is not None:
        quantisation.prepare_layers(model, dtype)
    return model


def _require_all_weights(
    model: "PreTrainedModel", missing: Collection[str], source: ModelSource, options: LoadOptions
) -> None:
    """Refuse files that lack weights of the text model or a tower in use, which would be filled with random numbers.

    A classifier has no output head, and may start a reward model all the same.
    """
    used = image_towers(model) if options.train_towers or options.shows_pictures else []
    unused = tuple(f"{tower}." for tower in towers(model) if tower not in used)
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
    changes = text_class_changes(base, source)
    with loading(name), using_peft() as peft, warnings.catch_warnings():
        folder = str(_adapter_file(source).parent)
        given: Json = {"torch_device": "cpu"}  # PEFT would read the file onto GPU 0, in every process
        if changes is not None:
            given["config"] = peft.PeftConfig.from_pretrained(folder)
            for key, value in changes.items():
                setattr(given["config"], key, value)
            given["key_mapping"] = {rf"^{re.escape(old)}(?=\.)": new for old, new in text_class_paths(base).items()}
        warnings.filterwarnings("error", "Found missing adapter keys")  # PEFT would go on with an empty adapter
        try:
            model = peft.PeftModel.from_pretrained(base, folder, is_trainable=lora is not None, **given)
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


def _adapter_file(source: ModelSource) -> Path:
    file = source.named.file("adapter_model.safetensors") or source.named.file("adapter_model.bin")
    if file is None:
        raise OSError("it has no adapter_model.safetensors")
    return file


def adapter_tensors(source: ModelSource) -> dict[str, torch.Tensor]:
    """Read the tensors of the source's adapter, under the names that its file has."""
    from safetensors.torch import load_file

    with loading(source.named.name):
        file = _adapter_file(source)
        return dict(torch.load(file, "cpu", weights_only=True)) if file.suffix == ".bin" else load_file(file)


def text_class_changes(model: "PreTrainedModel", source: ModelSource) -> Json | None:
    """Return the settings with which an adapter that was made on the text class chooses the same layers of the whole.

    Returns None for any other adapter.
    """
    paths = text_class_paths(model)
    stored = [name.removeprefix(PEFT_PREFIX) for name in adapter_tensors(source)] if paths and source.adapter else []
    if all(moved(name, paths) == name for name in stored):
        return None
    with loading(source.named.name), using_peft() as peft:
        config = peft.PeftConfig.from_pretrained(str(_adapter_file(source).parent))
        chooses = partial(peft.tuners.tuners_utils.check_target_module_exists, config)
    layers = {name for name, _ in model.named_modules()}
    back = {ours: theirs for theirs, ours in paths.items()}
    chosen = {name for name in layers - tower_weights(model, layers) if chooses(moved(name, back))}
    changes: Json = {} if chosen == set(filter(chooses, layers)) else {"target_modules": chosen}
    for key in ("target_parameters", "modules_to_save"):
        if getattr(config, key):
            changes[key] = [moved(name, paths) for name in getattr(config, key)]
    for key in ("rank_pattern", "alpha_pattern"):
        changes[key] = {moved(name.removeprefix("^"), paths): value for name, value in getattr(config, key).items()}
    return changes
