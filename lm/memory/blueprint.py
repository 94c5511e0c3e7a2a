"""What a process needs to build a model without reading its weights."""

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor, nn

from litpolicy.errors import listing, require
from litpolicy.lm.hub.loading import LoadOptions, prepare_for_training
from litpolicy.lm.hub.lora import is_adapter, using_peft
from litpolicy.lm.hub.multimodal import auto_class
from litpolicy.lm.hub.source import ModelSource, loading

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedConfig, PreTrainedModel


class Kind(NamedTuple):
    """A tensor without its numbers."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_trained: bool


@dataclass(frozen=True)
class Blueprint:
    """A loaded model without its numbers."""

    config: "PreTrainedConfig"
    adapter: "PeftConfig | None"
    tensors: dict[str, Kind]  # the weights and the buffers
    first_names: dict[str, str]  # for every name of a weight; tied weights have the same

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "Blueprint":
        """Describe a model."""
        kinds = {name: Kind(tuple(one.shape), one.dtype, one.requires_grad) for name, one in tensors_of(model).items()}
        adapters: dict[str, PeftConfig] = getattr(model, "peft_config", {}) if is_adapter(model) else {}
        first = {weight: name for name, weight in model.named_parameters()}
        names = {name: first[weight] for name, weight in model.named_parameters(remove_duplicate=False)}
        return cls(model.config, adapters.get("default"), kinds, names)

    def build(self, source: ModelSource, options: LoadOptions) -> "PreTrainedModel":
        """Make the model on the meta device, where it takes no memory."""
        config = copy.deepcopy(self.config)
        with loading(source.base), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            model = auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code)
            if self.adapter is not None:
                uninitialised = copy.deepcopy(self.adapter)
                vars(uninitialised)["init_lora_weights"] = True  # the others would read the base's numbers
                with using_peft() as peft:
                    model = peft.get_peft_model(model, uninitialised)
                model.peft_config["default"] = copy.deepcopy(self.adapter)
        self._tie(model)
        shapes = {(name, tuple(tensor.shape)) for name, tensor in tensors_of(model).items()}
        odd = sorted(name for name, _ in shapes ^ {(name, kind.shape) for name, kind in self.tensors.items()})
        require(not odd, f"{source.base} cannot be sharded: its config does not describe {listing(odd, 3)}. Use ddp.")
        prepare_for_training(model, source, options)
        return cast("PreTrainedModel", model)

    def _tie(self, model: nn.Module) -> None:
        """Tie the weights that were tied as they were loaded, and no others. The files decide that, not the config."""
        made: dict[str, nn.Parameter] = {}
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            own = made.setdefault(self.first_names.get(name, name), nn.Parameter(weight.data, weight.requires_grad))
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, own)

    def fill(self, model: nn.Module, names: Iterable[str], value_of: Callable[[str], Tensor]) -> None:
        """Give some of a built model's tensors their values, in every layer that shares them."""
        tensors = tensors_of(model)
        places: dict[int, list[str]] = {}
        for name, tensor in (*model.named_parameters(remove_duplicate=False), *model.named_buffers("", True, False)):
            places.setdefault(id(tensor), []).append(name)
        for name in names:
            value = value_of(name)
            if isinstance(tensors[name], nn.Parameter):
                value = nn.Parameter(value, self.tensors[name].is_trained)
            for place in places[id(tensors[name])]:
                layer, _, attribute = place.rpartition(".")
                setattr(model.get_submodule(layer), attribute, value)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Name a model's weights and buffers, each once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
