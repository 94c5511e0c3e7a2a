"""What the language-model algorithms share: their keys, and the order in which their parts are made and used."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import pandas as pd
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from torch import Tensor

from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import Encoder, Row
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import require
from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lightning_modules.core.record import Record
from litpolicy.lightning_modules.core.schedules import Decay, lr_factor
from litpolicy.lightning_modules.core.strategy import FullyShardedStrategy
from litpolicy.lm.chat.template import check_variables, with_plain_values
from litpolicy.lm.engine import Engine, evaluating
from litpolicy.lm.hub import saving
from litpolicy.lm.hub.lora import is_adapter, lora_settings
from litpolicy.lm.hub.source import GivenTokenizer
from litpolicy.lm.hub.unsaved.loaded import BY_NAME
from litpolicy.lm.memory.estimate import Workload
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.pictures.processor import PictureProcessor
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.grammar.spec import GrammarSpec, grammar_source
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.world import AgentSettings, World
from litpolicy.rollouts.collector import Collector, CollectorSettings
from litpolicy.rollouts.columns import is_given_away
from litpolicy.rollouts.rewards.runner import RewardRunner
from litpolicy.rollouts.samplers.local import LocalSampler
from litpolicy.rollouts.user_code.importing import Importer
from litpolicy.runtime.internals.torch_internals import hide_from_ddp
from litpolicy.runtime.machine.memory import explaining_out_of_memory
from litpolicy.runtime.messages import counted, log
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.storage.migrations import upgrade
from litpolicy.runtime.types import Checkpoint, Json, Messages, Metrics, Mode

from .answering.answerer import Answerer
from .answering.predictions import predictions
from .answering.prompting import Prompting, is_one_prompt
from .evaluation.board import Board
from .evaluation.evaluator import AnswerCounts, Evaluator, HeldOut, Measurement
from .evaluation.scores import RowScores
from .lineage import Lineage
from .preview import preview_rows
from .task_rules import expect_pictures, find_grammar, find_world, warn_of_reasoning
from .weights import starting
from .weights.given import GivenLora, ModelOrName, check_loaded, check_new_adapter, stored_arguments, with_given
from .weights.optimizers import BYTES_IN_TRAINING, make_optimizer
from .weights.trained import TrainedWeights, open_shards
from .weights.workload import workload_of


class LanguageAlgorithm(Algorithm):
    """Trains a causal language model. A subclass writes `row_encoder`, `update` and `measure_held_out`.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/, adapters included. From Python,
            also a loaded model or a PeftModel.
        tokenizer: The Hub id or the folder of a tokenizer. From Python, also a loaded one, or a processor. Unset: the
            model's own.
        revision: The branch, tag or commit of a Hub model. Unset: main. The report records the commit that was used.
        lora: Null trains all weights. Otherwise r (16), alpha (2r), dropout (0), target_modules (all linear layers and
            experts, but not the head or a router) and any other setting of PEFT's LoraConfig. From Python, also a
            LoraConfig.
        quantization: Hold the base in 4 bits, under LoRA. It needs bitsandbytes.
        train_vision: Also train the tower that reads pictures, and its projector. Under LoRA, they get the adapter.
        lr: The peak learning rate. Unset: one that suits what is trained. For all weights and for an adapter, it is
            2e-5 and 2e-4 in SFT, 1e-6 and 3e-4 in DPO and KTO, 2e-5 and 5e-4 in a reward model, and 2e-6 and 3e-4 in
            GRPO and PPO.
        warmup_steps: Updates over which the rate rises to its peak.
        lr_decay: How the learning rate falls to 0 after the warm-up.
        optimizer: adafactor keeps almost no state, which halves the memory of training all weights.
        weight_decay: Applied to matrices, not to biases or norms.
        max_grad_norm: The norm to clip gradients to; trainer.gradient_clip_val overrides it.
        max_tokens_per_pass: The memory knob: an update is cut into passes of this size, and a much longer sequence is
            partly recomputed. It does not change the gradient, unless dropout or router_loss_coef is on. Unset: 1,024
            on a CPU (2,048 for episodes) and 4,096 on a GPU, and less where the memory requires.
        gradient_checkpointing: Compute activations again in the backward pass: less memory, a third more work.
        max_new_tokens: The most tokens in an answer, or in one turn of an episode.
        stop_token_ids: Tokens that end an answer. Unset: the model's own; [] never stops.
        stop_strings: Strings that end an answer. Unset: the data's own, if it has any.
        grammar: What every answer is held to, as one of regex, json_schema or lark. Unset: the data's own, or else
            that of the export that the run starts from. {} means none.
        evaluate_before: Score the held-out splits before training too. Those scores select nothing.
        chat_template: A Jinja file to use in place of the tokenizer's chat template, or chatml_tools.
        chat_template_kwargs: Variables for the template, such as enable_thinking. A row's column of this name wins.
            Text that spells true, false, null or a whole number becomes that.
        trust_remote_code: Run the code that comes with a model.
        allow_changed_data: Resume from a checkpoint although the rows are no longer those that it was trained on.
    """

    data_type = TextRows
    can_be_sharded = True
    lr_for_all_weights = 2e-5
    lr_for_an_adapter = 2e-4
    writes_answers = True
    peft_task_type = "CAUSAL_LM"  # what a LoraConfig may say that it is for
    grammar_use = "scored"  # what the model card says was done under a grammar

    text_splits: TextSplits  # the rows, as `prepare` last got them from the data
    collector: Collector  # writes the model's answers

    def __init__(
        self,
        model_name_or_path: ModelOrName,
        *,
        tokenizer: GivenTokenizer = None,
        revision: str | None = None,
        lora: GivenLora = None,
        quantization: Literal["nf4"] | None = None,
        train_vision: bool = False,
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
        check_variables(chat_template_kwargs or {}, "model.chat_template_kwargs")
        settings = ModelSettings(
            revision=revision,
            quantization=quantization,
            train_towers=train_vision,
            max_tokens_per_pass=max_tokens_per_pass,
            gradient_checkpointing=gradient_checkpointing,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs and with_plain_values(chat_template_kwargs),
            trust_remote_code=trust_remote_code,
        )
        settings = with_given(settings, model_name_or_path, tokenizer, lora, self.peft_task_type)
        lora = settings.lora
        if lr is None:
            lr = self.lr_for_all_weights if lora is None else self.lr_for_an_adapter
        super().__init__(lr, max_grad_norm, stored_arguments(settings))
        require(warmup_steps >= 0, "model.warmup_steps must be at least 0.")
        require(optimizer in BYTES_IN_TRAINING, "model.optimizer is adamw or adafactor.")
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
        self.lm = LanguageModel(settings, self.warnings)
        self.trained_weights = TrainedWeights(self.lm)
        self.lineage = Lineage(self.warnings, settings.loaded, tokenizer)
        self.sampling = Sampling()
        self.importer = Importer(lambda: self.lm.tokenizer_for_users)
        self.agent_settings = AgentSettings()
        self.answer_counts: AnswerCounts | None = None  # for a subclass that writes no answers while it measures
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
        self.prompting = Prompting()
        self.samples_per_row: int | None = None  # that `predict` writes, in place of the greedy answer
        self._prepared_stage: str | None = None
        self._episode_world: World | None = None
        self._latest_scores: RowScores | None = None
        self._exported_adapter = False
        self._has_trained_on_pictures = False
        self.is_trained = False  # whether the weights may have left those that were loaded
        self._predicting = ExitStack()

    # What a subclass supplies

    def row_request(self, stage: str) -> RowRequest:
        """Say what each row of the data stands for. By default it is a demonstration."""
        return RowRequest()

    def row_encoder(self, rows: TextSplits) -> Encoder:
        """Return what tokenises these rows in the form that this algorithm learns from."""
        raise NotImplementedError

    def measure_held_out(self, held_out: HeldOut) -> Measurement:
        """Compute this algorithm's metrics on held-out rows. Each process does its share, and all get the whole."""
        raise NotImplementedError

    def check_model(self) -> None:
        """Refuse a model that does not suit this algorithm, from its small files."""
        require(
            not self.lm.source.is_reward_model,
            f"model.model_name_or_path: {self.lm.settings.name_or_path} is a reward model, which writes no text. To "
            "train against it, give it as model.rewards.",
        )

    def check_rows(self) -> None:
        """Refuse or warn of anything in `text_splits`, which have just been tokenised."""

    def check_sampler(self, workload: Workload) -> None:
        """Refuse whatever else is to write the answers, if it cannot."""

    def add_networks(self) -> list[Engine]:
        """Make whatever is trained beside the language model, and return any engines that it has."""
        return []

    def reward_runner(self, world: World) -> RewardRunner | None:
        """Return the rewards of the answers, if this algorithm learns from any."""
        return None

    def remarks_on(self, example: Example) -> list[str]:
        """Add lines to the preview of a row."""
        return []

    @contextmanager
    def answering(self) -> Iterator[Collector]:
        """Yield a collector that writes with the weights as they are now. All processes enter this together."""
        with self.lm.whole():
            yield self.collector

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
            require(self.lm.settings.loaded is None, f"A model is sharded as it is read. {BY_NAME}.")
            require(
                not self.lm.settings.quantization, "model.quantization cannot be sharded. Use trainer.strategy ddp."
            )
            require(
                self.optimizer_name == "adamw", "Adafactor's factors cannot be sharded. Set model.optimizer to adamw."
            )

    def read_training_data(self) -> None:
        """Read and split the rows, which needs none of the model's files."""
        super().read_training_data()
        self.data.prepare(None, self.row_request("fit"))
        self.data.check_for_training()

    def prepare(self, stage: str) -> None:
        """Check all that can be checked from the data and the small files, and only then load the weights."""
        if stage == "fit":
            self.read_training_data()
        self.lm.day = self.trainer.strategy.broadcast(self.lm.day)
        self._prepare_text(stage)
        if stage == "fit":
            self.data.check_for_training()
            warn_of_reasoning(self.lm, self.data)
        if stage == "test" and self.data.scored_split is None:  # otherwise the data has said so
            log.info(f"Testing on {counted(self.evaluated_rows('test'), 'row')}.")
        workload = self.workload(stage)
        if stage != "predict" or self.trainer.limit_predict_batches:  # an export only loads the weights
            self.check_sampler(workload)
        # `generate` and `load_from_checkpoint` load without a plan. A reference is always of the starting weights.
        is_planned = self.lm.memory_plan is not None
        lacks_its_start = workload.has_reference and self.lm.reference is None and self.is_trained
        trained = None
        if not self.lm.is_loaded or not is_planned or lacks_its_start:
            trained = self.state_dict() if self.is_trained else None
            self.lm.plan_memory(workload, self.trainer.num_devices)
            self._load(workload.dtype)
            check_loaded(self.lm, self.trainer.world_size)
        if workload.has_reference:  # before any checkpoint is loaded, so that a resumed run has the same one
            self.lm.keep_reference()
        if trained is not None:
            self.load_state_dict(trained)

    def _prepare_text(self, stage: str) -> None:
        """Make the collector and the grammar, and get the rows from the data, split and tokenised for this model."""
        if self._prepared_stage is None:  # `generate` may have chosen one without the data
            self.lm.grammar = None
        self._prepared_stage = stage
        data = self.data
        lm = self.lm
        self.check_model()
        lm.limit_pictures(data.max_image_size)
        if self._episode_world is None or self._episode_world.is_empty:  # other data may bring an environment
            self._episode_world = find_world(self.agent_settings, data, self.importer, self.warnings)
        world = self._episode_world
        settings = replace(
            self._collector_settings(data.stop_strings),
            max_length=None if world.is_empty else data.length_limit(lm.source.max_positions).tokens,
            reward_device=self.trainer.strategy.root_device,
        )
        rewards = None if stage == "predict" else self.reward_runner(world)
        self.collector = Collector(LocalSampler(lm, self.autocast), lm.tokeniser, rewards or (), world, settings)
        search = data.search_task()
        if stage != "predict" or search is None or not search.predicts_alone:
            self._prepare_grammar()
        if stage == "predict":
            self.text_splits = data.prepare(None, self.row_request(stage))
            if self.trainer.limit_predict_batches and search is None:  # an export reads no rows
                self.text_splits.check_pictures(lm.pictures.processor)
                expect_pictures(lm, self.text_splits, data, world, is_training=False)
            return
        request = replace(self.row_request(stage), start_columns=world.columns_read())
        if rewards is not None:
            request = replace(request, is_given_away=partial(is_given_away, rewards, world))
        request = self.lineage.added_to(request, lm.source.named, data)
        self.text_splits = data.prepare(self.row_encoder(data.prepare(None, request)), request)
        expect_pictures(lm, self.text_splits, data, world, is_training=stage == "fit")
        self.check_rows()

    def _collector_settings(self, stop_strings_of_data: Sequence[str]) -> CollectorSettings:
        stop_strings = stop_strings_of_data if self.stop_strings is None else self.stop_strings
        return CollectorSettings(self.max_new_tokens, self.stop_token_ids, stop_strings, self.sampling, seed=self.seed)

    def _prepare_grammar(self) -> None:
        if self.lm.grammar is None:
            stops = self.collector.stops
            of_task = (lambda: self.prompting.grammar) if self._prepared_stage is None else self.data.grammar
            self.lm.grammar = find_grammar(
                self.grammar, self.lm, of_task, stops, has_own_stop_strings=bool(self.stop_strings)
            )

    def workload(self, stage: str) -> Workload:
        """Describe what this algorithm asks of the model, for the memory plan."""
        counts = self.answer_counts
        return workload_of(
            self.trainer,
            self.text_splits,
            self.data.batch_size,
            self.optimizer_name if stage == "fit" else None,
            has_episodes=not self.collector.world.is_empty,
            samples=stage == "predict" or bool(counts and (counts.val or counts.test)),
        )

    def _load(self, frozen_dtype: torch.dtype) -> None:
        self.lm.load(frozen_dtype, derive_seed(self.seed, "weights"))
        self.model = self.lm.network  # as a submodule, so that Lightning moves it to the device
        engines = [self.lm.engine, *self.add_networks()]
        for engine in engines:
            engine.pictures = self.lm.pictures
        self.trained_weights = TrainedWeights(self.lm, self.named_parameters(), engines)
        # DDP would keep a second copy of every gradient, though we sum them ourselves. It insists on one weight.
        smallest = min(self.trained_parameters(), key=Tensor.numel)
        every = self.named_parameters(remove_duplicate=False)
        hide_from_ddp(self, [name for name, weight in every if weight is not smallest])
        log.info(self.trained_weights.describe())

    def turn_dropout_off(self, reason: str) -> None:
        """Train an adapter without its dropout, and say so if the config asks for any."""
        self.lm.settings.adapter_dropout = False
        if lora_settings(self.lm.settings.lora or {}).get("lora_dropout"):
            self.warnings.add(f"model.lora's dropout is off in {type(self).__name__}, where it would {reason}.")

    def on_fit_start(self) -> None:
        """Check the fast paths, now that the model is on its device."""
        self.trained_weights.check_fast_paths(self.trainer.world_size)

    on_test_start = on_fit_start

    def preview(self, rows: Sequence[int] | None) -> list[str]:
        """Tokenise the data, and write the spread of its lengths and some rows whole."""
        self._prepare_text("fit")
        return preview_rows(self.text_splits, self.lm.tokeniser, rows, self.remarks_on)

    # Training

    def trained_parameters(self) -> list[Tensor]:
        """Return all the weights, or under LoRA the adapter's, with those of any network beside the model."""
        return list(self.trained_weights.by_name.values())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Make AdamW or Adafactor."""
        return make_optimizer(self.optimizer_name, self.trained_parameters(), self.lr, self.weight_decay)

    def lr_factor(self, update: int) -> float:
        """Warm up, then decay."""
        return lr_factor(update, self.total_updates, self.lr_decay, self.warmup_steps)

    def on_train_start(self) -> None:
        """Record the prompts that will be trained on, and score the starting weights."""
        if not self.global_step:
            check_new_adapter(self.lm, self.peft_task_type)
        super().on_train_start()
        self.lineage.train_on(self.data)
        self.lineage.mark(self.lm.network)
        self.prompting = Prompting.of(self.data, self.lm.tokeniser)
        if self.is_trained and not self.global_step:  # an earlier `fit`'s best update is none of this one's
            self.record = Record()
        self._has_trained_on_pictures |= self.text_splits.has_pictures()
        if self.global_step > 0 or not self.evaluate_before:
            return
        for split in ("val", "test"):
            metrics = self.evaluate_split(split)
            if metrics:
                self.record.results[f"{split}_before"] = metrics
        if "val_before" in self.record.results:
            self.publish("val", self.record.results["val_before"])
        self.clock.restart()

    def run_update(self, batches: list[list[Row]]) -> None:
        """Run an update, with a short error if it runs out of memory."""
        with explaining_out_of_memory():
            self.update(batches)
        self.is_trained = True
        self.trained_weights.share_disabled_fast_paths(self.trainer.world_size)

    def on_fit_end(self) -> None:
        """Leave a model that transformers can call, and give its weights to a loaded one that it is a copy of."""
        lm = self.lm
        lm.engine.plain()
        loaded = lm.settings.loaded
        if loaded is not None and self.writes_answers and loaded.take_weights(lm.network):
            self.lineage.mark(loaded.model)

    # Evaluation

    def default_monitor(self) -> tuple[str, Mode]:
        """Select on the held-out loss."""
        return "val/loss", "min"

    def evaluated_rows(self, split: str) -> int:
        """Count the rows of `val` or `test` that the Trainer's limits allow."""
        limit = self.trainer.limit_val_batches if split == "val" else self.trainer.limit_test_batches
        size = self.data.size(split)
        if isinstance(limit, int):
            return min(size, limit * self.data.batch_size * self.trainer.world_size)
        return min(size, math.ceil(limit * size))

    def evaluate_split(self, split: str) -> Metrics:
        """Score `val` or `test`, and keep what the report shows of it."""
        count = self.evaluated_rows(split)
        if not count:
            return {}
        held_out = HeldOut(
            self.text_splits,
            split,
            count,
            self.run_processes,
            training_update=self.global_step if self.trainer.state.fn == "fit" else None,
            is_reported=split == "test" or not self.evaluated_rows("test"),
            needs_every_answer=self.answers_every_row,
        )
        evaluator = Evaluator(self.data, self.lm, self.collector, self.answer_counts)
        with evaluating(self.lm.network), torch.no_grad(), explaining_out_of_memory():
            result = evaluator.evaluate(held_out, self.measure_held_out(held_out))
        self.trained_weights.share_disabled_fast_paths(self.trainer.world_size)
        evaluator.write_down(held_out, result, self.record, self.global_step)
        Board(self.logger, self.global_step).show_answers(split, result.examples, result.answers, self.lm.tokeniser)
        self._latest_scores = result.scores
        return result.metrics

    def on_validation_start(self) -> None:
        """Check the fast paths, where validation is all that the Trainer runs."""
        super().on_validation_start()
        self.trained_weights.check_fast_paths(self.trainer.world_size)

    def validation_step(self, batch: list[Row], batch_idx: int) -> None:
        """Do nothing yet: a split is scored as a whole, in batches that suit the measurement."""

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        """Score the validation split."""
        if not self.trainer.sanity_checking:
            self.publish("val", self.evaluate_split("val"))

    def on_test_epoch_end(self) -> None:
        """Score the test split."""
        self.publish("test", self.evaluate_split("test"))

    def scored_rows(self, split: str) -> pd.DataFrame:
        """Make a table of the rows that were just scored."""
        return pd.DataFrame() if self._latest_scores is None else self._latest_scores.table()

    # Prediction

    def on_predict_start(self) -> None:
        """Check the fast paths, and get ready to answer."""
        self.trained_weights.check_fast_paths(self.trainer.world_size)
        self.collector = self._predicting.enter_context(self.answering())

    def predict_step(self, batch: list[Row], batch_idx: int) -> pd.DataFrame:
        """Answer each row's prompt, unless the task makes its own predictions."""
        numbers = [row.number for row in batch]
        search = self.data.search_task()
        if search is not None and search.predicts_alone:
            return search.predictions() if numbers else pd.DataFrame()
        examples = dict(zip(numbers, self.text_splits.examples("predict", numbers), strict=True))
        return predictions(examples, self.samples_per_row, self.collector, self.warnings)

    def on_predict_end(self) -> None:
        """Let go of the gathered model."""
        self._predicting.close()
        self.trained_weights.share_disabled_fast_paths(self.trainer.world_size)

    def generate(
        self,
        prompts: str | Messages | Sequence[str | Messages],
        *,
        samples: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        seed: int | None = None,
    ) -> Any:
        """Answer a string or a chat with the weights as they are now, or return a list for a list of those.

        A string is put as the training prompts were: as a user's message if those were chats, and otherwise as it is.

        Args:
            samples: Return a list of this many sampled answers for each prompt, in place of the greedy one.
            temperature: Sample at this temperature. Unset: that of the algorithm, or else 1.
            max_new_tokens: Unset: the algorithm's.
            seed: Another seed gives other samples. Unset: the run's.
        """
        is_one = is_one_prompt(prompts)
        answerer = self.answerer().changed(temperature=temperature, max_new_tokens=max_new_tokens, seed=seed)
        count = 1 if samples is None and temperature is not None else samples
        groups = answerer.answer(cast(Sequence[str | Messages], [prompts] if is_one else prompts), count)
        texts = [group[0].text if samples is None else [answer.text for answer in group] for group in groups]
        return texts[0] if is_one else texts

    def answerer(self) -> Answerer:
        """Return what answers prompts in this process. It needs neither a Trainer nor any data."""
        require(self.writes_answers, f"{type(self).__name__} writes no text. trainer.predict gives its scores.")
        lm = self.lm
        sampler = LocalSampler(lm, nullcontext if self._prepared_stage is None else self.autocast)
        if self._prepared_stage is None:
            LanguageAlgorithm.check_model(self)
            lm.limit_pictures(self.prompting.max_image_size)
            settings = self._collector_settings(self.prompting.stop_strings)
            self.collector = Collector(sampler, lm.tokeniser, (), World(self.agent_settings, self.importer), settings)
            self._prepare_grammar()
        if not lm.is_loaded:
            self._load(torch.float32)
        self.trained_weights.check_fast_paths(1)
        return Answerer(lm, sampler, self.collector.world, self.collector.settings, self.prompting)

    # Checkpoints hold only what is trained

    def fixed_settings(self) -> Json:
        """Return the settings that decide which tensors a checkpoint holds."""
        settings = self.lm.settings
        return {"lora": settings.lora, "optimizer": self.optimizer_name, "quantization": settings.quantization}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the trained weights alone, unless a wrapper is collecting its children."""
        return super().state_dict(*args, **kwargs) if args or kwargs else self.trained_weights.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Load the trained weights."""
        self.trained_weights.load_state_dict(state_dict)
        self.is_trained = True
        result = super().load_state_dict({}, strict=False)
        result.missing_keys.clear()  # the frozen weights
        return result

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Add what identifies the starting weights, and the record of the prompts."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"].update(
            starting.identify(self.lm), **self.lineage.stored(self.lm.source.named, self.data)
        )
        checkpoint["litpolicy"]["prompting"] = asdict(self.prompting)
        if self._has_trained_on_pictures:  # for the card of a later export, which may have no rows
            checkpoint["litpolicy"]["has_pictures"] = True

    def adopt_settings(self, checkpoint: Checkpoint) -> None:
        """Split and tokenise the rows as the checkpoint's run did, and keep its training prompts out of all scores."""
        stored = checkpoint["litpolicy"]
        lm = self.lm
        lm.settings.symbols = lm.settings.symbols or tuple(stored.get("symbols", {}).items())
        self._has_trained_on_pictures |= stored.get("has_pictures", False)
        self.prompting = Prompting(**stored.get("prompting", {}))
        has_rows = self._prepared_stage not in (None, "predict")
        day = date.fromisoformat(stored["date"])
        if day != lm.day and has_rows and lm.tokeniser.prints_the_date:
            log.info(f"The chat template prints the date, which for this run is {day}.")
        lm.day = day
        if self._prepared_stage is not None and has_rows:
            self.lineage.adopt_split_rule(checkpoint, self.data)
            if "prompts" not in stored:  # the rows may have to stand in for a record
                self._prepare_text(self._prepared_stage)
        self.lineage.restore(checkpoint, self.data if has_rows else None)
        if self._prepared_stage is not None:
            self._prepare_text(self._prepared_stage)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Require the checkpoint's starting model, and have it loaded as it was in that run."""
        upgrade("checkpoint", checkpoint, "The file given as ckpt_path")
        has_other_layers = starting.match_layers(self.lm, checkpoint)
        self.remember_arguments({"lora": self.lm.settings.lora})
        super().on_load_checkpoint(checkpoint)
        if not self.lm.is_loaded:  # `load_from_checkpoint` comes here without a Trainer
            self._load(torch.float32)
        open_shards(checkpoint, 1 if self._prepared_stage is None else self.trainer.world_size)
        if starting.match_loading(self.lm, checkpoint, self.trained_weights.by_name) or has_other_layers:
            self._load(self.lm.network.dtype)
        starting.require_same_start(self.lm, checkpoint)
        self.lineage.mark(self.lm.network)
        if self._prepared_stage == "fit":
            self.trained_weights.prepare_to_resume(checkpoint, self.configure_optimizers())

    # Export

    def provenance(self) -> Json:
        """Return the commit of each Hub repository that the model came from, and the memory that was planned."""
        plan = self.lm.memory_plan
        return {"hub_commits": self.lm.source.commits, "memory_plan": plan and plan.as_json()}

    def check_export(self, *, merge_lora: bool, dtype: torch.dtype) -> None:
        """Refuse an adapter that is to be merged and cannot be."""
        if merge_lora:
            self.lm.require_mergeable("export.merge_lora asks for that")
        elif self.lm.must_be_merged:
            self.lm.require_mergeable("no files hold its base")

    def ready_to_export(self, *, merge_lora: bool) -> AbstractContextManager[None]:
        """Gather a sharded model on the main process's host."""
        return self.trained_weights.on_main_host(merge_lora=merge_lora)

    def export(self, folder: Path, *, merge_lora: bool, dtype: torch.dtype = torch.float32) -> None:
        """Write a `save_pretrained` folder."""
        merge_lora = merge_lora or self.lm.must_be_merged
        self._exported_adapter = is_adapter(self.lm.network) and not merge_lora
        self._prepare_grammar()
        self.lm.save(folder, self.collector.stops, algorithm=type(self).__name__, merge_lora=merge_lora, dtype=dtype)
        self.lineage.save(folder, self.lm.source.named, self.data)
        self.data.export(folder)

    @property
    def card_processor(self) -> PictureProcessor | None:
        """What the model card's code is to take a picture through, if the training rows had any."""
        return self.lm.pictures.processor if self._has_trained_on_pictures else None

    def usage(self) -> str:
        """Write the model card's section on loading and prompting."""
        source = self.lm.source
        example = self.data.prompt_format()
        is_chat = isinstance(example.prompt, list) and bool(source.tokenizer.chat_template)
        prompt = self.lm.tokeniser.decode(self.lm.tokeniser.prompt(example))
        variables = self.lm.tokeniser.template.variables if is_chat else None
        return saving.usage(
            source,
            self.collector.stops,
            adapter=self._exported_adapter,
            in_4_bits=self.lm.is_in_4_bits,
            chat=variables,
            prompt_format=prompt,
            grammar_use=self.grammar_use if self.lm.grammar else None,
            pictures=self.card_processor,
        )
