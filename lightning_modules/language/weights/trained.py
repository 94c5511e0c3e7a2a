"""The weights that a language algorithm trains: their gradients, their fast paths, and their place in checkpoints."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from litpolicy.lightning_modules.core.checkpoints.files import shards_of
from litpolicy.lightning_modules.core.checkpoints.sharded_state import (
    StoredWeights,
    load_trained,
    require_fitting,
    require_sound,
    take_own_optimizer_state,
)
from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.lora import is_adapter
from litpolicy.lm.hub.multimodal import names_as_stored
from litpolicy.lm.kernels.structure import trained_parts
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.self_check import check_passes
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.machine.shards import on_main_host, shard_of
from litpolicy.runtime.types import Checkpoint


class TrainedWeights:
    """All of a language model's weights, or under LoRA the adapter's, with those of any network beside it.

    Args:
        parameters: Every weight of those networks, trained or not, under its name in a checkpoint.
        engines: What runs them.

    Attributes:
        by_name: The trained weights. Of a sharded model, they are this process's shards.
    """

    def __init__(
        self, lm: LanguageModel, parameters: Iterable[tuple[str, nn.Parameter]] = (), engines: Sequence[Engine] = ()
    ) -> None:
        self._lm = lm
        self._engines = engines
        self._parameters = dict(parameters)
        self.by_name = {name: shard_of(weight) for name, weight in self._parameters.items() if weight.requires_grad}
        self._checked_on: torch.device | None = None

    def describe(self) -> str:
        """Say how many weights are trained, and under LoRA in which parts of a mixture of experts."""
        every = self._parameters.values()
        total = sum(getattr(weight, "quant_state", weight).shape.numel() for weight in every)
        trained = sum(weight.numel() for weight in every if weight.requires_grad)
        line = f"Model: {self._lm.settings.name_or_path}, training {trained:,} of {total:,} weights"
        parts = trained_parts(self._lm.network) if is_adapter(self._lm.network) else {}
        if not parts:
            return line
        adapted, frozen = (", ".join(part for part in parts if parts[part] == state) for state in (True, False))
        return f"{line}. Adapted: {adapted}. Frozen: {frozen or 'none of its parts'}."

    def make_gradients(self) -> None:
        """Make zero gradients before several passes. Made among the activations, they would leave holes in memory."""
        for weight in self.by_name.values() if self._lm.sharded is None else ():
            weight.grad = torch.zeros_like(weight)

    # Fast paths

    def check_fast_paths(self, processes: int) -> None:
        """Compare each fast path with the plain one, once the model is on its device."""
        if self._checked_on != self._lm.engine.device:
            self._checked_on = self._lm.engine.device
            for engine in self._engines:
                check_passes(engine)
            self.share_disabled_fast_paths(processes)

    def share_disabled_fast_paths(self, processes: int) -> None:
        """Disable on every process the fast paths that any has seen fail, with one warning. All call this together.

        The processes share their other warnings too, since the report is the main one's.
        """
        engines = [*self._engines, *filter(None, [self._lm.whole_engine])]
        warnings = self._lm.warnings
        shares = all_gather(([engine.disabled for engine in engines], list(warnings)), processes)
        for disabled, _ in reversed(shares):  # so that the lowest rank's words stay
            for engine, paths in zip(engines, disabled, strict=True):
                for path, warning in list(paths.items()):
                    engine.disable_as(path, warning)
        by_path = {path: warning for engine in reversed(engines) for path, warning in engine.disabled.items()}
        for warning in (*(warning for _, theirs in shares for warning in theirs), *by_path.values()):
            warnings.add(warning)

    # Checkpoints and exports

    def state_dict(self) -> dict[str, Tensor]:
        """Return the trained weights alone, so that a LoRA run stores no base model."""
        return {name: weight.detach() for name, weight in self.by_name.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load trained weights. Every one must be there, and nothing else."""
        load_trained(self._named_as_in(state), state)

    def _named_as_in(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = names_as_stored(self._lm.network, self.by_name, state)
        return {names[name]: weight for name, weight in self.by_name.items()}

    def prepare_to_resume(self, checkpoint: Checkpoint, optimizer: torch.optim.Optimizer) -> None:
        """Require that a checkpoint has these weights, and leave in it this process's part of the optimiser's state."""
        require_fitting(self._named_as_in(checkpoint["state_dict"]), checkpoint["state_dict"])
        optimized = [weight for group in optimizer.param_groups for weight in group["params"]]
        take_own_optimizer_state(checkpoint, shards_of(checkpoint), optimized)

    def on_main_host(self, *, merge_lora: bool) -> AbstractContextManager[None]:
        """Gather a sharded model's adapter on the main process's host. Without one, or for a merge, gather it all."""
        lm = self._lm
        needs_base = merge_lora or not is_adapter(lm.network)
        base = [] if lm.sharded is None else lm.sharded.weights(of_adapter=not needs_base)
        return on_main_host(dict.fromkeys([*base, *self.by_name.values()]))


def open_shards(checkpoint: Checkpoint, processes: int) -> None:
    """If a checkpoint's weights are in shards, verify those, and give it a `state_dict` that reads them."""
    shards = shards_of(checkpoint)
    if shards is not None:
        require_sound(shards, processes)
        checkpoint["state_dict"] = StoredWeights(shards)
