"""Supervised fine-tuning: learn to write the demonstrated answers."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.text.encoders import Demonstrations
from litpolicy.data.text.tokens import Row
from litpolicy.errors import require
from litpolicy.lm.engine import Scores, evaluating
from litpolicy.runtime.machine.distributed import all_gather
from litpolicy.runtime.machine.memory import explaining_out_of_memory
from litpolicy.runtime.messages import progress
from litpolicy.runtime.types import Array, Metrics, Mode

from .language.algorithm import LanguageAlgorithm
from .language.held_out_answers import HeldOutAnswers, Scored
from .language.monitoring.scores import ScoredRow


def sft_loss(log_probs: Tensor, total_targets: int) -> Tensor:
    """Return one pass's part of the mean cross-entropy over the whole update, so that all tokens weigh the same."""
    return -log_probs.sum() / total_targets


def token_metrics(scores: Scores) -> dict[str, Tensor]:
    """Average the loss and the accuracy over one pass's targets."""
    return {"loss": -scores.log_probs.mean(), "token_accuracy": scores.is_top.float().mean()}


class SFT(LanguageAlgorithm):
    """Fine-tune a causal language model on demonstrations.

    Args:
        model_name_or_path: A Hub id, a model folder, or an earlier run's export/, adapters included.
        use_dropout: Keep the model's own dropout, which makes the gradient depend on how an update is split.
        router_loss_coef: The weight of a mixture of experts' balancing loss, which is taken over each pass.
        val_answers: How many validation rows are answered, for the task's metrics and for TensorBoard.
        test_answers: How many test rows are. Where the task has no metrics, only the four that are shown.
    """

    metric_names = ("loss", "token_accuracy", "router_loss")

    def __init__(
        self,
        model_name_or_path: str,
        *,
        use_dropout: bool = False,
        router_loss_coef: float = 0.0,
        val_answers: int = 8,
        test_answers: int = 256,
        **settings: Any,
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        require(router_loss_coef >= 0, "model.router_loss_coef must be at least 0.")
        self.lm.settings.use_dropout = use_dropout
        self.router_loss_coef = router_loss_coef
        self.val_answers = val_answers
        self.test_answers = test_answers
        self._answers = HeldOutAnswers(self, val_answers, test_answers)
        # For each held-out row: its summed loss, its right tokens, and all its targets.
        self._row_sums: defaultdict[int, Array] = defaultdict(partial(np.zeros, 3))

    def prepare_rows(self) -> None:
        """Tokenise the demonstrations."""
        source = self.lm.source
        has_router = hasattr(source.config.get_text_config(), "output_router_logits")
        require(
            has_router or not self.router_loss_coef,
            f"model.router_loss_coef is for mixtures of experts, and {source.base} is not one.",
        )
        self.data.tokenise(Demonstrations(self.lm.tokeniser, source.max_positions))

    def update(self, batches: list[list[Row]]) -> None:
        """Pack all the update's rows together, add up the passes' gradients, and step once."""
        sequences = [tokens for batch in batches for row in batch for tokens in row.sequences]
        total = self.global_count(sum(tokens.count for tokens in sequences))
        passes = self.lm.passes(sequences)
        if len(passes) > 1:
            self.make_gradients()
        for inputs in passes:
            with self.autocast():
                scores = self.lm.score(inputs, router_loss=self.router_loss_coef > 0)
            loss = sft_loss(scores.log_probs, total)
            metrics = token_metrics(scores)
            if scores.router_loss is not None:
                loss = loss + self.router_loss_coef * scores.router_loss * len(inputs.target) / total
                metrics["router_loss"] = scores.router_loss
            loss.backward()
            self.train_means.update(metrics, len(inputs.target))
        self.apply_gradients(self.trained_parameters())

    def summarise(self, means: Metrics) -> Metrics:
        """Add the perplexity of the mean loss. A mean of perplexities would be another number."""
        if "loss" not in means:
            return means
        perplexity = math.inf if means["loss"] > 700 else math.exp(means["loss"])
        return {**means, "perplexity": perplexity}

    # Evaluation

    def default_monitor(self) -> tuple[str, Mode]:
        """Select on the held-out loss."""
        return "val/loss", "min"

    def validation_step(self, batch: list[Row], batch_idx: int) -> None:
        """Measure the loss on held-out rows, and keep each row's own."""
        sequences = [(row.number, tokens) for row in batch for tokens in row.sequences]
        for inputs in self.lm.passes([tokens for _, tokens in sequences]):
            scores = self.lm.score(inputs)
            self.eval_means.update(token_metrics(scores), len(inputs.target))
            by_token = torch.stack([-scores.log_probs, scores.is_top.float(), torch.ones_like(scores.log_probs)], 1)
            counts = [sequences[index][1].count for index in inputs.sequences]
            for index, part in zip(inputs.sequences, by_token.double().cpu().split(counts), strict=True):
                self._row_sums[sequences[index][0]] += part.sum(0).numpy()

    test_step = validation_step

    def evaluate_start(self, split: str) -> Metrics:
        """Measure the loss, and write only the answers that are shown: an untrained model seldom stops."""
        count = self.evaluated_rows(split)
        processes = self.trainer.world_size
        batches = [
            rows[self.global_rank :: processes] for rows in torch.arange(count).split(self.data.batch_size * processes)
        ]
        with evaluating(self.lm.network), torch.no_grad(), self.autocast(), explaining_out_of_memory():
            for rows in progress(batches, f"Scoring {split} before training", "batch"):
                self.validation_step(self.data.fetch(split, rows), 0)
        self._answers.show(split)
        return self._conclude(split, {}, {})

    def on_validation_epoch_end(self) -> None:
        """Publish the loss, and the task's metrics on some answers."""
        self.publish("val", self._conclude("val", *self._answers.score("val")))

    def on_test_epoch_end(self) -> None:
        """Do the same for the test."""
        self.publish("test", self._conclude("test", *self._answers.score("test")))

    def _conclude(self, split: str, scored: Scored, task_metrics: Metrics) -> Metrics:
        """Join the losses of all processes, and the task's scores."""
        metrics = self.summarise(self.eval_means.take()) | task_metrics
        shares = all_gather(dict(self._row_sums), self.trainer.world_size)
        self._row_sums.clear()
        sums = {row: values for share in shares for row, values in share.items()}
        rows = []
        for row in range(max(sums, default=-1) + 1):
            answer, scores = scored.get(row, (None, {}))
            loss, correct, tokens = sums.get(row, (math.nan, math.nan, 1))
            rows.append(
                ScoredRow({"loss": loss / tokens, "token_accuracy": correct / tokens, **scores}, answer, tokens)
            )
        return metrics | self.take_scores(split, rows)
