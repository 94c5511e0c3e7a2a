"""A language model within a LightningModule: how it is loaded and checked, and what checkpoints hold of it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from torch import Tensor

from litpolicy.errors import listing, require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.distributed import gathered
from litpolicy.lm.engine import Engine
from litpolicy.lm.hub.loading import load_model, weights_fingerprint
from litpolicy.lm.hub.source import Source, find_source
from litpolicy.lm.memory_plan import CPU_PASS, Job, MemoryPlan, MemoryPlanner
from litpolicy.lm.self_check import self_check
from litpolicy.runtime.memory import explaining_out_of_memory
from litpolicy.runtime.messages import log
from litpolicy.runtime.process import stop_keeping_freed_memory
from litpolicy.runtime.seeds import derive_seed


class LanguageWeights(Algorithm):
    """The half of `LanguageAlgorithm` that knows nothing of rows or answers."""

    fixed_on_resume: ClassVar[tuple[str, ...]] = ("lora", "optimizer")
    adapter_dropout = True
    engine: Engine

    def __init__(self, lr: float, max_grad_norm: float | None) -> None:
        super().__init__(lr, max_grad_norm)
        self.model: Any = None
        self.memory_plan: MemoryPlan | None = None
        self._planner: MemoryPlanner | None = None
        self._checked_on: torch.device | None = None

    @cached_property
    def source(self) -> Source:
        """The model's config and tokenizer."""
        options = {key: self.hparams[key] for key in ("revision", "trust_remote_code", "chat_template")}
        return find_source(self.hparams["model_name_or_path"], warnings=self.warnings, **options)

    def provenance(self) -> dict[str, Any]:
        """The commit of each Hub repository that the model came from."""
        return {"hub_commits": self.source.commits}

    def preferred_precision(self, trainer: Trainer) -> str:
        """bf16 on a GPU that has units for it."""
        fast = isinstance(trainer.accelerator, CUDAAccelerator) and torch.cuda.get_device_capability()[0] >= 8
        return "bf16-mixed" if fast else "32-true"

    def prepare(self, stage: str) -> None:
        """Load the weights, if they can fit."""
        if self.model is None:
            dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32
            self._plan_memory(dtype, training=stage == "fit")
            self._load(dtype)

    # Memory

    def _plan_memory(self, dtype: torch.dtype, *, training: bool) -> None:
        job = Job(
            device=self.trainer.strategy.root_device,
            dtype=dtype,
            lora=self.hparams["lora"],
            bytes_per_trained_weight=self.bytes_per_trained_weight() if training else 4,
            trained_networks=self.trained_networks() if training else 0,
            gradient_checkpointing=self.hparams["gradient_checkpointing"],
            longest_row=self.longest_row(),
            tokens_per_pass=self.hparams["max_tokens_per_pass"],
        )
        self._planner = MemoryPlanner(self.source, job, self.trainer.num_devices)
        plan = self.memory_plan = self._planner.choose(self.warnings)
        if plan.weights + plan.training_state > plan.available / 4:
            stop_keeping_freed_memory()

    @property
    def budget(self) -> int:
        """Tokens in one pass."""
        return int(self.hparams["max_tokens_per_pass"] or (self.memory_plan.budget if self.memory_plan else CPU_PASS))

    def budget_for(self, wanted: int) -> int:
        """A larger budget than the usual one, if it fits."""
        if wanted > self.budget and (self._planner is None or self._planner.plan(self.budget, wanted).fits):
            return wanted
        return self.budget

    def longest_row(self) -> int:
        """The most tokens that one sequence may have."""
        raise NotImplementedError

    def trained_networks(self) -> int:
        """How many language models keep activations for the backward pass."""
        return 1

    def bytes_per_trained_weight(self) -> int:
        """The weight, its gradient and the optimiser's state."""
        return 16 if self.hparams["optimizer"] == "adamw" else 8

    # Loading and checking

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
            for engine in self._engines:
                self_check(engine)
            self.agree_on_fast_paths()

    def agree_on_fast_paths(self) -> None:
        """Close on every process what any of them has closed, with one warning. All must call this together."""
        own = [engine.closed for engine in self._engines], list(self.warnings)
        shares = gathered(own, self.trainer.world_size)
        for closed, _ in reversed(shares):  # so the lowest rank's words stay
            for engine, paths in zip(self._engines, closed, strict=True):
                for path, warning in list(paths.items()):
                    engine.close_as(path, warning)
        closings = {path: warning for engine in reversed(self._engines) for path, warning in engine.closed.items()}
        heard = [warning for _, warnings in shares for warning in warnings]  # since the report is the main process's
        for warning in (*heard, *closings.values()):
            self.warnings.add(warning)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """A fast path may fail on a shape that it meets here for the first time."""
        super().optimizer_step(*args, **kwargs)
        self.agree_on_fast_paths()

    def publish(self, split: str, metrics: dict[str, float]) -> None:
        """Or in an evaluation."""
        self.agree_on_fast_paths()
        super().publish(split, metrics)

    on_predict_end = agree_on_fast_paths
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
        checkpoint["litpolicy"]["starting_place"] = self.source.named.name
        checkpoint["litpolicy"]["hub_commits"] = self.source.commits

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """`load_from_checkpoint` comes here without a Trainer, and so without a model."""
        super().on_load_checkpoint(checkpoint)
        if self.model is None:
            self._load(torch.float32)
        self._require_same_start(checkpoint)

    def _require_same_start(self, checkpoint: dict[str, Any]) -> None:
        """The weights decide whether this is the run's model, wherever it now lies and however its path is typed."""
        stored = checkpoint["litpolicy"]
        name = self.hparams["model_name_or_path"]
        if stored.get("starting_weights", self._start) == self._start:
            return
        typed = checkpoint["hyper_parameters"]["model_name_or_path"]
        same_place = stored["starting_place"] == self.source.named.name if "starting_place" in stored else typed == name
        require(
            same_place,
            f"The checkpoint started from model.model_name_or_path={typed}, and {name} has other weights. Name the "
            "same model, wherever it is now.",
        )
        needed = self.hparams["lora"] is not None or (self._shape is not None and self.hparams.get("kl_coef"))
        commit = stored.get("hub_commits", {}).get(name)
        require(
            not needed,
            f"The weights in {name} have changed since the checkpoint, which needs them as its base or its reference. "
            f"{f'Set model.revision to {commit}' if commit else 'Restore them'}, or start a new run.",
        )
