"""A language model as an algorithm holds it: its files, its tokeniser, its weights, and what it can compute."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from litpolicy.runtime.memory import explaining_out_of_memory
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.process import stop_keeping_freed_memory
from litpolicy.runtime.types import Json

from .engine import Engine, Scores
from .hub import saving
from .hub.loading import load_model, weights_fingerprint
from .hub.source import Source, find_source
from .memory_plan import CPU_PASS, Job, MemoryPlan, MemoryPlanner, Workload
from .packing import Pass, Tokens
from .reference import Reference
from .sampling.draws import Sampling
from .sampling.requests import Answer, Request, Stops
from .sampling.sampler import Sampler
from .self_check import check_continuing
from .tokenising import Tokeniser

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass
class ModelSettings:
    """Which model to load, and how. `LanguageAlgorithm` documents each."""

    name_or_path: str
    revision: str | None = None
    lora: Json | None = None
    max_tokens_per_pass: int | None = None
    gradient_checkpointing: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    trust_remote_code: bool = False
    use_dropout: bool = False  # the model's own
    adapter_dropout: bool = True
    train_towers: bool = False  # of a multimodal model, as checkpoints of the first release have it


class LanguageModel:
    """A causal language model. The small files are read when first needed, and the weights by `load`.

    Attributes:
        network: The transformers model, within a PEFT wrapper if it has an adapter.
        engine: What runs it.
        fingerprint: Identifies the weights as they were loaded.
        reference: The weights to measure a KL penalty against, once `keep_reference` has been called.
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
        self._day = date.today()

    # The small files

    @cached_property
    def source(self) -> Source:
        """The model's config, tokenizer and stop tokens."""
        return find_source(
            self.settings.name_or_path,
            revision=self.settings.revision,
            trust_remote_code=self.settings.trust_remote_code,
            chat_template=self.settings.chat_template,
            warnings=self.warnings,
        )

    @cached_property
    def tokeniser(self) -> Tokeniser:
        """Turns text into tokens and back."""
        variables = self.settings.chat_template_kwargs or {}
        tokeniser = Tokeniser(self.source.tokenizer, self.source.stop_token_ids, self._day, variables)
        for name in variables:
            if not tokeniser.template.mentions(name):
                self.warnings.add(f"model.chat_template_kwargs.{name} has no effect: the template does not read it.")
        return tokeniser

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

    def plan_memory(self, workload: Workload, processes: int) -> None:
        """Choose a pass size that fits, or refuse the job, before any weights are downloaded."""
        settings = self.settings
        job = Job(workload, settings.lora, settings.gradient_checkpointing, settings.max_tokens_per_pass)
        self._planner = MemoryPlanner(self.source, job, processes)
        plan = self._planner.choose(self.warnings)
        if plan.weights + plan.training_state > plan.available / 4:
            stop_keeping_freed_memory()
        self.memory_plan = plan

    def load(self, frozen_dtype: torch.dtype, seed: int) -> None:
        """Load the weights. The seed decides how a new adapter starts."""
        with torch.random.fork_rng(devices=[]), explaining_out_of_memory():
            torch.default_generator.manual_seed(seed)
            self.network = load_model(
                self.source,
                lora=self.settings.lora,
                frozen_dtype=frozen_dtype,
                gradient_checkpointing=self.settings.gradient_checkpointing,
                use_dropout=self.settings.use_dropout,
                adapter_dropout=self.settings.adapter_dropout,
                train_towers=self.settings.train_towers,
            )
        self.engine = Engine(self.network)
        self.fingerprint = weights_fingerprint(self.network, new_adapter=self.source.adapter is None)
        self.is_loaded = True
        if self.reference is not None:  # it was of weights that these replace
            self.reference = Reference(self.trained_weights())

    def trained_weights(self) -> list[Tensor]:
        """Return all the weights, or under LoRA the adapter's."""
        return [weight for weight in self.network.parameters() if weight.requires_grad]

    def keep_reference(self) -> None:
        """Keep a copy of the trained weights as they are now, unless there is one already."""
        if self.reference is None:
            self.reference = Reference(self.trained_weights())

    def save(self, folder: Path, stops: Stops, *, algorithm: str, merge_lora: bool) -> None:
        """Write a folder that transformers or peft loads."""
        saving.save_model(self.engine.plain(), self.source, stops, folder, algorithm=algorithm, merge_lora=merge_lora)

    # Computing

    @property
    def budget(self) -> int:
        """The number of tokens in one pass."""
        if self.settings.max_tokens_per_pass is not None:
            return self.settings.max_tokens_per_pass
        return CPU_PASS if self.memory_plan is None else self.memory_plan.budget

    def passes(self, sequences: Sequence[Tokens], families: Sequence[Sequence[int]] = ()) -> list[Pass]:
        """Cut sequences into forward passes that fit in memory. The sequences of one family stay in one pass."""
        longest = max((len(tokens.ids) for tokens in sequences), default=0)
        if longest > self.engine.packs_up_to:
            self.warnings.add(
                f"Rows over {self.engine.packs_up_to} tokens each get a plain pass: this model changes with length."
            )
        if any(len(family) > 1 for family in families):
            return self.engine.family_passes(sequences, families, self._budget_for(longest))
        return self.engine.passes(sequences, self._budget_for(longest))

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

    def sample(self, requests: Sequence[Request], stops: Stops, sampling: Sampling) -> list[Answer]:
        """Write one answer for each request."""
        sampler = Sampler(self.engine, self.tokeniser, stops, sampling, self.budget, self.source.max_positions)
        with explaining_out_of_memory():
            return sampler(requests)

    @contextmanager
    def taking_turns(self, stops: Stops, sampling: Sampling, context: int) -> Iterator[Sampler]:
        """Yield a sampler for the turns of episodes of at most `context` tokens, which remembers their history."""
        check_continuing(self.engine)
        plain = Sampler(self.engine, self.tokeniser, stops, sampling, self.budget, context)
        with explaining_out_of_memory(), plain.for_turns() as sampler:
            yield sampler
        if sampler.cache is not None and sampler.cache.has_overflowed:
            self.warnings.add(
                "The episodes' history did not fit in a tenth of the memory, so some was computed again. That costs "
                "only time. A lower data.batch_size avoids it in training."
            )
