"""Observe the rollouts of training, once they are finished. Nothing here changes what is learned."""

from collections.abc import Sequence
from pathlib import Path

from litpolicy.errors import listing
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.rewards.models import ModelReward
from litpolicy.rollouts.rewards.runner import RewardRunner
from litpolicy.rollouts.samples import Draw, Sample, as_ranked, as_scored, kept_groups
from litpolicy.runtime.display.markup import block, code
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Json, Metrics

from .failures import count_failures
from .health import Health
from .metrics import passing_total, training_metrics
from .rollout_log import RolloutLog

MAX_GAP = {"32-true": 0.01, "bf16-mixed": 0.25}  # a mean difference in log-probability that rounding cannot explain
MAX_DRIFT = 1.0  # the same, beyond which most importance weights are near 0 or at their cap


class RolloutMonitor:
    """Computes each rollout's metrics, warns of what goes wrong, and writes the samples to a log.

    Args:
        pass_reward: The total reward that counts as a pass. Unset: the sum of the positive weights.
        log_megabytes: The most that the log may hold.
    """

    def __init__(self, warnings: Warnings, pass_reward: float | None = None, log_megabytes: float = 0.0) -> None:
        self._warnings = warnings
        self._pass_reward = pass_reward
        self._log_megabytes = log_megabytes
        self._log_is_full = (
            f"rollouts/ has reached model.rollout_log_mb={log_megabytes:g}, so later rollouts are not written."
        )
        self._health = Health()
        self._log: RolloutLog | None = None

    def open_log(self, folder: Path | None, updates_done: int) -> None:
        """Write to a folder from the next update on, or with None to no folder."""
        self._log = None
        if folder is not None:
            log = RolloutLog(folder, self._log_megabytes * 1e6, updates_done)
            log.is_full = self._log_is_full in self._warnings
            self._log = log if self._log_megabytes else None

    def observe(self, update: int, draws: Sequence[Draw], collector: Collector) -> Metrics:
        """Take in a collector's draws for an update, counted from 1, and return their metrics.

        Those are of the groups as first drawn, since resampling would bias them.
        """
        rewards = collector.rewards
        first = [draw.group for draw in draws if draw.retry == 0]
        metrics = training_metrics(as_scored(first, rewards.weights), as_ranked(first, rewards.weights))
        metrics |= count_failures(first, self._warnings, are_skipped=rewards.skip_failures)
        lags = [update - 1 - sample.update for group in first for sample in group if sample.length]
        metrics["staleness"] = max(lags, default=0)

        ranked = as_ranked([draw.group for draw in draws], rewards.weights)
        can_stop = bool(collector.stops.token_ids or collector.stops.strings)
        passing = passing_total(rewards.weights, self._pass_reward)
        for warning in self._health.warnings(kept_groups(draws, ranked), passing, can_stop=can_stop):
            self._warnings.add(warning)

        if self._log is not None:
            totals = [sample.reward.total for group in ranked for sample in group]
            self._log.write(update, draws, totals, collector.tokeniser)
            if self._log.is_full:
                self._warnings.add(self._log_is_full)
        return metrics

    def check_means(self, means: Metrics, precision: str, rewards: RewardRunner) -> None:
        """Warn of what the means over some updates reveal."""
        gap = means.get("sampler_gap", 0)
        if means.get("staleness") and gap > MAX_DRIFT:
            self._warnings.add(
                "The policy has moved far from the weights that wrote its samples (train/sampler_gap). Lower "
                "model.max_staleness or model.lr."
            )
        elif gap > MAX_GAP[precision] and not means.get("staleness"):
            self._warnings.add(
                "The sampler's log-probabilities differ from the trainer's by more than rounding explains "
                "(train/sampler_gap). Set trainer.precision to 32-true and any server's dtype to float32, or rely on "
                "model.importance_cap=3."
            )
        others = means.get("seconds/sampling", 0) + means.get("seconds/training", 0)
        if means.get("seconds/reward", 0) > max(others, 2) and (remedies := _speedups(rewards)):
            self._warnings.add(f"The rewards take most of each update. {remedies}")

    def state_dict(self) -> list[Json]:
        """Return the latest updates' statistics, on which the warnings rest, for a checkpoint."""
        return self._health.stored()

    def load_state_dict(self, state: Sequence[Json]) -> None:
        """Go on from what `state_dict` gave."""
        self._health = Health(state)


def _speedups(runner: RewardRunner) -> str:
    """Say what could make the rewards faster. Workers do nothing for one that is async or a model."""
    functions = [reward for reward in runner.rewards if not isinstance(reward.function, ModelReward)]
    concurrent = [reward.name for reward in functions if reward.is_async]
    plain = [reward.name for reward in functions if not reward.is_async]
    remedies = []
    if concurrent:
        remedies.append(f"Let {listing(concurrent)} do more at once, as a Judge's `concurrency` does.")
    if plain and runner.workers == 1:
        remedies.append(f"If the time goes to waiting in {listing(plain)}, set model.reward_workers.")
    return " ".join(remedies)


def best_and_worst(samples: Sequence[Sample]) -> dict[str, Sample]:
    """Find the sample with the highest reward, and that with the lowest."""
    rewarded = [sample for sample in samples if sample.reward.total is not None]
    if not rewarded:
        return {}
    rewarded.sort(key=lambda sample: sample.reward.total or 0)
    return {"best": rewarded[-1], "worst": rewarded[0]}


def sample_page(sample: Sample, tokeniser: Tokeniser) -> str:
    """Write a sample's rewards, its answer and its prompt as Markdown."""
    facts = {"total": sample.reward.total, **sample.reward.parts, **sample.reward.extras}
    line = ", ".join(code(f"{name}: {str(value)[:500]}") for name, value in facts.items())
    return f"{line}\n\n{block(sample.answer.text)}\n\nPrompt\n\n{block(tokeniser.decode_briefly(sample.prompt))}"
