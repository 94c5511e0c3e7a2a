"""What the language-model algorithms share: their keys, their rows, the optimiser, answers and the export."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, cast

import pandas as pd
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.loggers import TensorBoardLogger

from litpolicy.data.text.tokens import Row
from litpolicy.datamodules.text_rows import Reading, TextRows
from litpolicy.errors import require
from litpolicy.lightning_modules.core.schedules import Decay, lr_factor
from litpolicy.lightning_modules.core.strategy import FullyShardedStrategy, shard_count
from litpolicy.lm.chat.template import check_variables, with_plain_values
from litpolicy.lm.grammar.spec import GrammarSpec, grammar_source
from litpolicy.lm.hub import saving
from litpolicy.lm.hub.lora import is_adapter, lora_settings
from litpolicy.lm.memory.estimate import Workload
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer, Request, Stops
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.world import AgentSettings
from litpolicy.rollouts.user_code.importing import Importer
from litpolicy.runtime.machine.memory import explaining_out_of_memory
from litpolicy.runtime.messages import counted, log
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.storage.redaction import redacted
from litpolicy.runtime.types import Checkpoint, Json, Metrics

from . import display
from .agent import Agent, find_agent
from .grammars import find_grammar, warn_of_reasoning
from .held_model import HeldModel
from .lineage import Lineage
from .monitoring.preview import preview_rows
from .monitoring.scores import BY_TOKEN, ScoredRow, Scores, Weighing

PLANNED_UPDATES = 4


class LanguageAlgorithm(HeldModel):
    """Trains a causal language model.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/, adapters included.
        revision: The branch, tag or commit of a Hub model. Unset: main. The report records the commit that was used.
        lora: Null trains all weights. Otherwise r (16), alpha (2r), dropout (0), target_modules (all linear layers)
            and any other setting of PEFT's LoraConfig.
        quantization: Hold the base in 4 bits, under LoRA. It needs bitsandbytes.
        lr: The peak learning rate. Unset: one that suits what is trained. For all weights and for an adapter, it is
            2e-5 and 2e-4 in SFT, 1e-6 and 3e-4 in DPO, 2e-5 and 5e-4 in a reward model, and 2e-6 and 3e-4 in GRPO
            and PPO.
        warmup_steps: Updates over which the rate rises to its peak.
        lr_decay: How it then falls to 0.
        optimizer: adafactor keeps almost no state, which halves the memory of training all weights.
        weight_decay: Applied to matrices, not to biases or norms.
        max_grad_norm: The norm to clip gradients to; trainer.gradient_clip_val overrides it.
        max_tokens_per_pass: The memory knob: an update is cut into passes of this size, and a longer sequence gets
            its own. It does not change the gradient. Unset: 1,024 on a CPU (2,048 for episodes) and 4,096 on a
            GPU, or 1.5 times the longest sequence if that is more, and less where the memory requires.
        gradient_checkpointing: Compute activations again in the backward pass: less memory, a third more work.
        max_new_tokens: The most tokens in an answer, or in one turn of an episode.
        stop_token_ids: Tokens that end an answer. Unset: the model's own; [] never stops.
        stop_strings: Strings that end an answer. Unset: the data's own, if it has any.
        grammar: What every answer is held to, as one of regex, json_schema or lark. Unset: the data's own, or else
            that of the export that the run starts from. {} means none.
        evaluate_before: Score the held-out splits before training too. Those scores select nothing.
        chat_template: A Jinja file to use in place of the tokenizer's chat template, or chatml_tools.
        chat_template_kwargs: Variables for the template, such as enable_thinking. A row's column of this name wins.
        trust_remote_code: Run the code that comes with a model.
        allow_changed_data: Resume from a checkpoint although the rows are no longer those that it was trained on.
    """

    data_type = TextRows
    lr_for_all_weights = 2e-5
    lr_for_an_adapter = 2e-4
    grammar_use = "scored"  # what the model card says was done under a grammar

    def __init__(
        self,
        model_name_or_path: str,
        *,
        revision: str | None = None,
        lora: Json | None = None,
        quantization: Literal["nf4"] | None = None,
        lr: float | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "linear",
        optimizer: Literal["adamw", "adafactor"] = "adamw",
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        max_tokens_per_pass: int | None = None,
        gradient_checkpointing: bool = False,
        max_new_tokens: int = 256,
        stop_token_ids: list[int] | None = None,
        stop_strings: list[str] | None = None,
        grammar: GrammarSpec | None = None,
        evaluate_before: bool = True,
        chat_template: str | None = None,
        chat_template_kwargs: dict | None = None,  # type: ignore[type-arg]  # within `Any`, "no" becomes false
        trust_remote_code: bool = False,
        allow_changed_data: bool = False,
    ) -> None:
        if grammar:  # first, since Lightning copies the arguments and would choke on one that is nested too deeply
            grammar_source(grammar, "model.grammar")
        if lr is None:
            lr = self.lr_for_all_weights if lora is None else self.lr_for_an_adapter
        super().__init__(lr, max_grad_norm)
        require(warmup_steps >= 0, "model.warmup_steps must be at least 0.")
        require(weight_decay >= 0, "model.weight_decay must be at least 0.")
        require(max_new_tokens >= 1, "model.max_new_tokens must be at least 1.")
        require(
            max_tokens_per_pass is None or max_tokens_per_pass >= 1, "model.max_tokens_per_pass must be at least 1."
        )
        require(all(stop_strings or ()), "model.stop_strings must not hold an empty string.")
        if lora is not None:
            lora_settings(lora)
        require(quantization in (None, "nf4"), "model.quantization is nf4 or null.")
        require(lora is not None or not quantization, "4-bit weights cannot be trained themselves. Set model.lora.")
        check_variables(chat_template_kwargs or {}, "model.chat_template_kwargs")
        settings = ModelSettings(
            name_or_path=model_name_or_path,
            revision=revision,
            lora=lora,
            quantization=quantization,
            max_tokens_per_pass=max_tokens_per_pass,
            gradient_checkpointing=gradient_checkpointing,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs and with_plain_values(chat_template_kwargs),
            trust_remote_code=trust_remote_code,
        )
        self.lm = LanguageModel(settings, self.warnings)
        self.lineage = Lineage(self.warnings)
        self.sampling = Sampling()
        self.importer = Importer(lambda: self.lm.source.tokenizer)
        self.agent_settings = AgentSettings()
        self.allow_changed_data = allow_changed_data
        self.warmup_steps = warmup_steps
        self.lr_decay = lr_decay
        self.optimizer_name = optimizer
        self.weight_decay = weight_decay
        self.max_new_tokens = max_new_tokens
        self.stop_token_ids = stop_token_ids
        self.stop_strings = stop_strings
        self.grammar = grammar
        self.evaluate_before = evaluate_before
        self.agent: Agent | None = None
        self.writes_answers = False  # in training or in evaluation
        self._trained = {}
        self._engines = []
        self._checked_on = None
        self._has_rows = False
        self._latest_scores: Scores | None = None
        self._exported_adapter = False
        self._predicting = ExitStack()
        self._processes = 1

    # What a subclass supplies

    def evaluate_start(self, split: str) -> Metrics:
        """Compute the metrics of a held-out split, outside Lightning's loops."""
        raise NotImplementedError

    def check_model(self) -> None:
        """Refuse a model that does not suit this algorithm, from its small files."""
        require(
            not self.lm.source.is_reward_model,
            f"model.model_name_or_path: {self.lm.settings.name_or_path} is a reward model, which writes no text. To "
            "train against it, give it as model.rewards.",
        )

    def needs_reference(self, stage: str) -> bool:
        """Whether a copy of the starting weights is to be kept, as `lm.reference`."""
        return False

    def longest_row(self) -> int:
        """Return the most tokens that one sequence may have, for the memory plan."""
        return self.data.longest_row()

    def sequences_of(self, rows: list[Row]) -> list[Tokens]:
        """Return sequences as large as those that some rows are trained as, for the memory plan."""
        return [tokens for row in rows for tokens in row.sequences]

    def trained_networks(self) -> int:
        """Count the language models that keep activations for the backward pass, for the memory plan."""
        return 1

    def bytes_per_trained_weight(self) -> int:
        """Return the size of a weight with its gradient and the optimiser's state, for the memory plan."""
        return 16 if self.optimizer_name == "adamw" else 8

    # Getting ready

    @property
    def data(self) -> TextRows:
        """The text rows."""
        return cast(TextRows, super().data)

    def preferred_precision(self, trainer: Trainer) -> str:
        """Choose bf16 on a GPU that has units for it."""
        is_fast = isinstance(trainer.accelerator, CUDAAccelerator) and torch.cuda.get_device_capability()[0] >= 8
        return "bf16-mixed" if is_fast else "32-true"

    def check(self, trainer: Trainer, data: object) -> None:
        """Refuse what cannot be sharded."""
        super().check(trainer, data)
        if isinstance(trainer.strategy, FullyShardedStrategy):
            require(
                not self.lm.settings.quantization, "model.quantization cannot be sharded. Use trainer.strategy ddp."
            )
            require(
                self.optimizer_name == "adamw", "Adafactor's factors cannot be sharded. Set model.optimizer to adamw."
            )

    def prepare(self, stage: str) -> None:
        """Check all that can be checked from the small files, and only then load the weights."""
        self._processes = self.trainer.world_size
        self.lm.day = self.trainer.strategy.broadcast(self.lm.day)
        self.check_model()
        self.prepare_agent()
        if stage != "predict" or not self.data.predicts_alone:
            self.prepare_grammar()
        self._has_rows = stage != "predict"
        if self._has_rows:
            self._split_rows()
            self.data.setup(stage)
        if stage == "fit" and self.lm.grammar is not None:
            warn_of_reasoning(self.lm.grammar, self.lm, self.data)
        if stage == "test" and self.data.scored_split is None:  # otherwise the data has said so
            log.info(f"Testing on {counted(self.evaluated_rows('test'), 'row')}.")
        if not self.lm.is_loaded:
            workload = self.workload(stage)
            self.lm.plan_memory(workload, self.trainer.num_devices)
            self._load(workload.dtype)
        if self.needs_reference(stage):  # before any checkpoint is loaded, so that a resumed run has the same one
            self.lm.keep_reference()

    def workload(self, stage: str) -> Workload:
        """Describe what this algorithm asks of the model, for the memory plan."""
        trainer = self.trainer
        is_training = stage == "fit"
        return Workload(
            device=trainer.strategy.root_device,
            dtype=torch.bfloat16 if trainer.precision == "bf16-mixed" else torch.float32,
            bytes_per_trained_weight=self.bytes_per_trained_weight() if is_training else 4,
            trained_networks=self.trained_networks() if is_training else 0,
            longest_row=self.longest_row(),
            has_episodes=self.agent is not None,
            has_reference=self.needs_reference(stage),
            samples=self.writes_answers or stage == "predict",
            shards=shard_count(trainer),
            processes=trainer.world_size,
            updates=self._some_updates() if is_training else (),
        )

    def _some_updates(self) -> list[list[Tokens]]:
        """List the sequences of a few updates, as one process would get them."""
        size = self.data.batch_size * self.trainer.accumulate_grad_batches
        rows = self.data.token_rows("train", range(min(self.data.size("train"), PLANNED_UPDATES * size)))
        return [self.sequences_of(rows[start : start + size]) for start in range(0, len(rows), size)]

    def prepare_agent(self) -> None:
        """Import and check the tools and the environment, the task's own included, if there are any."""
        if self.agent is None:
            self.agent = find_agent(self.agent_settings, self.lm, self.data, self.importer)

    def prepare_grammar(self) -> None:
        """Compile and check the grammar of the answers, if there is one."""
        if self.lm.grammar is None:
            has_strings = bool(self.stop_strings)
            self.lm.grammar = find_grammar(
                self.grammar, self.lm, self.data, self.stops, has_own_stop_strings=has_strings
            )

    def turn_dropout_off(self, reason: str) -> None:
        """Train an adapter without its dropout, and say so if the config asks for any."""
        self.lm.settings.adapter_dropout = False
        if lora_settings(self.lm.settings.lora or {}).get("lora_dropout"):
            self.warnings.add(f"model.lora's dropout is off in {type(self).__name__}, where it would {reason}.")

    def before_reading(self, data: object) -> None:
        """Tell the data what its rows stand for."""
        if isinstance(data, TextRows):
            data.read_as(self.reading)

    @property
    def reading(self) -> Reading:
        """What each row of the data stands for."""
        return "rows"

    def _split_rows(self) -> None:
        """Have the rows split for this model and its environment, and tokenised."""
        data = self.data
        inherited = self.lineage.inherited(self.lm.source.named, data.split_version)
        data.split_for(inherited, self.agent.world.columns_read() if self.agent else frozenset())
        data.leave_out(self.lineage.own(type(data)))
        self.prepare_rows()

    # Training

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Make AdamW, or Adafactor with a learning rate that means the same as Adam's."""
        weights = self.trained_parameters()
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        if self.optimizer_name == "adamw":
            return torch.optim.AdamW(groups, self.lr, fused=True)
        from transformers.optimization import Adafactor

        return Adafactor(groups, self.lr, scale_parameter=False, relative_step=False)

    def lr_factor(self, update: int) -> float:
        """Warm up, then decay."""
        return lr_factor(update, self.total_updates, self.lr_decay, self.warmup_steps)

    def on_train_start(self) -> None:
        """Record the prompts that will be trained on, and score the starting weights."""
        super().on_train_start()
        self.lineage.train_on(self.data)
        if self.global_step > 0 or not self.evaluate_before:
            return
        for split in ("val", "test"):
            metrics = self.evaluate_start(split)
            if metrics:
                self.record.results[f"{split}_before"] = metrics
        if "val_before" in self.record.results:
            self.publish("val", self.record.results["val_before"])
        self.clock.restart()

    def run_update(self, batches: list[list[Row]]) -> None:
        """Run an update, with a short error if it runs out of memory."""
        with explaining_out_of_memory():
            self.update(batches)
        self.share_closed_paths()

    def publish(self, split: str, metrics: Metrics) -> None:
        """Publish metrics, after sharing any fast path that their evaluation closed."""
        self.share_closed_paths()
        super().publish(split, metrics)

    def evaluated_rows(self, split: str) -> int:
        """Count the rows of `val` or `test` that the Trainer's limits allow."""
        limit = self.trainer.limit_val_batches if split == "val" else self.trainer.limit_test_batches
        size = self.data.size(split)
        if isinstance(limit, int):
            return min(size, limit * self.data.batch_size * self.trainer.world_size)
        return min(size, math.ceil(limit * size))

    # Answers

    @cached_property
    def stops(self) -> Stops:
        """Where an answer ends."""
        ids = self.lm.tokeniser.stop_token_ids if self.stop_token_ids is None else self.stop_token_ids
        strings = self.data.stop_strings if self.stop_strings is None else self.stop_strings
        return Stops(self.max_new_tokens, ids, list(strings))

    @contextmanager
    def answering_briefly(self) -> Iterator[None]:
        """Cut answers short for a while. Writing a few long ones can take longer than scoring a whole split."""
        whole = self.stops
        self.stops = replace(whole, max_new_tokens=min(whole.max_new_tokens, display.BRIEF_TOKENS))
        try:
            yield
        finally:
            self.stops = whole

    def sample(self, requests: Sequence[Request]) -> list[Answer]:
        """Write one answer for each request."""
        with self.autocast():
            return self.lm.sample(requests, self.stops, self.sampling)

    def greedy_answers(self, examples: Sequence[Example | None]) -> list[Answer | None]:
        """Answer each row. One without a prompt, or whose prompt leaves no room, has no answer."""
        if self.agent is not None:
            with self.autocast():
                return self.agent.play_greedily(examples, self.stops, self.seed)
        limit = self.lm.source.max_positions or math.inf
        requests = {}
        for index, example in enumerate(examples):
            prompt = self.lm.tokeniser.prompt(example) if example else []
            if 0 < len(prompt) < limit:
                requests[index] = Request(prompt)
        answers = dict(zip(requests, self.sample(list(requests.values())), strict=True))
        return [answers.get(index) for index in range(len(examples))]

    def show_answers(self, split: str, examples: Sequence[Example], answers: Sequence[Answer]) -> None:
        """Put the first few answers in TensorBoard, and keep them for the report."""
        if not examples:
            return
        if self.trainer.state.fn == "fit" and self.global_step == 0:
            stage = display.BEFORE
        elif split == "test":
            stage = "After training"
        else:
            stage = f"After update {self.global_step:,}"
        earlier = self.record.examples.get(split, [])
        self.record.examples[split] = display.report_rows(earlier, examples, answers, stage)
        self.show_text(f"{split}/answers", display.first_answers(examples, answers, self.lm.tokeniser))

    def take_scores(self, split: str, rows: Sequence[ScoredRow], weighing: Weighing = BY_TOKEN) -> Metrics:
        """Record what all processes' rows show beyond their means, and return the metrics of each source."""
        if self.trainer.sanity_checking or not rows:
            return {}
        scores = Scores(split, rows, self.data, weighing)
        self._latest_scores = scores
        record = self.record
        details: Json = {"standard_errors": scores.standard_errors(), "rows": len(rows)}
        is_shown = split == "test" or not self.evaluated_rows("test")  # as the report's split
        if self.trainer.state.fn == "fit" and self.global_step == 0:
            record.details[f"{split}_before"] = details
            record.rows_before[split] = scores.stored()
        elif split in record.rows_before:
            details["changes"] = scores.changes(record.rows_before[split])
            details["moved"] = scores.moved_rows(record.rows_before[split]) if is_shown else {}
        record.keep_details(split, self.global_step, details)
        return scores.by_source()

    def scored_rows(self, split: str) -> pd.DataFrame:
        """Make a table of the rows that were just scored."""
        return pd.DataFrame() if self._latest_scores is None else self._latest_scores.table()

    def preview(self, rows: Sequence[int] | None) -> list[str]:
        """Tokenise the data, and write the spread of its lengths and some rows whole."""
        self.prepare_agent()
        self.prepare_grammar()
        self._split_rows()
        return preview_rows(self.data, self.lm.tokeniser, rows, self.remarks_on)

    def remarks_on(self, example: Example) -> list[str]:
        """Add lines to the preview of a row."""
        return []

    def show_text(self, tag: str, markdown: str) -> None:
        """Log text to TensorBoard, the only logger that takes any."""
        if isinstance(self.logger, TensorBoardLogger):
            self.logger.experiment.add_text(tag, redacted(markdown), self.global_step)

    def predict_step(self, batch: list[Row], batch_idx: int) -> pd.DataFrame:
        """Answer each row's prompt, unless the task makes its own predictions."""
        numbers = [row.number for row in batch]
        if self.data.predicts_alone:
            return self.data.predictions() if numbers else pd.DataFrame()
        examples = self.data.examples("predict", numbers)
        answers = self.greedy_answers(examples)
        table = display.prediction_table(numbers, examples, answers)
        if self.agent is not None:
            table["ended"] = [answer.episode.ending if answer and answer.episode else "" for answer in answers]
        if self.agent is not None or self.lm.tokeniser.template.reasoning.is_native:
            table["final_answer"] = [answer.final_answer if answer else "" for answer in answers]
            table["reasoning"] = [answer.reasoning if answer else "" for answer in answers]
        for note in filter(None, table["note"]):
            self.warnings.add(f"Some rows get no answer ({note}); their `note` says so.")
        return table

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add the record of the prompts, and the rule that split them."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"].update(self.lineage.stored(), split_version=self.data.split_version)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Split the rows as the checkpoint's run did, and leave its training prompts out of all scores."""
        upgrade("checkpoint", checkpoint, "The file given as ckpt_path")
        stored = checkpoint["litpolicy"]
        if self._has_rows and stored.get("split_version", self.data.split_version) != self.data.split_version:
            self.data.split_version = stored["split_version"]
            self.lineage = Lineage(self.warnings)
            self._split_rows()
        super().on_load_checkpoint(checkpoint)
        is_the_same = self._has_rows and self.data.describe()["fingerprint"] == (stored["shape"] or {}).get(
            "fingerprint"
        )
        self.lineage.restore(checkpoint, self.data if is_the_same else None)
        if self._has_rows:
            self.data.leave_out(self.lineage.own(type(self.data)))

    # Export

    def export(self, folder: Path, *, merge_lora: bool) -> None:
        """Write a `save_pretrained` folder."""
        self._exported_adapter = is_adapter(self.lm.network) and not merge_lora
        self.prepare_grammar()
        self.lm.save(folder, self.stops, algorithm=type(self).__name__, merge_lora=merge_lora)
        self.lineage.save(folder, self.lm.source.named, self.data)
        self.data.export(folder)

    def usage(self) -> str:
        """Write the model card's section on loading and prompting."""
        source = self.lm.source
        example = self.data.prompt_format()
        is_chat = isinstance(example.prompt, list) and bool(source.tokenizer.chat_template)
        prompt = self.lm.tokeniser.decode(self.lm.tokeniser.prompt(example))
        variables = self.lm.tokeniser.template.variables if is_chat else None
        return saving.usage(
            source,
            self.stops,
            adapter=self._exported_adapter,
            in_4_bits=self.lm.is_in_4_bits,
            chat=variables,
            prompt_format=prompt,
            grammar_use=self.grammar_use if self.lm.grammar else None,
        )
