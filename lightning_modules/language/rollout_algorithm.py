"""What GRPO and PPO share: the update's rollout, its passes, and the reference policy."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from litpolicy.errors import require
from litpolicy.lightning_modules.core.means import mean_by_name
from litpolicy.lm.engine import Scores
from litpolicy.lm.hub.loading import lora_settings
from litpolicy.lm.reference import Reference
from litpolicy.runtime.memory import explaining_out_of_memory
from litpolicy.runtime.seeds import derive_seed

from .collector import JudgedAlgorithm
from .rollout import Group, Piece, Rollout, best_and_worst, has_signal, sample_metrics, spread_metrics

SILENT_UPDATES = 10  # without a signal, before the warning
MAX_GAP = {"32-true": 0.01, "bf16-mixed": 0.25}  # a mean difference in log-probability that rounding cannot explain


class RolloutAlgorithm(JudgedAlgorithm):
    """Learns from its own judged answers.

    Args:
        num_generations: Answers sampled for each prompt.
        kl_coef: The weight β of the KL penalty against the starting policy. At 0 no reference is kept.
        num_minibatches: Optimiser steps in one pass over a rollout.
    """

    adapter_dropout = False  # any dropout would make the ratio differ from 1 before a step is taken

    def __init__(
        self,
        model_name_or_path: str,
        *,
        num_generations: int,
        kl_coef: float,
        num_minibatches: int = 1,
        **settings: Any,
    ) -> None:
        super().__init__(model_name_or_path, **settings)
        require(min(num_generations, num_minibatches) >= 1, "model.num_generations and num_minibatches start at 1.")
        require(0 <= kl_coef < math.inf, "model.kl_coef must be at least 0.")
        if lora_settings(self.hparams["lora"] or {}).get("lora_dropout"):
            self.warnings.add(
                f"model.lora's dropout is off in {type(self).__name__}, where it would distort the ratio."
            )
        self.train_means.include(["resampled", "seconds/sampling", "seconds/reward", "seconds/training"])
        self.reference: Reference | None = None
        self._latest: Rollout | None = None
        self._silent_updates = 0

    def bytes_per_trained_weight(self) -> int:
        """The reference is one more copy."""
        return super().bytes_per_trained_weight() + 4 * bool(self.hparams["kl_coef"])

    def prepare(self, stage: str) -> None:
        """The reference is taken before any checkpoint is loaded, so a resumed run has the same one."""
        super().prepare(stage)
        if stage == "fit" and self.hparams["kl_coef"] and self.reference is None:
            self.reference = Reference([weight for weight in self.model.parameters() if weight.requires_grad])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the count behind the warning of no signal."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["litpolicy"]["silent_updates"] = self._silent_updates

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """See `on_save_checkpoint`."""
        super().on_load_checkpoint(checkpoint)
        self._silent_updates = checkpoint["litpolicy"].get("silent_updates", 0)

    def roll_out(self, batches: list[list[int]], resamples: int = 0) -> Rollout:
        """Sample and judge this process's prompts, and return the samples of all processes.

        A group whose rewards are all equal is replaced by a new prompt's, up to `resamples` times.
        """
        stride = self.trainer.world_size
        size = self.data.batch_size
        # A slot is a place in the global batch, which is the same however that batch is split.
        rows = {
            (number * stride + self.global_rank) * size + offset: row
            for number, batch in enumerate(batches)
            for offset, row in enumerate(batch)
        }
        drawn = sorted(self.everyone(lambda: self._draw(rows, resamples)), key=lambda entry: entry[:2])
        kept = {slot: group for slot, _, group in drawn}
        self._observe([group for _, retry, group in drawn if retry == 0], list(kept.values()))
        if replacements := [sample.answer for _, retry, group in drawn if retry for sample in group]:
            self.data.review("train", replacements)  # for the task to remember
        if resamples:
            self.train_means.update({"resampled": len(drawn) / len(kept) - 1}, 1)
        self._latest = Rollout([sample for group in kept.values() for sample in group], self.device)
        return self._latest

    def _draw(self, rows: dict[int, int], resamples: int) -> list[tuple[int, int, Group]]:
        drawn = []
        generations = range(self.hparams["num_generations"])
        for retry in range(resamples + 1):
            key = self.seed, "train", self.global_step
            seeds = [[derive_seed(*key, slot, retry, generation) for generation in generations] for slot in rows]
            groups = dict(zip(rows, self.ask("train", list(rows.values()), seeds), strict=True))
            drawn += [(slot, retry, group) for slot, group in groups.items()]
            silent = [slot for slot, group in groups.items() if not has_signal(group)]
            if not (rows := {slot: derive_seed(*key, slot, retry) % self.data.size("train") for slot in silent}):
                break
        return drawn

    def minibatches(self, order: Tensor) -> list[Tensor]:
        """The sequences of each optimiser step, cut from the global rollout."""
        return [part for part in order.tensor_split(self.hparams["num_minibatches"]) if len(part)]

    def pieces(self, rollout: Rollout, sequences: Tensor) -> list[Piece]:
        """This process's share of some sequences, as passes. Neighbours stay together, since they share a prompt."""
        mine = sequences.tensor_split(self.trainer.world_size)[self.global_rank].tolist()
        passes = self.passes([rollout.tokens(index) for index in mine])
        return [Piece(work, rollout.places(mine[index] for index in work.sequences)) for work in passes]

    def score(self, piece: Piece) -> Scores:
        """One pass, at the sampling temperature."""
        with self.autocast():
            return self.engine.score(piece.work, temperature=self.sampling.temperature)

    def log_probs(self, rollout: Rollout, pieces: Sequence[Piece], reference: Reference | None = None) -> Tensor:
        """(tokens,), without a gradient, under the policy or else a reference. Tokens outside the pieces get 0."""
        found = torch.zeros_like(rollout.sampled)
        with torch.no_grad(), reference.active() if reference else nullcontext():
            for piece in pieces:
                found[piece.places] = self.score(piece).log_probs
        return found

    # What is logged

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Time the phases of an update."""
        start = time.perf_counter()
        self.seconds.clear()
        with explaining_out_of_memory():
            super().optimizer_step(*args, **kwargs)
        phases = {f"seconds/{phase}": self.seconds[phase] for phase in ("sampling", "reward")}
        self.train_means.update({**phases, "seconds/training": time.perf_counter() - start - sum(phases.values())}, 1)

    def _observe(self, first: list[Group], kept: list[Group]) -> None:
        """Metrics are those of the first draw: resampling would bias them."""
        answers = [sample.answer for group in first for sample in group]
        means = mean_by_name(sample_metrics(sample) for group in first for sample in group)
        means["entropy"] = sum(answer.entropy for answer in answers) / sum(len(answer.ids) for answer in answers)
        means |= spread_metrics(first) | self.data.review("train", answers) | self.note_failures(first)
        self.log_mean(means, len(answers))
        compared = kept if self.hparams["num_generations"] > 1 else [[group[0] for group in kept]]
        silent = len(compared[0]) > 1 and not any(map(has_signal, compared))
        self._silent_updates = self._silent_updates + 1 if silent else 0
        if self._silent_updates == SILENT_UPDATES:
            self.warnings.add(
                f"For {SILENT_UPDATES} updates in a row, the answers compared had equal rewards or none, so nothing "
                "was learned. Unless the task is solved, warm-start with SFT, give partial credit, or raise "
                "model.temperature, model.num_generations or model.max_new_tokens."
            )

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """Show the latest rollout's best and worst answers, and warn of what the means reveal."""
        if self._latest is not None:
            for title, page in best_and_worst(self._latest.samples, self.tokeniser).items():
                self.show_text(f"train/{title}", page)
        if means.get("sampler_gap", 0) > MAX_GAP[self.trainer.precision]:
            self.warnings.add(
                "The sampler's log-probabilities differ from the trainer's by more than rounding explains "
                "(train/sampler_gap). Set trainer.precision to 32-true, or GRPO's model.importance_cap to 3."
            )
        others = means.get("seconds/sampling", 0) + means.get("seconds/training", 0)
        if means.get("seconds/reward", 0) > max(others, 2) and self.judge.workers == 1:
            self.warnings.add(
                "The rewards take most of each update. If they wait for something, set model.reward_workers."
            )
        return means
