"""A language model within a LightningModule: how it is loaded and checked, and what checkpoints hold of it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from torch import Tensor

from ..errors import listing, require
from ..lm.engine import Engine
from ..lm.loading import load_model, weights_fingerprint
from ..lm.memory import available_bytes, explaining_out_of_memory, require_room
from ..lm.self_check import self_check
from ..lm.source import Source, find_source
from ..notices import log
from ..seeds import derive_seed
from ..tuning import stop_keeping_freed_memory
from .base import Algorithm


class LanguageWeights(Algorithm):
    """The half of `LanguageAlgorithm` that knows nothing of rows or answers."""

    fixed_on_resume: ClassVar[tuple[str, ...]] = ("model_name_or_path", "lora", "optimizer")
    adapter_dropout = True
    engine: Engine

    def __init__(self, lr: float, max_grad_norm: float | None) -> None:
        super().__init__(lr, max_grad_norm)
        self.model: Any = None
        self._checked_on: torch.device | None = None

    @cached_property
    def source(self) -> Source:
        """The model's config and tokenizer."""
        options = {key: self.hparams[key] for key in ("trust_remote_code", "chat_template")}
        return find_source(self.hparams["model_name_or_path"], **options)

    def preferred_precision(self, trainer: Trainer) -> str:
        """bf16 on a GPU that has units for it."""
        fast = isinstance(trainer.accelerator, CUDAAccelerator) and torch.cuda.get_device_capability()[0] >= 8
        return "bf16-mixed" if fast else "32-true"

    def prepare(self, stage: str) -> None:
        """Load the weights, if they can fit."""
        if self.model is None:
            trainer, keys = self.trainer, self.hparams
            dtype = torch.bfloat16 if trainer.precision == "bf16-mixed" else torch.float32
            state = self.bytes_per_trained_weight() if stage == "fit" else 4
            device = trainer.strategy.root_device
            room = available_bytes(device) // (trainer.num_devices if device.type == "cpu" else 1)
            if require_room(self.source, state if keys["lora"] is None else dtype.itemsize, room) > 1 / 4:
                stop_keeping_freed_memory()
            self._load(dtype)

    def bytes_per_trained_weight(self) -> int:
        """The weight, its gradient and the optimiser's state."""
        return 16 if self.hparams["optimizer"] == "adamw" else 8

    def add_networks(self) -> list[Engine]:
        """Make whatever is trained beside the language model, and return any engines that it has."""
        return []

    def _load(self, frozen_dtype: torch.dtype) -> None:
        options = {key: self.hparams[key] for key in ("lora", "gradient_checkpointing")}
        options |= {"use_dropout": self.hparams.get("use_dropout", False), "adapter_dropout": self.adapter_dropout}
        with torch.random.fork_rng(devices=[]), explaining_out_of_memory():
            torch.default_generator.manual_seed(derive_seed(self.seed, "weights"))
            self.model = load_model(self.source, frozen_dtype=frozen_dtype, **options)
        self.engine = Engine(self.model)
        self._start = weights_fingerprint(self.model, new_adapter=self.source.adapter is None)
        self._engines = [self.engine, *self.add_networks()]
        self._trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        # DDP would keep a second copy of every gradient, though we sum them ourselves. It insists on one weight.
        smallest = min(self.trained_parameters(), key=Tensor.numel)
        every = self.named_parameters(remove_duplicate=False)
        self._ddp_params_and_buffers_to_ignore = [name for name, weight in every if weight is not smallest]
        total, trained = (sum(w.numel() for w in weights) for weights in (self.parameters(), self.trained_parameters()))
        log.info(f"Model: {self.hparams['model_name_or_path']}, training {trained:,} of {total:,} weights")

    def trained_parameters(self) -> list[Tensor]:
        """All weights, or the adapter's."""
        return list(self._trained.values())

    def check_engine(self) -> None:
        """Prove the fast paths, once the model is on its device."""
        if self._checked_on != self.engine.device:
            self._checked_on = self.engine.device
            for note in (note for engine in self._engines for note in self_check(engine)):
                self.warnings.add(note)

    on_fit_start = on_test_start = on_predict_start = check_engine

    def on_validation_start(self) -> None:
        """See `check_engine`."""
        super().on_validation_start()
        self.check_engine()

    # Checkpoints hold only what is trained

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The trained weights alone, so a LoRA run stores no base model."""
        if args or kwargs:  # a wrapper is collecting its children
            return super().state_dict(*args, **kwargs)
        return {name: weight.detach() for name, weight in self._trained.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Every trained weight must be there, and nothing else."""
        shapes = [{(name, tuple(weight.shape)) for name, weight in d.items()} for d in (state_dict, self._trained)]
        odd = sorted({name for name, _ in shapes[0] ^ shapes[1]})
        require(not odd, f"The checkpoint's weights do not fit this model: {listing(odd, 3)}.")
        super().load_state_dict(state_dict, strict=False)
        return torch.nn.modules.module._IncompatibleKeys([], [])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what identifies the starting weights, which the checkpoint does not hold."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"]["starting_weights"] = self._start

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """`load_from_checkpoint` comes here without a Trainer, and so without a model."""
        super().on_load_checkpoint(checkpoint)
        if self.model is None:
            self._load(torch.float32)
        needed = self.hparams["lora"] is not None or (self._shape is not None and self.hparams.get("kl_coef"))
        require(
            not needed or checkpoint["litpolicy"].get("starting_weights", self._start) == self._start,
            f"The weights in {self.hparams['model_name_or_path']} have changed since the checkpoint, which needs them "
            "as its base or its reference. Restore them, or start a new run.",
        )
