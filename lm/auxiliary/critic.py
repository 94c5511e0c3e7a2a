"""A value for each state: a head on the policy's hidden states, or on a backbone of its own."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from litpolicy.lm.engine import Engine, Scores
from litpolicy.lm.hub.location import require_complete
from litpolicy.lm.hub.multimodal import names_as_stored
from litpolicy.lm.hub.saving import rounded
from litpolicy.lm.hub.source import ModelSource, loading
from litpolicy.lm.memory.sharding import sharded_network_of
from litpolicy.lm.packing import Pass
from litpolicy.lm.pictures.towers import tower_weights
from litpolicy.runtime.machine.shards import own_rows, shard_of, whole_on_host
from litpolicy.runtime.storage.formats import VERSIONS, check_version

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FILE = "value_head.safetensors"


class Critic(nn.Module):
    """A separate backbone starts as a copy of the policy. It shares whatever is frozen, such as LoRA's base."""

    def __init__(self, policy: "PreTrainedModel", *, separate: bool) -> None:
        super().__init__()
        self.head = nn.Linear(policy.get_output_embeddings().weight.shape[1], 1)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)  # random values would put noise into the first advantages, and into the backbone
        self.engine = _second_engine(policy) if separate else None
        self.backbone = None if self.engine is None else self.engine.model

    def forward(self, inputs: Pass, policy: Scores) -> Tensor:
        """Return the value of the state before each target of a pass, in fp32."""
        hidden = policy.hidden if self.engine is None else self.engine.hidden(inputs)
        with torch.autocast(hidden.device.type, enabled=False):
            values: Tensor = self.head(hidden.float())
        return values[:, 0]

    def start_at(self, value: Tensor) -> None:
        """Give a head that has not learned anything a first guess, such as the mean score.

        From 0, with scores around −1, GAE would favour the tokens furthest from the end, and so long answers.
        """
        if not self.head.weight.any():
            self.head.bias.detach().fill_(value)

    def save(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Write the trained weights beside an export."""
        from safetensors.torch import save_file

        on_host = {name: whole_on_host(weight) for name, weight in self._trained().items()}
        weights = {name: weight.contiguous() for name, weight in on_host.items() if weight is not None}
        save_file(rounded(weights, dtype), folder / FILE, {"format_version": str(VERSIONS["export"])})

    def load(self, source: ModelSource, *, is_expected: bool) -> bool:
        """Load an earlier export's critic, if it has one of this kind. One that `is_expected` must be there."""
        from safetensors import safe_open

        if is_expected:
            require_complete(source.named, FILE)
        path = source.named.file(FILE)
        if path is None:
            return False
        with loading(source.named.name), safe_open(path, "pt") as file:
            check_version("export", int((file.metadata() or {}).get("format_version", 0)), path)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if self.backbone is not None:  # the file may hold a multimodal model's towers, which are frozen here
            for name in tower_weights(self.backbone, weights) - self._trained().keys():
                del weights[name]
            for name, stored in names_as_stored(self.backbone, self._trained(), weights).items():
                if stored in weights:
                    weights[name] = weights.pop(stored)
        fits = _shapes(weights) == _shapes(self._trained())
        if fits:
            for name, weight in self._trained().items():
                shard_of(weight).detach().copy_(own_rows(weights[name], shard_of(weight)))
        return fits

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


def _second_engine(policy: "PreTrainedModel") -> Engine:
    sharded = sharded_network_of(policy)
    if sharded is not None:
        return sharded.clone().engine
    frozen = {id(weight): weight for weight in policy.parameters() if not weight.requires_grad}
    return Engine(copy.deepcopy(policy, frozen))


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
