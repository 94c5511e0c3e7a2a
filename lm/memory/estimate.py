"""Estimate the memory that one process needs, from a model's config alone."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import nn

from litpolicy.lm.engine import smallest_passes
from litpolicy.lm.hub import quantisation
from litpolicy.lm.hub.loading import LoadOptions, embedding_shape, frozen_towers, text_class_changes, train_all_but
from litpolicy.lm.hub.lora import add_adapter, lora_settings
from litpolicy.lm.hub.multimodal import auto_class
from litpolicy.lm.hub.source import ModelSource, loading
from litpolicy.lm.kernels.attention.static_cache import MAX_ROWS
from litpolicy.lm.kernels.decoding import cpu_step
from litpolicy.lm.kernels.experts.stacks import empty_stacks, expert_layers, is_routed, stacks_of, unwrapped
from litpolicy.lm.kernels.four_bits import can_quantise_stack
from litpolicy.lm.kernels.head import CHUNK_LOGITS
from litpolicy.lm.kernels.structure import blocks, sharded_blocks
from litpolicy.lm.packing import Tokens, tree_passes
from litpolicy.lm.pictures.features import cache_bytes
from litpolicy.lm.sampling.sizes import (
    PREFILLED_PER_TRAINED_TOKEN,
    attention_width,
    cache_bytes_per_token,
    cached_tokens,
    room_for_copies,
)
from litpolicy.runtime.types import Json

from .pictures import TowerLoad

if TYPE_CHECKING:
    from transformers import PreTrainedModel

USABLE = 0.95  # the allocator wastes the rest
PROGRAM = 800_000_000  # Python, the libraries and their buffers, in main memory
LONG_PASS = 1.5  # times the budget, beyond which a pass is held to the memory of the budget
ROUTING_BYTES = 12  # for each number of a routed row: its copies, and its sums in fp32
SIZING_KEYS = (  # of a LoRA config: those that decide how many weights it has
    *("r", "rank_pattern", "target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern"),
)
CHOICES_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # the experts for each token, in a config


@dataclass(frozen=True)
class Workload:
    """What an algorithm asks of a model."""

    device: torch.device
    dtype: torch.dtype  # of the arithmetic, and of frozen weights
    bytes_per_trained_weight: int  # with its gradient, the optimiser's state and any critic
    trained_networks: int  # that each keep their activations; 0 outside training
    longest_row: int
    longest_prompt: int | None = None  # where the rest of a row is sampled, and so may be shorter
    has_episodes: bool = False
    has_reference: bool = False
    samples: bool = True  # at any time
    samples_in_updates: bool = False
    max_staleness: int = 0
    shards: int = 1
    processes: int = 1
    updates: Sequence[Sequence[Tokens]] = ()  # the sequences of a few, which show how full a pass gets


@dataclass(frozen=True)
class MemoryDemand:
    """What decides a job's memory, beside the model's shape."""

    workload: Workload
    lora: Json | None
    gradient_checkpointing: bool
    tokens_per_pass: int | None  # the user's choice
    in_4_bits: bool = False
    train_towers: bool = False


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes that one process is expected to need, and the pass size that this assumes."""

    weights: int
    training_state: int  # gradients and the optimiser's state
    reference: int
    sampler: int
    activations: int
    program: int
    shared: int  # of the sampler's memory, that training uses at other times
    available: int
    budget: int  # tokens in a pass
    largest_pass: int  # a longer row gets a pass of its own
    recomputed_blocks: int  # in that pass

    @property
    def lasting(self) -> int:
        """What no pass size changes."""
        return self.weights + self.training_state + self.reference

    @property
    def total(self) -> int:
        """The peak."""
        return self.lasting + self.sampler + self.activations + self.program - self.shared

    @property
    def fits(self) -> bool:
        """Whether it leaves the allocator its margin."""
        return self.total <= USABLE * self.available

    def as_json(self) -> Json:
        """Return the report's `memory_plan`, in bytes."""
        names = ("total", "weights", "training_state", "reference", "sampler", "activations", "program")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        recomputed = f" with {self.recomputed_blocks} blocks recomputed" if self.recomputed_blocks else ""
        parts = {
            "weights": self.weights,
            "gradients and optimiser": self.training_state,
            "reference": self.reference,
            "sampler between passes" if self.shared else "sampler": self.sampler,
            f"activations in passes of {self.largest_pass:,} tokens{recomputed}": self.activations,
            **({"program": self.program} if self.program else {}),
        }
        listed = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in parts.items())
        return f"about {self.total / 1e9:,.1f} of {self.available / 1e9:,.1f} GB ({listed})"


@dataclass(frozen=True)
class Counts:
    """A model's numbers of weights."""

    total: int
    trained: int
    quantisable: int  # the frozen ones in the linear layers of its blocks
    largest_block: int
    outside_blocks: int
    vocabulary: int
    width: int

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "Counts":
        """Count them."""
        from transformers.pytorch_utils import Conv1D

        parts = blocks(model).values()
        sizes = [sum(weight.numel() for weight in block.parameters()) for block in sharded_blocks(model).values()]
        linear = [layer.weight for block in parts for layer in block.modules() if isinstance(layer, nn.Linear | Conv1D)]
        total = sum(weight.numel() for weight in model.parameters())
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        quantisable = sum(weight.numel() for weight in linear if not weight.requires_grad)
        return cls(total, trained, quantisable, max(sizes, default=0), total - sum(sizes), *embedding_shape(model))


@dataclass(frozen=True)
class ExpertCounts:
    """The sizes of a model's stacked experts, which are all 0 if it has none."""

    layers: int = 0
    weights: int = 0
    quantisable: int = 0
    rows: int = 0  # that a token takes in one layer: one for each of its experts
    inner: int = 0  # numbers in a row between the two projections, before the activation
    narrow: int = 0  # in a row within the adapter
    shared: int = 0  # that a token keeps in a layer's shared experts

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "ExpertCounts":
        """Count them."""
        layers = list(expert_layers(model).values())
        if not layers:
            return cls()
        weights = [stack.weight for layer in layers for stack in empty_stacks(unwrapped(layer))]
        stacks = stacks_of(layers[0])
        count, _, inner = stacks[0].shape
        stated = (getattr(model.config.get_text_config(), key, None) for key in CHOICES_KEYS)
        rows = next((value for value in stated if isinstance(value, int)), 2)
        shared = sum(
            layer.out_features
            for name, layer in model.named_modules()
            if ".shared_" in name and "lora_" not in name and isinstance(layer, nn.Linear)
        )
        return cls(
            layers=len(layers),
            weights=sum(weight.numel() for weight in weights),
            quantisable=sum(weight.numel() for weight in weights if can_quantise_stack(weight)),
            rows=rows if is_routed(unwrapped(layers[0])) else count,
            inner=inner,
            narrow=sum(stack.down.shape[1] for stack in stacks if stack.down is not None),
            shared=shared // len(layers),
        )


class Estimator:
    """Estimates one job. It counts the weights on the meta device, where they take no memory."""

    def __init__(self, source: ModelSource, job: MemoryDemand, available: int) -> None:
        self.job = job
        self.workload = job.workload
        self.available = available
        self.config = source.config.get_text_config()
        model = empty_model(source, job.lora, train_towers=job.train_towers)
        self.counts = Counts.of(model)
        self.experts = ExpertCounts.of(model)
        self.tower = TowerLoad.of(source.config, job.workload.updates)
        rounded_experts = self.experts.quantisable if source.rounds_experts and not source.is_quantised else 0
        self._quantised = self.counts.quantisable + rounded_experts if job.in_4_bits else 0
        self.unrounded_experts = self.experts.weights - rounded_experts if job.in_4_bits else 0
        self._size = job.workload.dtype.itemsize
        self._on_gpu = job.workload.device.type == "cuda"
        self._fullest_pass = cache(self._measure_passes)

    def plan(self, budget: int, tokens: int | None = None) -> MemoryPlan:
        """Estimate the memory for a budget. `tokens` is the largest pass; unset, it follows from the budget."""
        tokens = max(self._fullest_pass(budget), self.workload.longest_row) if tokens is None else tokens
        if tokens <= budget or self.job.gradient_checkpointing or not self.workload.trained_networks:
            return self._plan(budget, tokens, 0)
        # A GPU's memory is there to be filled. Main memory is shared, and a budget that the user has set is meant.
        is_held = tokens > LONG_PASS * budget and (not self._on_gpu or self.job.tokens_per_pass is not None)
        most = self._plan(budget, budget, 0).activations if is_held else math.inf
        for recomputed in range(self.config.num_hidden_layers + 1):
            plan = self._plan(budget, tokens, recomputed)
            if plan.fits and plan.activations <= most:
                break
        return plan

    def _plan(self, budget: int, tokens: int, recomputed: int) -> MemoryPlan:
        workload = self.workload
        counts = self.counts
        trained = counts.trained // workload.shards
        state = (workload.bytes_per_trained_weight - 4) * trained
        gradients = 4 * trained * workload.trained_networks

        logits = 12 * min(tokens * counts.vocabulary, CHUNK_LOGITS)
        training = tokens * (workload.trained_networks * self._activation_bytes(recomputed) + self._routing_bytes())
        training += max(1, workload.trained_networks) * self._working_weights() + logits
        prompts = PREFILLED_PER_TRAINED_TOKEN * (budget if self._on_gpu else min(budget, tokens))
        prefilled = self._layer_bytes() + self._routing_bytes() + 2 * self._cache_bytes()
        prefill = max(prompts, tokens) * prefilled if workload.samples else 0
        has_replica = workload.samples and workload.max_staleness > 0  # which samples during training's passes
        activations = training + prefill if has_replica else max(training, prefill)
        activations += self._picture_bytes(tokens)

        sampler = self._sampler(budget) if workload.samples else 0
        is_kept = self._on_gpu and (workload.shards == 1 or workload.samples_in_updates)  # for its CUDA graphs
        if has_replica and workload.shards == 1:
            sampler += 4 * counts.trained
        if workload.max_staleness and not self._on_gpu:  # the snapshots, which are in main memory
            state += (workload.max_staleness + 1) * 4 * counts.trained
        return MemoryPlan(
            weights=self._weights(),
            training_state=state,
            reference=4 * trained if workload.has_reference else 0,
            sampler=sampler,
            activations=activations,
            program=0 if self._on_gpu else PROGRAM,
            shared=0 if is_kept or has_replica else min(sampler, activations + gradients),
            available=self.available,
            budget=budget,
            largest_pass=tokens,
            recomputed_blocks=recomputed,
        )

    def _measure_passes(self, budget: int) -> int:
        """Count the tokens in the fullest pass. A GPU has no swap to fall back on, so there it is the whole budget."""
        if self._on_gpu or not self.workload.updates:
            return budget
        batches = [{index: _with_target(one) for index, one in enumerate(batch)} for batch in self.workload.updates]
        layout = tree_passes if self.experts.layers else smallest_passes
        return max(inputs.ids.numel() for batch in batches for inputs in layout(batch, budget))

    # Weights

    def _weights(self) -> int:
        counts = self.counts
        frozen = counts.total - counts.trained
        size = 4 if self.job.lora is None else self._size
        base = size * (frozen - self._quantised) + int(quantisation.BYTES_PER_WEIGHT * self._quantised)
        copies = max(1, self.workload.trained_networks) if self.workload.shards > 1 else 1  # a critic has its own
        return (copies * base + 4 * counts.trained) // self.workload.shards

    def _working_weights(self) -> int:
        """Count the other forms that weights take within a pass."""
        counts = self.counts
        if self.workload.shards > 1:
            # The embeddings and the head stay gathered, with a block and the next. Gradients are summed in fp32.
            gradient = self._size + 4 if self.job.lora is None and self.workload.trained_networks else 0
            return (counts.outside_blocks + 2 * counts.largest_block) * (self._size + gradient)
        cast = 2 * counts.trained if self._size == 2 else 0  # autocast's copies
        if self.experts.narrow and self._size == 4:  # half of the experts' adapter is laid out anew
            cast = 2 * counts.trained
        dequantised = counts.largest_block * self._size // (1 if self.experts.layers else 2)
        return cast + (dequantised if self.job.in_4_bits else 0)

    def _sampler(self, budget: int) -> int:
        counts = self.counts
        device = self.workload.device
        if self.workload.shards > 1:
            copies = counts.total * self._size
        else:
            wanted = 2 * counts.trained
            if self._size == 4:  # a CPU lays the weights out for decoding
                wanted = 4 * (counts.total - self.experts.weights - (counts.quantisable if self.job.in_4_bits else 0))
                if self._on_gpu or (not self.job.in_4_bits and cpu_step.is_expected(self.config)):
                    wanted = 4 * counts.trained if self.experts.narrow else 0
                    if not self._on_gpu and self.job.lora is not None and self.config.dtype == torch.bfloat16:
                        wanted += 2 * counts.total  # the frozen weights, as they were published
            copies = int(min(wanted, room_for_copies(self._weights() + 12 * counts.trained, device)))
        if not self._on_gpu:
            return copies + 2 * self._fullest_pass(budget) * self._cache_bytes()
        cached = cached_tokens(self.config, budget, device) * self._cache_bytes()
        return copies + cached + MAX_ROWS * counts.vocabulary * self._size

    # Activations

    def _picture_bytes(self, tokens: int) -> int:
        """Return what the image tower takes in a pass, and on a CPU what is kept of a frozen one's results."""
        if self.tower is None:
            return 0
        working = self._size * self.tower.working_numbers()
        if not self.job.train_towers:
            return working + (0 if self._on_gpu else cache_bytes(self._weights()))
        kept = self.tower.kept_numbers(tokens, recomputes=self.job.gradient_checkpointing)
        return working + self.workload.trained_networks * self._size * kept

    def _cache_bytes(self) -> int:
        return cache_bytes_per_token(self.config) * (4 + self._size) // 8

    def _activation_bytes(self, recomputed: int) -> int:
        """Return what one token keeps for the backward pass, in all layers."""
        layers: int = self.config.num_hidden_layers
        if self.job.gradient_checkpointing:
            recomputed = layers
        residual = 4 if self._is_mixed else self._size
        whole = max(1, layers - recomputed) + 1  # backward has freed the last blocks before it recomputes one
        return int(recomputed * self.counts.width * residual + whole * self._layer_bytes())

    @property
    def _is_mixed(self) -> bool:
        """Whether the weights are in fp32 and the products in bf16, so that each layer casts its input anew."""
        return self.job.lora is None and self._size == 2 and self.workload.shards == 1

    def _layer_bytes(self) -> int:
        """Return what one token keeps in one layer: for the norms, for attention with its padding, and for the MLP."""
        config = self.config
        width = self.counts.width
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * width
        inner *= getattr(config, "num_experts_per_tok", None) or 1
        mlp = self._expert_numbers() if self.experts.layers else 3 * inner
        numbers = (9 if self._is_mixed else 4) * width + (7 if self._on_gpu else 4) * attention_width(config) + mlp
        if config.model_type.startswith("gemma"):  # it has four norms, which work in fp32
            numbers += 9 * width
        return int(numbers * self._size)

    def _expert_numbers(self) -> int:
        """Count what one token keeps in a layer's experts. Trained ones run transformers' forward, which keeps more."""
        experts = self.experts
        row = experts.inner + experts.narrow if self.job.lora is not None else 2 * (experts.inner + self.counts.width)
        return experts.rows * row + experts.shared

    def _routing_bytes(self) -> int:
        """Return what one token takes in the layer of experts that is at work. A CPU takes one expert at a time."""
        if not self._on_gpu:
            return 0
        return self.experts.rows * ROUTING_BYTES * (self.counts.width + self.experts.inner)


def _with_target(tokens: Tokens) -> Tokens:
    return tokens if tokens.count else Tokens.of(tokens.ids, [0])


def empty_model(source: ModelSource, lora: Json | None, *, train_towers: bool = False) -> "PreTrainedModel":
    """Make a model and its adapter on the meta device, from the small files alone."""
    with loading(source.base), torch.device("meta"):
        config = copy.deepcopy(source.config)
        model: PreTrainedModel = auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code)
        frozen = frozen_towers(model, LoadOptions(train_towers=train_towers))
        if lora is None:
            train_all_but(model, frozen)
            return model
        settings = source.adapter_settings or lora_settings(lora)
        settings = settings | (text_class_changes(model, source) or {})
        sizing = {key: settings[key] for key in SIZING_KEYS if settings.get(key) is not None}
        if "target_modules" in settings:  # null is not the default
            sizing["target_modules"] = settings["target_modules"]
        return add_adapter(model, sizing, left_alone=frozen if source.adapter is None else ())
