"""What the language-model algorithms share: their keys, passes, the optimiser, answers and the export."""

import math
import time
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from litpolicy.datamodules.text.base import TextRows
from litpolicy.errors import require
from litpolicy.lightning_modules.core.schedules import Decay, lr_factor
from litpolicy.lm.hub import saving
from litpolicy.lm.hub.loading import lora_settings
from litpolicy.lm.packing import Pass, Tokens
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Answer, Request, Stops
from litpolicy.lm.sampling.sampler import Sampler
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.memory import explaining_out_of_memory
from litpolicy.runtime.messages import log

from .display import BEFORE, compared, prediction_table, showcase
from .weights import LanguageWeights


class LanguageAlgorithm(LanguageWeights):
    """Trains a causal language model.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/, adapters included.
        revision: The branch, tag or commit of a Hub model. Unset: main. The report records the commit that was used.
        lora: Null trains all weights. Otherwise r (16), alpha (2r), dropout (0), target_modules (all linear layers)
            and any other setting of PEFT's LoraConfig.
        lr: The peak learning rate.
        warmup_steps: Updates over which the rate rises to its peak.
        lr_decay: How it then falls to 0.
        optimizer: adafactor keeps almost no state, which halves the memory of training all weights.
        weight_decay: Applied to matrices, not to biases or norms.
        max_grad_norm: The norm to clip gradients to; trainer.gradient_clip_val overrides it.
        max_tokens_per_pass: The memory knob: an update is cut into passes of this size, and a longer sequence gets
            its own. It does not change the gradient. Unset: 1,024 on a CPU and 4,096 on a GPU, or 1.5 times the
            longest sequence if that is more, and less where the memory requires.
        gradient_checkpointing: Compute activations again in the backward pass: less memory, a third more work.
        max_new_tokens: The most tokens in an answer.
        stop_token_ids: Tokens that end an answer. Unset: the model's own; [] never stops.
        stop_strings: Strings that end an answer. Unset: the data's own, if it has any.
        evaluate_before: Score the held-out splits before training too. Those scores select nothing.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        trust_remote_code: Run the code that comes with a model.
    """

    data_type = TextRows
    sampling = Sampling()

    def __init__(
        self,
        model_name_or_path: str,
        *,
        revision: str | None = None,
        lora: dict[str, Any] | None = None,
        lr: float = 2e-5,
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
        evaluate_before: bool = True,
        chat_template: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__(lr, max_grad_norm)
        self.save_hyperparameters(logger=False, ignore="rewards")
        for key in ("warmup_steps", "weight_decay"):
            require(self.hparams[key] >= 0, f"model.{key} must be at least 0.")
        for key in ("max_tokens_per_pass", "max_new_tokens"):
            require(self.hparams[key] is None or self.hparams[key] >= 1, f"model.{key} must be at least 1.")
        require(all(stop_strings or ()), "model.stop_strings must not hold an empty string.")
        if lora is not None:
            lora_settings(lora)
        self._day = date.today()

    # Rows

    @property
    def data(self) -> TextRows:
        """The text rows."""
        return cast(TextRows, super().data)

    @cached_property
    def tokeniser(self) -> Tokeniser:
        """Text to tokens and back."""
        return Tokeniser(self.source.tokenizer, self.source.stop_token_ids, self._day)

    def prepare(self, stage: str) -> None:
        """Check all that can be checked from the small files, and only then load the weights."""
        self._day = self.trainer.strategy.broadcast(self._day)
        if stage != "predict":
            self.prepare_rows()
            self.data.setup(stage)
        super().prepare(stage)

    def longest_row(self) -> int:
        """The longest tokenised row."""
        return self.data.longest_row()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the run's date."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"]["date"] = self._day.isoformat()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A run has one date, its first. Rows whose template has printed another are tokenised again."""
        day = date.fromisoformat(checkpoint.get("litpolicy", {}).get("date", self._day.isoformat()))
        if day != self._day:
            self._day = day
            vars(self).pop("tokeniser", None)
            if self._trainer is not None and self.trainer.state.fn != "predict" and self.tokeniser.prints_the_date:
                log.info(f"The chat template prints the date, which for this run is {day}.")
                self.prepare_rows()
        super().on_load_checkpoint(checkpoint)

    def prepare_rows(self) -> None:
        """Have the data tokenised, in the form that this algorithm learns from."""
        raise NotImplementedError

    # Training

    def on_train_start(self) -> None:
        """Score the starting weights."""
        super().on_train_start()
        if self.global_step == 0 and self.hparams["evaluate_before"]:
            for split in ("val", "test"):
                if metrics := self.evaluate_start(split):
                    self.record.results[f"{split}_before"] = metrics
            if "val_before" in self.record.results:
                self.publish("val", self.record.results["val_before"])
            self._clock = time.perf_counter()

    def evaluate_start(self, split: str) -> dict[str, float]:
        """The metrics of a held-out split, outside Lightning's loops."""
        raise NotImplementedError

    def evaluated_rows(self, split: str) -> int:
        """How many rows of `val` or `test` the Trainer's limits allow."""
        limit = getattr(self.trainer, f"limit_{split}_batches")
        size = self.data.size(split)
        per_batch = self.data.batch_size * self.trainer.world_size
        return int(min(size, limit * per_batch if isinstance(limit, int) else math.ceil(limit * size)))

    def passes(self, sequences: Sequence[Tokens]) -> list[Pass]:
        """An update's sequences as forward passes."""
        if any(len(tokens.ids) > self.engine.packs_up_to for tokens in sequences):
            self.warnings.add(
                f"Rows over {self.engine.packs_up_to} tokens each get a plain pass: this model changes with length."
            )
        # A row that nearly fills a pass would leave no room for those that share its prompt, and each would repeat it.
        longest = 0 if self.hparams["max_tokens_per_pass"] else max((len(t.ids) for t in sequences), default=0)
        return self.engine.passes(sequences, self.budget_for(longest * 3 // 2))

    def training_passes(self, sequences: Sequence[Tokens]) -> list[Pass]:
        """Gradients that several passes will add into are made first: among activations they would leave holes."""
        if len(passes := self.passes(sequences)) > 1:
            for weight in self.trained_parameters():
                weight.grad = torch.zeros_like(weight)
        return passes

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """AdamW, or Adafactor with a learning rate that means the same as Adam's."""
        weights = self.trained_parameters()
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": self.hparams["weight_decay"]},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        if self.hparams["optimizer"] == "adamw":
            return torch.optim.AdamW(groups, self.lr, fused=True)
        from transformers.optimization import Adafactor

        return Adafactor(groups, self.lr, scale_parameter=False, relative_step=False)

    def lr_factor(self, update: int) -> float:
        """Warm-up, then decay."""
        return lr_factor(update, self.total_updates, self.hparams["lr_decay"], self.hparams["warmup_steps"])

    # Answers

    @cached_property
    def stops(self) -> Stops:
        """Where an answer ends."""
        ids = self.hparams["stop_token_ids"]
        ids = self.tokeniser.stop_token_ids if ids is None else ids
        strings = self.hparams["stop_strings"]
        strings = self.data.stop_strings if strings is None and self._trainer else strings
        return Stops(self.hparams["max_new_tokens"], ids, list(strings or ()))

    def answers(self, examples: Sequence[Example | None]) -> list[Answer | None]:
        """Greedy answers. A row without a prompt, or whose prompt leaves no room, has none."""
        limit = self.source.max_positions
        prompts = {index: self.tokeniser.prompt(example) for index, example in enumerate(examples) if example}
        prompts = {index: ids for index, ids in prompts.items() if 0 < len(ids) < (limit or len(ids) + 1)}
        by_index = dict(zip(prompts, self.sample([Request(ids) for ids in prompts.values()]), strict=True))
        return [by_index.get(index) for index in range(len(examples))]

    def sample(self, requests: Sequence[Request]) -> list[Answer]:
        """One answer for each request."""
        limits = self.budget, self.source.max_positions
        with explaining_out_of_memory(), self.autocast():
            return Sampler(self.engine, self.tokeniser, self.stops, self.sampling, *limits)(requests)

    def show_answers(self, split: str, examples: Sequence[Example], answers: Sequence[Answer]) -> None:
        """Put the first few in TensorBoard, and keep them for the report."""
        if examples:
            stage = "After training" if split == "test" else f"After update {self.global_step:,}"
            stage = BEFORE if self.trainer.state.fn == "fit" and not self.global_step else stage
            self.record.examples[split] = compared(self.record.examples.get(split, []), examples, answers, stage)
            self.show_text(f"{split}/answers", showcase(examples, answers, self.tokeniser))

    def show_text(self, tag: str, markdown: str) -> None:
        """Only TensorBoard takes text."""
        if isinstance(self.logger, TensorBoardLogger):
            self.logger.experiment.add_text(tag, markdown, self.global_step)

    def predict_step(self, batch: list[int], batch_idx: int) -> pd.DataFrame:
        """The answer to each row's prompt."""
        examples = self.data.examples("predict", batch)
        table = prediction_table(batch, examples, self.answers(examples))
        for note in filter(None, table["note"]):
            self.warnings.add(f"Some rows get no answer ({note}); their `note` says so.")
        return table

    # Export

    def export(self, folder: Path, *, merge_lora: bool) -> None:
        """A `save_pretrained` folder."""
        self._exported_adapter = saving.is_adapter(self.model) and not merge_lora
        name = type(self).__name__
        saving.save_model(self.engine.plain(), self.source, self.stops, folder, algorithm=name, merge_lora=merge_lora)
        self.data.export(folder)

    def usage(self) -> str:
        """For the model card."""
        example = self.data.prompt_format()
        chat = isinstance(example.prompt, list) and bool(self.source.tokenizer.chat_template)
        prompt = self.tokeniser.decode(self.tokeniser.prompt(example))
        return saving.usage(
            self.source.base, self.stops, adapter=self._exported_adapter, chat=chat, prompt_format=prompt
        )
