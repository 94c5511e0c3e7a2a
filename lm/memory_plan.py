"""Estimate a job's memory before any weights are downloaded, and choose a pass size that fits."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from litpolicy.errors import require
from litpolicy.runtime.memory import WAYS_OUT, available_bytes, free_bytes
from litpolicy.runtime.messages import Warnings, log
from litpolicy.runtime.types import Json

from .hub.loading import embedding_shape, train_all_but
from .hub.lora import add_adapter, lora_settings
from .hub.multimodal import auto_class, towers
from .hub.source import Source, loading
from .kernels.head import CHUNK_LOGITS
from .kernels.static_cache import MAX_ROWS
from .sampling.sizes import (
    PREFILLED_PER_TRAINED_TOKEN,
    attention_width,
    cache_bytes_per_token,
    cached_tokens,
    room_for_copies,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

USABLE = 0.95  # the allocator wastes the rest
GPU_PASS = 4096
CPU_PASS = 1024
SMALLEST_PASS = 256
SHORT_ROW = 512  # a job is refused only if it cannot even hold this much of its longest row
SIZING_KEYS = (  # of a LoRA config: those that decide how many weights it has
    *("r", "rank_pattern", "target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern"),
)


@dataclass(frozen=True)
class Workload:
    """What an algorithm asks of a model."""

    device: torch.device
    dtype: torch.dtype  # of the arithmetic, and of frozen weights
    bytes_per_trained_weight: int  # with its gradient, the optimiser's state and any reference or critic
    trained_networks: int  # that each keep their activations; 0 outside training
    longest_row: int
    has_episodes: bool = False


@dataclass(frozen=True)
class Job:
    """What decides a job's memory, beside the model's shape."""

    workload: Workload
    lora: Json | None
    gradient_checkpointing: bool
    tokens_per_pass: int | None  # the user's choice


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes that one process is expected to need, and the pass size that this assumes."""

    weights: int
    training_state: int  # gradients, the optimiser's state and any reference
    sampler: int
    activations: int
    available: int
    budget: int  # tokens in a pass
    largest_pass: int  # a longer row gets a pass of its own

    @property
    def total(self) -> int:
        """The sum of the parts."""
        return self.weights + self.training_state + self.sampler + self.activations

    @property
    def fits(self) -> bool:
        """Whether it leaves the allocator its margin."""
        return self.total <= USABLE * self.available

    def __str__(self) -> str:
        parts = {
            "weights": self.weights,
            "gradients and optimiser": self.training_state,
            "sampler": self.sampler,
            f"passes of {self.largest_pass:,} tokens": self.activations,
        }
        listed = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in parts.items())
        return f"about {self.total / 1e9:,.1f} of {self.available / 1e9:,.1f} GB ({listed})"


class MemoryPlanner:
    """Counts a model's weights on the meta device, where they take no memory.

    Args:
        processes: Those on this node, which share its main memory.
    """

    def __init__(self, source: Source, job: Job, processes: int) -> None:
        self.name = source.base
        self.job = job
        self.workload = job.workload
        self.processes = processes
        self.available = free_bytes(self.workload.device) // (processes if self.workload.device.type == "cpu" else 1)
        self.config = source.config.get_text_config()
        model = _empty_model(source, job.lora)
        self.trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.frozen = sum(weight.numel() for weight in model.parameters()) - self.trained
        self.vocabulary, self.width = embedding_shape(model)

    def choose(self, warnings: Warnings) -> MemoryPlan:
        """Return the plan with the user's pass size, or else the largest that fits. Refuse a job that cannot fit."""
        plan = self._largest()
        on_gpu = self.workload.device.type == "cuda"
        if not plan.fits:
            warnings.add(f"The largest pass may not fit in memory: it needs {plan}. {WAYS_OUT}")
        elif on_gpu:
            log.info(f"Memory on each GPU: {plan}")
        host = available_bytes(torch.device("cpu"))
        if on_gpu and self.processes * plan.weights > host:
            warnings.add(
                f"Each of the {self.processes} processes loads {plan.weights / 1e9:,.0f} GB of weights through main "
                f"memory, of which this job may use {host / 1e9:,.0f} GB. If a process is killed, ask for more."
            )
        return plan

    def _largest(self) -> MemoryPlan:
        smallest = self.plan(SMALLEST_PASS, min(self.workload.longest_row, SHORT_ROW))
        needed = smallest.total if self.workload.device.type == "cuda" else smallest.weights + smallest.training_state
        count = (self.trained + self.frozen) / 1e9
        require(
            needed <= USABLE * self.available,
            f"{self.name} has {count:.2g} billion weights, and needs {smallest}, and a twentieth to spare. {WAYS_OUT}",
        )
        if self.job.tokens_per_pass is not None:
            return self.plan(self.job.tokens_per_pass)
        budget = CPU_PASS
        if self.workload.device.type == "cuda":
            budget = GPU_PASS
        elif self.workload.has_episodes:  # a group of them is long, and each further pass repeats its prompt
            budget = 2 * CPU_PASS
        while budget > SMALLEST_PASS and not self.plan(budget).fits:
            budget //= 2
        return self.plan(budget)

    def plan(self, budget: int, tokens: int | None = None) -> MemoryPlan:
        """Estimate the memory for a budget. `tokens` is the largest pass; unset, the budget or the longest row."""
        tokens = max(budget, self.workload.longest_row) if tokens is None else tokens
        frozen_size = 4 if self.job.lora is None else self.workload.dtype.itemsize
        weights = frozen_size * self.frozen + 4 * self.trained
        state = (self.workload.bytes_per_trained_weight - 4) * self.trained
        cast = 2 * self.trained if self.workload.dtype == torch.bfloat16 else 0  # autocast's copies, and the sampler's
        sampler = 0
        if self.workload.device.type == "cuda":  # elsewhere the sampler's memory is free again before training needs it
            sampler += cached_tokens(self.config, budget, self.workload.device) * self._cache_bytes()
            sampler += int(min(cast, room_for_copies(weights + 12 * self.trained, self.workload.device)))
            sampler += MAX_ROWS * self.vocabulary * self.workload.dtype.itemsize
        logits = 12 * min(tokens * self.vocabulary, CHUNK_LOGITS)
        training = self.workload.trained_networks * (cast + tokens * self._activation_bytes())
        prefill = max(PREFILLED_PER_TRAINED_TOKEN * budget, tokens) * (self._layer_bytes() + 2 * self._cache_bytes())
        return MemoryPlan(weights, state, sampler, max(training + logits, prefill), self.available, budget, tokens)

    def _cache_bytes(self) -> int:
        return cache_bytes_per_token(self.config) * (4 + self.workload.dtype.itemsize) // 8

    def _activation_bytes(self) -> int:
        """Return what one token keeps for the backward pass, in all layers."""
        layers: int = self.config.num_hidden_layers
        if not self.job.gradient_checkpointing:
            return (layers + 1) * self._layer_bytes()
        residual = 4 if self.job.lora is None else self.workload.dtype.itemsize
        return int(layers * self.width * residual + 2 * self._layer_bytes())

    def _layer_bytes(self) -> int:
        """Return what one token keeps in one layer: for the norms, for attention with its padding, and for the MLP."""
        config = self.config
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * self.width
        inner *= getattr(config, "num_experts_per_tok", None) or 1
        mixed = self.job.lora is None and self.workload.dtype == torch.bfloat16  # then each layer casts its input anew
        numbers = (9 if mixed else 4) * self.width + 7 * attention_width(config) + 3 * inner
        if config.model_type.startswith("gemma"):  # it has four norms, which work in fp32
            numbers += 9 * self.width
        return int(numbers * self.workload.dtype.itemsize)


def _empty_model(source: Source, lora: Json | None) -> "PreTrainedModel":
    with loading(source.base), torch.device("meta"):
        config = copy.deepcopy(source.config)
        model: PreTrainedModel = auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code)
        if lora is None:
            train_all_but(model, towers(model))
            return model
        settings = source.adapter_settings or lora_settings(lora)
        sizing = {key: settings[key] for key in SIZING_KEYS if settings.get(key) is not None}
        return add_adapter(model, sizing, left_alone=towers(model) if source.adapter is None else ())
