"""The weights that a language algorithm holds: loading them, proving their fast paths, and their checkpoints."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from datetime import date
from typing import Any

import torch
from torch import Tensor

from litpolicy.lightning_modules.core.algorithm import Algorithm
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
from litpolicy.lm.hub.multimodal import tower_weights
from litpolicy.lm.model import LanguageModel
from litpolicy.lm.self_check import check_passes
from litpolicy.runtime.internals.torch_internals import hide_from_ddp
from litpolicy.runtime.machine.shards import on_main_host, shard_of
from litpolicy.runtime.messages import log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Checkpoint, Json

from . import starting_weights
from .fast_paths import agree_on_fast_paths


class HeldModel(Algorithm):
    """The part of `LanguageAlgorithm` that looks after the weights. That class's constructor sets the attributes."""

    can_be_sharded = True
    lm: LanguageModel
    optimizer_name: str
    _trained: dict[str, Tensor]
    _engines: list[Engine]
    _checked_on: torch.device | None
    _has_rows: bool
    _predicting: ExitStack
    _processes: int

    # What a subclass supplies

    def prepare_rows(self) -> None:
        """Give the data an encoder, to have the rows tokenised in the form that this algorithm learns from."""
        raise NotImplementedError

    def add_networks(self) -> list[Engine]:
        """Make whatever is trained beside the language model, and return any engines that it has."""
        return []

    # Loading

    def _load(self, frozen_dtype: torch.dtype) -> None:
        self.lm.load(frozen_dtype, derive_seed(self.seed, "weights"))
        self.model = self.lm.network  # as a submodule, so that Lightning moves it to the device
        self._engines = [self.lm.engine, *self.add_networks()]
        self._trained = {name: shard_of(weight) for name, weight in self.named_parameters() if weight.requires_grad}
        # DDP would keep a second copy of every gradient, though we sum them ourselves. It insists on one weight.
        smallest = min(self.trained_parameters(), key=Tensor.numel)
        every = self.named_parameters(remove_duplicate=False)
        hide_from_ddp(self, [name for name, weight in every if weight is not smallest])
        total = sum(getattr(weight, "quant_state", weight).shape.numel() for weight in self.parameters())
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        log.info(f"Model: {self.lm.settings.name_or_path}, training {trained:,} of {total:,} weights")

    def check_engines(self) -> None:
        """Prove the fast paths, once the model is on its device."""
        if self._checked_on != self.lm.engine.device:
            self._checked_on = self.lm.engine.device
            for engine in self._engines:
                check_passes(engine)
            self.share_closed_paths()

    def share_closed_paths(self) -> None:
        """Tell the other processes of a fast path that has failed on a shape which this one met first."""
        engines = [*self._engines, *filter(None, [self.lm.whole_engine])]
        agree_on_fast_paths(engines, self.warnings, self.trainer.world_size)

    on_fit_start = on_test_start = check_engines

    def on_predict_start(self) -> None:
        """Prove the fast paths, and gather a sharded model."""
        self.check_engines()
        self._predicting.enter_context(self.lm.whole())

    def on_predict_end(self) -> None:
        """Undo that."""
        self._predicting.close()
        self.share_closed_paths()

    def on_validation_start(self) -> None:
        """Prove the fast paths, where validation is all that the Trainer runs."""
        super().on_validation_start()
        self.check_engines()

    # Training

    def trained_parameters(self) -> list[Tensor]:
        """Return all the weights, or under LoRA the adapter's, with those of any network beside the model."""
        return list(self._trained.values())

    def make_gradients(self) -> None:
        """Make zero gradients before several passes. Made among the activations, they would leave holes in memory."""
        for weight in self.trained_parameters() if self.lm.sharded is None else ():
            weight.grad = torch.zeros_like(weight)

    # Checkpoints hold only what is trained

    def fixed_settings(self) -> Json:
        """Return the settings that decide which tensors a checkpoint holds."""
        settings = self.lm.settings
        return {"lora": settings.lora, "optimizer": self.optimizer_name, "quantization": settings.quantization}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the trained weights alone, so that a LoRA run stores no base model."""
        if args or kwargs:  # a wrapper is collecting its children
            return super().state_dict(*args, **kwargs)
        return {name: weight.detach() for name, weight in self._trained.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Load trained weights. Every one must be there, and nothing else."""
        load_trained(self._trained, state_dict)
        result = super().load_state_dict({}, strict=False)
        result.missing_keys.clear()  # the frozen weights
        return result

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add what identifies the starting weights, and the run's date."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"].update(starting_weights.identify(self.lm), date=self.lm.day.isoformat())

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Take up the run's date, and require its model."""
        stored_day = checkpoint.get("litpolicy", {}).get("date")
        if stored_day is not None:
            self._take_up_day(date.fromisoformat(stored_day))
        super().on_load_checkpoint(checkpoint)
        if not self.lm.is_loaded:  # `load_from_checkpoint` comes here without a Trainer
            self._load(torch.float32)
        shards = shards_of(checkpoint)
        if shards is not None:
            require_sound(shards, self._processes)
            checkpoint["state_dict"] = StoredWeights(shards)
        self._take_up_towers(checkpoint["state_dict"])
        self._take_up_rounding(checkpoint["litpolicy"]["rounds_adapters_base"])
        starting_weights.require_same_start(self.lm, checkpoint)
        if self._shape is not None and self.trainer.state.fn == "fit":
            require_fitting(self._trained, checkpoint["state_dict"])
            optimized = [weight for group in self.configure_optimizers().param_groups for weight in group["params"]]
            take_own_optimizer_state(checkpoint, shards, optimized)

    def _take_up_towers(self, weights: Mapping[str, Tensor]) -> None:
        """Load the model anew for a checkpoint of the first release, which counts a model's towers as trained."""
        if tower_weights(self.lm.network, weights) - self._trained.keys():
            self.lm.settings.train_towers = True
            self._checked_on = None
            self._load(self.lm.network.dtype)

    def _take_up_rounding(self, was_rounded: bool) -> None:
        """Load the model anew for a run that put a 4-bit adapter on the base as it is stored."""
        lm = self.lm
        if lm.source.adapter_needs_4_bits and not was_rounded and not lm.settings.quantization:
            lm.source = replace(lm.source, adapter_needs_4_bits=False)
            self._checked_on = None
            self._load(lm.network.dtype)

    def _take_up_day(self, day: date) -> None:
        """Keep to the run's first date. Rows whose template has printed another are tokenised again."""
        if day == self.lm.day:
            return
        self.lm.day = day
        if self._has_rows and self.lm.tokeniser.prints_the_date:
            log.info(f"The chat template prints the date, which for this run is {day}.")
            self.prepare_rows()

    # Export

    def provenance(self) -> Json:
        """Return the commit of each Hub repository that the model came from, and the memory that was planned."""
        plan = self.lm.memory_plan
        return {"hub_commits": self.lm.source.commits, "memory_plan": plan and plan.as_json()}

    def check_export(self, *, merge_lora: bool) -> None:
        """Refuse an adapter that is to be merged and cannot be."""
        if merge_lora:
            self.lm.require_mergeable("export.merge_lora asks for that")

    def ready_to_export(self, *, merge_lora: bool) -> AbstractContextManager[None]:
        """Gather a sharded model's trained weights on the main process's host, and for a merge the frozen ones too."""
        needs_base = merge_lora or not is_adapter(self.lm.network)
        base = self.lm.sharded.weights() if self.lm.sharded is not None and needs_base else []
        return on_main_host(dict.fromkeys([*base, *self.trained_parameters()]))
