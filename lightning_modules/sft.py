"""Supervised fine-tuning: learn to write the demonstrated answers."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litpolicy.data.text.encoders import Demonstrations
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import Encoder, Row
from litpolicy.errors import require
from litpolicy.lm.engine import Scores
from litpolicy.runtime.messages import in_batches
from litpolicy.runtime.types import Array, Metrics

from .language.algorithm import LanguageAlgorithm
from .language.evaluation.evaluator import AnswerCounts, HeldOut, Measurement
from .language.evaluation.scores import ScoredRow, Weighing
from .language.weights.given import ModelOrName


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
        test_answers: How many test rows are answered. Where the task has no metrics, only the four that are shown.
    """

    metric_names = ("loss", "token_accuracy", "router_loss")

    def __init__(
        self,
        model_name_or_path: ModelOrName,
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
        # An untrained model seldom stops, so scoring its answers would take long.
        self.answer_counts = AnswerCounts(val_answers, test_answers, scored_before_training=False)

    def row_encoder(self, rows: TextSplits) -> Encoder:
        """Have the demonstrations tokenised."""
        source = self.lm.source
        has_router = hasattr(source.config.get_text_config(), "output_router_logits")
        require(
            has_router or not self.router_loss_coef,
            f"model.router_loss_coef is for mixtures of experts, and {source.base} is not one.",
        )
        return Demonstrations(self.lm.tokeniser, source.max_positions)

    def update(self, batches: list[list[Row]]) -> None:
        """Pack all the update's rows together, add up the passes' gradients, and step once."""
        sequences = [tokens for batch in batches for row in batch for tokens in row.sequences]
        total = self.global_count(sum(tokens.count for tokens in sequences))
        passes = self.lm.passes(sequences)
        if len(passes) > 1:
            self.trained_weights.make_gradients()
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

    def measure_held_out(self, held_out: HeldOut) -> Measurement:
        """Measure the loss on held-out rows, and keep each row's own."""
        processes = held_out.processes
        sums: defaultdict[int, Array] = defaultdict(partial(np.zeros, 3))  # a row's loss, right tokens and targets
        for numbers in in_batches(
            range(held_out.count), self.data.batch_size * processes.count, f"Scoring {held_out.split}"
        ):
            rows = held_out.splits.token_rows(held_out.split, numbers[processes.rank :: processes.count])
            sequences = [(row.number, tokens) for row in rows for tokens in row.sequences]
            for inputs in self.lm.passes([tokens for _, tokens in sequences]):
                with self.autocast():
                    scores = self.lm.score(inputs)
                self.eval_means.update(token_metrics(scores), len(inputs.target))
                by_token = torch.stack([-scores.log_probs, scores.is_top.float(), torch.ones_like(scores.log_probs)], 1)
                counts = [sequences[index][1].count for index in inputs.sequences]
                for index, part in zip(inputs.sequences, by_token.double().cpu().split(counts), strict=True):
                    sums[sequences[index][0]] += part.sum(0).numpy()
        scored = [
            ScoredRow({"loss": loss / targets, "token_accuracy": right / targets}, weight=targets)
            for loss, right, targets in processes.merged(dict(sums)).values()
        ]
        return Measurement(self.summarise(self.eval_means.take()), scored, Weighing(("loss", "token_accuracy")))
