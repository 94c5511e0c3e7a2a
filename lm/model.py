"""A language model as an algorithm holds it: its files, its tokeniser, its weights, and what it can compute."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from litpolicy.errors import require
from litpolicy.runtime.machine.memory import explaining_out_of_memory
from litpolicy.runtime.machine.process import (
    hand_back_freed_memory,
    pause_keeping_freed_memory,
    stop_keeping_freed_memory,
)
from litpolicy.runtime.machine.shards import gathered, own_rows, shard_of
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json

from .auxiliary.reference import Reference
from .auxiliary.replica import replicate
from .engine import Engine, Scores
from .hub import saving
from .hub.fingerprints import weights_fingerprint
from .hub.loading import LoadOptions, load_model
from .hub.lora import lora_settings, require_mergeable
from .hub.quantisation import import_bitsandbytes
from .hub.source import GivenTokenizer, ModelSource, find_source
from .hub.unsaved import scratch
from .hub.unsaved.loaded import LoadedModel
from .memory.blueprint import Blueprint
from .memory.estimate import MemoryDemand, MemoryPlan, Workload, empty_model
from .memory.plan import CPU_PASS, MemoryPlanner
from .memory.sharding import Recipe, ShardedNetwork
from .packing import Pass, Tokens, empty_pass, with_short_rows
from .pictures.features import PictureEncoder, cache_bytes
from .pictures.processor import PictureProcessor
from .sampling.answers import AnswerRules
from .sampling.draws import Sampling
from .sampling.grammar.masks import Grammar
from .sampling.requests import Stops
from .sampling.sampler import BatchSampler, SamplingSession
from .self_check import check_continuing, check_decoding, check_passes
from .tokenising import Tokeniser

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass
class ModelSettings:
    """Which model to load, and how. Most are keys under `model`, which docs/keys.md describes."""

    name_or_path: str = ""
    loaded: LoadedModel | None = None  # the caller's own, of which `name_or_path` is then only the label
    tokenizer: GivenTokenizer = None
    revision: str | None = None
    lora: Json | None = None
    quantization: Literal["nf4"] | None = None
    max_tokens_per_pass: int | None = None
    gradient_checkpointing: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    trust_remote_code: bool = False
    use_dropout: bool = False  # the model's own
    adapter_dropout: bool = True
    train_towers: bool = False  # the image encoder and its projector
    train_every_tower: bool = False  # for a checkpoint that holds them all
    symbols: tuple[tuple[str, float], ...] = ()  # the task's, with their odds, for a model that starts from nothing


class LanguageModel:
    """A causal language model. The small files are read when first needed, and the weights by `load`.

    Attributes:
        network: The transformers model, within a PEFT wrapper if it has an adapter.
        engine: What runs it.
        fingerprint: Identifies the weights as they were loaded.
        reference: The weights to measure a KL penalty against, once `keep_reference` has been called.
        sharded: What holds the weights, if they are spread over the processes.
        whole_engine: What samples from such a model, once `whole` has been called.
        grammar: What its answers are held to.
    """

    network: "PreTrainedModel"
    engine: Engine
    fingerprint: str

    def __init__(self, settings: ModelSettings, warnings: Warnings) -> None:
        self.settings = settings
        self.warnings = warnings
        self.is_loaded = False
        self.reference: Reference | None = None
        self.memory_plan: MemoryPlan | None = None
        self._planner: MemoryPlanner | None = None
        self._workload: Workload | None = None
        self.sharded: ShardedNetwork | None = None
        self.whole_engine: Engine | None = None
        self.grammar: Grammar | None = None
        self._day = date.today()

    @classmethod
    def from_pretrained(cls, name_or_path: str) -> "LanguageModel":
        """Load a model onto the CPU, ready to sample from and to score with."""
        lm = cls(ModelSettings(name_or_path), Warnings())
        lm.pictures.is_expected = lm.pictures.processor.is_usable
        lm.load(torch.float32, seed=0)
        check_passes(lm.engine)
        return lm

    # The small files

    @property
    def is_from_scratch(self) -> bool:
        """Whether it is a small new model over a task's symbols."""
        return scratch.is_asked_for(self.settings.name_or_path)

    @cached_property
    def source(self) -> ModelSource:
        """The model's config, tokenizer and stop tokens."""
        settings = self.settings
        if settings.loaded is not None:
            return settings.loaded.source(
                settings.tokenizer,
                settings.chat_template,
                trust_remote_code=settings.trust_remote_code,
                warnings=self.warnings,
            )
        return find_source(
            str(scratch.new_model(settings.symbols)) if self.is_from_scratch else settings.name_or_path,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            chat_template=settings.chat_template,
            tokenizer=settings.tokenizer,
            warnings=self.warnings,
        )

    @cached_property
    def pictures(self) -> PictureEncoder:
        """Turns pictures into what the model reads, with its processor."""
        source = self.source
        name = self.settings.name_or_path
        return PictureEncoder(PictureProcessor(name, source.config, source.tokenizer, source.processor_files))

    def limit_pictures(self, max_size: int | None) -> None:
        """Set the longest side of pictures. None leaves it to the model's processor."""
        if max_size != self.pictures.processor.max_size:
            self.pictures.processor = self.pictures.processor.resized(max_size)
            self.pictures.empty_cache()
            vars(self).pop("tokeniser", None)

    @cached_property
    def tokeniser(self) -> Tokeniser:
        """Turns text into tokens and back."""
        variables = self.settings.chat_template_kwargs or {}
        source = self.source
        tokeniser = Tokeniser(
            source.tokenizer, source.stop_token_ids, self._day, variables, source.max_positions, self.pictures.processor
        )
        for name in variables:
            if not tokeniser.template.mentions(name):
                self.warnings.add(f"model.chat_template_kwargs.{name} has no effect: the template does not read it.")
        return tokeniser

    @cached_property
    def tokenizer_for_users(self) -> "PreTrainedTokenizerBase":
        """A copy, for rewards and tools. A call with `truncation` changes a tokenizer, while ours may be at work."""
        return copy.deepcopy(self.source.tokenizer)

    @property
    def day(self) -> date:
        """What a chat template that prints today's date is told."""
        return self._day

    @day.setter
    def day(self, day: date) -> None:
        if day != self._day:
            self._day = day
            vars(self).pop("tokeniser", None)

    # The weights

    @property
    def is_in_4_bits(self) -> bool:
        """Whether the base is, by the settings, as it is stored, or as the adapter that goes on training had it."""
        is_continued = self.source.adapter_needs_4_bits and self.settings.lora is not None
        return self.settings.quantization is not None or self.source.is_quantised or is_continued

    @property
    def computes_in_fp32(self) -> bool:
        """Whether the run that its memory was planned for has no lower precision."""
        return self._workload is None or self._workload.dtype == torch.float32

    @property
    def must_be_merged(self) -> bool:
        """Whether it has an adapter on weights that no files hold, so that an export could name no base."""
        return self.settings.lora is not None and self.source.unsaved_base is not None

    def require_mergeable(self, need: str) -> None:
        """Refuse an adapter that could not be merged after training, before any weights are downloaded."""
        lora = self.settings.lora
        if lora is not None:
            settings = self.source.adapter_settings or lora_settings(lora)
            require_mergeable(empty_model(self.source, lora), settings, f"{need}. Leave that out of model.lora")

    def plan_memory(self, workload: Workload, processes: int) -> None:
        """Choose a pass size that fits, or refuse the job, before any weights are downloaded."""
        settings = self.settings
        self._check_4_bits(workload)
        job = MemoryDemand(
            workload, settings.lora, settings.gradient_checkpointing, settings.max_tokens_per_pass, self.is_in_4_bits
        )
        self._planner = MemoryPlanner(self.source, replace(job, train_towers=settings.train_towers), processes)
        plan = self._planner.choose(self.warnings)
        if plan.lasting > plan.available / 4 or workload.shards > 1 or self.is_in_4_bits:
            stop_keeping_freed_memory(strictly=workload.shards > 1)
        self.memory_plan = plan
        self._workload = workload

    def _check_4_bits(self, workload: Workload) -> None:
        name = self.settings.name_or_path
        if not self.is_in_4_bits:
            return
        require(
            self.settings.lora is not None,
            f"{name} is already quantised, so only an adapter can train. Set model.lora.",
        )
        require(workload.shards == 1, f"{name} is in 4 bits, which cannot be sharded. Set trainer.strategy to ddp.")
        import_bitsandbytes()

    def load(self, frozen_dtype: torch.dtype, seed: int) -> None:
        """Load the weights, on the main process alone if they are to be sharded. The seed starts a new adapter."""
        settings = self.settings
        device = torch.device("cpu") if self._workload is None else self._workload.device
        options = LoadOptions(
            lora=settings.lora,
            frozen_dtype=frozen_dtype,
            gradient_checkpointing=settings.gradient_checkpointing,
            use_dropout=settings.use_dropout,
            adapter_dropout=settings.adapter_dropout,
            shows_pictures=self.pictures.is_expected,
            train_towers=settings.train_towers,
            train_every_tower=settings.train_every_tower,
            quantised_on=device if self.is_in_4_bits else None,
        )
        if self._workload is not None and self._workload.shards > 1:
            self._load_in_shards(options, seed, device)
        else:
            network, self.fingerprint = self._read(options, seed)
            self.engine = Engine(network)
        self.network = self.engine.model
        self.engine.pictures = self.pictures
        self.pictures.empty_cache()
        self.pictures.capacity = cache_bytes(
            sum(weight.numel() * weight.itemsize for weight in self.network.parameters())
        )
        self.is_loaded = True
        if self.is_in_4_bits:  # the weights that they were made from have left gaps among them
            hand_back_freed_memory()
        if self.reference is not None:  # it was of weights that these replace
            self.reference = Reference(self.trained_weights())

    def _read(self, options: LoadOptions, seed: int) -> tuple["PreTrainedModel", str]:
        loaded = self.settings.loaded
        if loaded is not None:
            self.source = loaded.checked(self.source)
        with torch.random.fork_rng(devices=[]), explaining_out_of_memory():
            torch.default_generator.manual_seed(seed)
            start = None if loaded is None else loaded.copy(self.source, options)
            network = load_model(self.source, options, start)
        if options.lora is not None:
            _ = self.source.base_fingerprint  # now, since the files may be replaced before the export
        has_trained_adapter = self.source.adapter is not None or (loaded is not None and loaded.has_trained_adapter)
        return network, weights_fingerprint(network, new_adapter=not has_trained_adapter)

    def _load_in_shards(self, options: LoadOptions, seed: int, device: torch.device) -> None:
        network = None
        shared: list[Any] = [None, None]
        if dist.get_rank() == 0:
            network, fingerprint = self._read(options, seed)
            shared = [Blueprint.of(network), fingerprint]
        dist.broadcast_object_list(shared)
        blueprint, self.fingerprint = shared
        with explaining_out_of_memory():
            self.sharded = ShardedNetwork.scattered(network, Recipe(blueprint, self.source, options, device))
        self.engine = self.sharded.engine

    def trained_weights(self) -> list[Tensor]:
        """Return all the weights, or under LoRA the adapter's. Of a sharded model, they are this process's shards."""
        return list(self._trained_by_name().values())

    def _trained_by_name(self) -> dict[str, Tensor]:
        return {name: shard_of(weight) for name, weight in self.network.named_parameters() if weight.requires_grad}

    def whole_trained(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each trained weight whole, with its name. With a sharded model, all processes must take them all."""
        for name, weight in self._trained_by_name().items():
            yield name, gathered(weight, weight.dtype) if self.engine.sharded_units else weight.detach()

    def load_trained(self, tensors: Mapping[str, Tensor]) -> None:
        """Give the trained weights the values that `whole_trained` once yielded."""
        for name, weight in self._trained_by_name().items():
            weight.detach().copy_(own_rows(tensors[name], weight))

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Make the model one that needs no other process to run, for sampling. All processes must enter together."""
        if self.sharded is None or not self.engine.sharded_units:
            yield
            return
        keep = self.engine.device.type == "cuda" and self._workload is not None and self._workload.samples_in_updates
        with explaining_out_of_memory(), self.sharded.gathered(keep=keep) as engine:
            if engine is not self.whole_engine:
                self.whole_engine = engine
                engine.pictures = self.pictures
                check_passes(engine)
            self.engine = engine
            self.network = engine.model
            try:
                yield
            finally:
                self.engine = self.sharded.engine
                self.network = self.engine.model

    def replica(self) -> "LanguageModel":
        """Make a second model to sample from while this one trains. All processes must call this together."""
        replica = copy.copy(self)
        with explaining_out_of_memory(), torch.inference_mode(False):
            if self.sharded is None:
                replica.engine = replicate(self.engine)
            else:
                with self.sharded.gathered(keep=False) as whole:
                    whole.pictures = self.pictures
                    replica.engine = replicate(whole, take_all=True)
        replica.network = replica.engine.model
        replica.sharded = None
        replica.reference = None
        return replica

    def keep_reference(self) -> None:
        """Keep a copy of the trained weights as they are now, unless there is one already."""
        if self.reference is None:
            self.reference = Reference(self.trained_weights())

    def save(
        self, folder: Path, stops: Stops, *, algorithm: str, merge_lora: bool, dtype: torch.dtype = torch.float32
    ) -> None:
        """Write a folder that transformers or peft loads."""
        grammar = None if self.grammar is None else self.grammar.spec
        saving.save_model(
            self.plain(),
            self.exported_source,
            stops,
            folder,
            algorithm=algorithm,
            merge_lora=merge_lora,
            dtype=dtype,
            grammar=grammar,
        )

    @property
    def exported_source(self) -> ModelSource:
        """The small files as an export is to have them, with the processor's settings that were trained with."""
        return replace(self.source, processor_files=dict(self.pictures.processor.files))

    def plain(self) -> "PreTrainedModel":
        """Return the model to save. Of a sharded one, it has the weights that have been gathered on this host."""
        return self.engine.plain() if self.sharded is None else self.sharded.on_host()

    # Computing

    @property
    def budget(self) -> int:
        """The number of tokens in one pass."""
        if self.settings.max_tokens_per_pass is not None:
            return self.settings.max_tokens_per_pass
        return CPU_PASS if self.memory_plan is None else self.memory_plan.budget

    def passes(self, sequences: Sequence[Tokens], bundles: Sequence[Sequence[int]] = ()) -> list[Pass]:
        """Cut sequences into forward passes that fit in memory. The sequences of one bundle stay in one pass.

        With a sharded model, all processes must call this together. Each gets as many passes, some perhaps empty.
        """
        longest = max((len(tokens.ids) for tokens in sequences), default=0)
        if longest > self.engine.packs_up_to:
            self.warnings.add(
                f"Rows over {self.engine.packs_up_to} tokens each get a plain pass: this model changes with length."
            )
        if any(len(bundle) > 1 for bundle in bundles):
            passes = self.engine.bundled_passes(sequences, bundles, self._budget_for(longest))
        else:
            passes = self.engine.passes(sequences, self._budget_for(longest))
        if self._workload is not None and self._workload.samples_in_updates:
            passes = [with_short_rows(inputs, self.engine.switching_point) for inputs in passes]
        passes = [self._within_memory(inputs) for inputs in passes]
        pause_keeping_freed_memory(is_paused=any(inputs.recomputed_blocks for inputs in passes))
        if not self.engine.sharded_units:
            return passes
        most = torch.tensor(len(passes), device=self.engine.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return passes + [empty_pass()] * (int(most) - len(passes))

    def _within_memory(self, inputs: Pass) -> Pass:
        """Have as many blocks of a long pass recomputed as the memory plan asks for."""
        if self._planner is None or inputs.ids.numel() <= self.budget:
            return inputs
        return replace(inputs, recomputed_blocks=self._planner.plan(self.budget, inputs.ids.numel()).recomputed_blocks)

    def _budget_for(self, longest: int) -> int:
        """Raise the budget for a row that nearly fills it. Rows with the same prompt would each need a pass."""
        wanted = longest * 3 // 2
        if self.settings.max_tokens_per_pass is not None or wanted <= self.budget:
            return self.budget
        if self._planner is not None and not self._planner.plan(self.budget, wanted).fits:
            return self.budget
        return wanted

    def score(self, inputs: Pass, *, temperature: float = 1.0, router_loss: bool = False) -> Scores:
        """Run one pass, and return the log-probability of each of its targets."""
        return self.engine.score(inputs, temperature=temperature, router_loss=router_loss)

    def answer_rules(self, stops: Stops, max_tokens: int | None = None) -> AnswerRules:
        """Return what ends and reads an answer. `max_tokens` is the most with its prompt; unset, the model's limit."""
        if self.grammar is not None:  # it alone says where an answer may end
            stops = replace(stops, strings=[])
        return AnswerRules(self.tokeniser, stops, max_tokens or self.source.max_positions, self.grammar)

    @contextmanager
    def writing(
        self, stops: Stops, sampling: Sampling, max_tokens: int | None = None, *, in_turns: bool = False
    ) -> Iterator[SamplingSession]:
        """Yield what writes answers. The weights must not change meanwhile.

        Args:
            max_tokens: The most in a prompt with its answer. Unset: the model's limit.
            in_turns: Whether later prompts go on from earlier answers, whose keys and values are then kept.
        """
        check_decoding(self.engine)
        if in_turns:
            check_continuing(self.engine)
        rules = self.answer_rules(stops, max_tokens)
        sampler = BatchSampler(
            self.engine, self.tokeniser, rules.stops, sampling, self.budget, rules.max_positions, grammar=self.grammar
        )
        with explaining_out_of_memory(), sampler.session(in_turns=in_turns) as session:
            yield session
        if session.history is not None and session.history.has_overflowed:
            self.warnings.add(
                "The episodes' history did not fit in a tenth of the memory, so some was computed again. That costs "
                "only time. A lower data.batch_size avoids it in training."
            )
