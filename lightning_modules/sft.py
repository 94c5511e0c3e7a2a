"""Supervised fine-tuning: learn to write the demonstrated answers."""

import math
from typing import Any, Literal, cast

import torch
from torch import Tensor

from litpolicy.errors import require
from litpolicy.lm.engine import Scores, evaluating
from litpolicy.lm.packing import Tokens
from litpolicy.lm.sampling.requests import Answer
from litpolicy.runtime.memory import explaining_out_of_memory
from litpolicy.runtime.messages import progress

from .core.distributed import gathered
from .core.means import mean_by_name
from .language.algorithm import LanguageAlgorithm
from .language.display import SHOWN_ANSWERS


def sft_loss(log_probs: Tensor, total_targets: int) -> Tensor:
    """One pass's part of the mean cross-entropy over the whole update, so that every token weighs the same."""
    return -log_probs.sum() / total_targets


def token_metrics(scores: Scores) -> dict[str, Tensor]:
    """Means over one pass's targets."""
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
        require(min(val_answers, test_answers) >= 0, "model.val_answers and model.test_answers must be at least 0.")
        require(router_loss_coef >= 0, "model.router_loss_coef must be at least 0.")
        self.val_answers = val_answers
        self.test_answers = test_answers

    def prepare_rows(self) -> None:
        """Tokenise the demonstrations."""
        require(
            not self.hparams["router_loss_coef"]
            or hasattr(self.source.config.get_text_config(), "output_router_logits"),
            f"model.router_loss_coef is for mixtures of experts, and {self.source.base} is not one.",
        )
        self.data.tokenise(self.tokeniser, self.source.max_positions)

    def update(self, batches: list[list[Tokens]]) -> None:
        """Pack all the update's rows together, add up the passes' gradients, and step once."""
        sequences = [tokens for batch in batches for tokens in batch]
        total = self.global_count(sum(tokens.count for tokens in sequences))
        router_weight = self.hparams["router_loss_coef"]
        with explaining_out_of_memory():
            for work in self.training_passes(sequences):
                with self.autocast():
                    scores = self.engine.score(work, router_loss=router_weight > 0)
                loss = sft_loss(scores.log_probs, total)
                metrics = token_metrics(scores)
                if scores.router_loss is not None:
                    loss = loss + router_weight * scores.router_loss * len(work.target) / total
                    metrics["router_loss"] = scores.router_loss
                loss.backward()
                self.train_means.update(metrics, len(work.target))
            self.apply_gradients(self.trained_parameters())

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """Perplexity comes from the mean loss; a mean of perplexities would be another number."""
        if "loss" not in means:
            return means
        return {**means, "perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}

    def default_monitor(self) -> tuple[str, Literal["min", "max"]]:
        """The held-out loss."""
        return "val/loss", "min"

    def validation_step(self, batch: list[Tokens], batch_idx: int) -> None:
        """The loss on held-out rows."""
        for work in self.passes(batch):
            self.eval_means.update(token_metrics(self.engine.score(work)), len(work.target))

    test_step = validation_step

    def evaluate_start(self, split: str) -> dict[str, float]:
        """The loss, and the answers that are shown. An untrained model seldom stops, so more would take long."""
        count = self.evaluated_rows(split)
        processes = self.trainer.world_size
        with evaluating(self.model), torch.no_grad(), self.autocast(), explaining_out_of_memory():
            batches = torch.arange(count)[self.global_rank :: processes].split(self.data.batch_size)
            for rows in progress(batches, f"Scoring {split} before training", "batch"):
                self.validation_step(cast(list[Tokens], self.data.fetch(split, rows)), 0)
        if split == "test" or not self.evaluated_rows("test"):  # the split that the report shows
            self._score_answers(split, min(count, SHOWN_ANSWERS, getattr(self, f"{split}_answers")), review=False)
        return self.summarise(self.eval_means.take())

    def on_validation_epoch_end(self) -> None:
        """Publish the loss, and answer some of the rows."""
        self._publish("val", 0 if self.trainer.sanity_checking else self.val_answers)

    def on_test_epoch_end(self) -> None:
        """As for validation."""
        self._publish("test", self.test_answers)

    def _publish(self, split: str, answers: int) -> None:
        answers = min(answers, self.evaluated_rows(split))
        self.publish(split, {**self.summarise(self.eval_means.take()), **self._score_answers(split, answers)})

    def _score_answers(self, split: str, count: int, *, review: bool = True) -> dict[str, float]:
        """Answer the first rows of a held-out split, show a few in TensorBoard, and return the task's metrics."""
        count = count if self.data.metric_names else min(count, SHOWN_ANSWERS)
        examples = self.data.examples(split, list(range(self.global_rank, count, self.trainer.world_size)))
        asked = [example for example in examples if example and example.prompt is not None]
        answers = [written or Answer("", "", stopped=False) for written in self.answers(asked)]
        self.show_answers(split, asked, answers)
        if not review:
            return {}
        scored = [(answer, self.data.score(example, answer)) for example, answer in zip(asked, answers, strict=True)]
        if not (scored := [pair for share in gathered(scored, self.trainer.world_size) for pair in share]):
            return {}
        return mean_by_name(scores for _, scores in scored) | self.data.review(split, [answer for answer, _ in scored])
