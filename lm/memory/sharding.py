"""Load a model in shards, layer by layer, and gather it again for sampling and for the export."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import LoadOptions
from litpolicy.lm.hub.source import ModelSource
from litpolicy.lm.kernels.structure import sharded_blocks
from litpolicy.runtime.machine import shards
from litpolicy.runtime.machine.process import hand_back_freed_memory

from .blueprint import Blueprint, tensors_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Recipe:
    """All that decides a sharded model, but for its numbers."""

    blueprint: Blueprint
    source: ModelSource
    options: LoadOptions
    device: torch.device


class ShardedNetwork:
    """A model of which this process holds a part. All processes must run each of its passes together.

    Args:
        value_of: Returns a whole tensor of the model by its name, on the device. Only one block is whole at a time.
    """

    def __init__(self, recipe: Recipe, value_of: Callable[[str], Tensor]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self._recipe = recipe
        self._dtype = recipe.options.frozen_dtype
        self.model = recipe.blueprint.build(recipe.source, recipe.options)
        self._copy: Engine | None = None
        mesh = init_device_mesh(recipe.device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False)
        waiting = list(tensors_of(self.model))
        units: list[Any] = []
        for name, unit in (*sharded_blocks(self.model).items(), ("", self.model)):
            own = [other for other in waiting if other.startswith(f"{name}.") or not name]
            waiting = [other for other in waiting if name and not other.startswith(f"{name}.")]
            recipe.blueprint.fill(self.model, own, value_of)
            units.append(fully_shard(unit, mesh=mesh, mp_policy=precision))
        for unit in units:
            # Each loss is already divided by a count over all processes.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        self._tensors = tensors_of(self.model)
        for name, weight in self.model.named_parameters():
            self._tensors[name] = shards.make_shard(cast("DTensor", weight))
        self.engine = Engine(self.model, sharded_units=units, dtype=self._dtype)
        vars(self.model)["sharded_network"] = self
        hand_back_freed_memory()

    @classmethod
    def scattered(cls, loaded: "PreTrainedModel | None", recipe: Recipe) -> "ShardedNetwork":
        """Spread a model that only the main process has loaded. That one gives each tensor up as it is sent."""
        tensors = {} if loaded is None else tensors_of(loaded)

        def value_of(name: str) -> Tensor:
            kind = recipe.blueprint.tensors[name]
            value = torch.empty(kind.shape, dtype=kind.dtype, device=recipe.device)
            if name in tensors:
                value.copy_(tensors[name].detach())
                tensors[name].data = tensors[name].new_empty(0)
            dist.broadcast(value, 0)
            return value

        return cls(recipe, value_of)

    def clone(self) -> "ShardedNetwork":
        """Make a second model with the same numbers, such as a critic's."""
        return ShardedNetwork(self._recipe, lambda name: self._whole(name, self._tensors[name].dtype))

    def _whole(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = self._tensors[name]
        return tensor.clone() if shards.distributed_weight(tensor) is None else shards.gathered(tensor, dtype)

    # Whole copies

    @contextmanager
    def gathered(self, *, keep: bool) -> Iterator[Engine]:
        """Yield the engine of a whole copy in the precision of the arithmetic, which needs no other process to run.

        With `keep`, its memory is not freed afterwards, so that CUDA graphs find the weights where they were.
        """
        with torch.inference_mode(False), torch.no_grad():
            engine = self._copy or self._empty_copy()
            hand_back_freed_memory()
            for name, weight in engine.model.named_parameters():
                if not weight.numel():
                    weight.data = self._whole(name, self._dtype)
                elif self._tensors[name].requires_grad:
                    weight.copy_(self._whole(name, self._dtype))
        try:
            yield engine
        finally:
            if not keep:
                engine.static_cache.clear()
                for weight in engine.model.parameters():
                    weight.data = weight.new_empty(0)
                hand_back_freed_memory()

    def _empty_copy(self) -> Engine:
        recipe = self._recipe
        model = recipe.blueprint.build(recipe.source, recipe.options)
        weights = dict(model.named_parameters())

        def value_of(name: str) -> Tensor:
            return self._tensors[name].new_empty(0, dtype=self._dtype) if name in weights else self._tensors[name]

        recipe.blueprint.fill(model, self._tensors, value_of)
        self._copy = Engine(model)
        self._copy.may_copy_weights = False
        return self._copy

    def weights(self, *, of_adapter: bool = False) -> list[Tensor]:
        """Return the shard of every weight, or of the adapter's alone, whether or not they are trained."""
        named = {name: tensor for name, tensor in self._tensors.items() if isinstance(tensor, nn.Parameter)}
        return [tensor for name, tensor in named.items() if not of_adapter or "default" in name.split(".")]

    def on_host(self) -> "PreTrainedModel":
        """Build a plain model of the weights that `on_main_host` has gathered. The others stay on the meta device."""
        recipe = self._recipe
        model = recipe.blueprint.build(recipe.source, recipe.options)
        found = {name: shards.whole_on_host(tensor) for name, tensor in self._tensors.items()}
        values = {name: value for name, value in found.items() if value is not None}
        recipe.blueprint.fill(model, values, values.__getitem__)
        return model


def sharded_network_of(model: nn.Module) -> ShardedNetwork | None:
    """Return what holds a model, if it is sharded."""
    return cast(ShardedNetwork | None, vars(model).get("sharded_network"))
