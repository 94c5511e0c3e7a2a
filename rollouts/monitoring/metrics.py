"""What is logged about samples and their groups."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence

from litpolicy.rollouts.samples import Group, Sample, has_signal
from litpolicy.runtime.metrics import Timings, mean_by_name
from litpolicy.runtime.types import Metrics


def sample_metrics(sample: Sample) -> Metrics:
    """Return what is averaged over samples. A reward that does not apply is absent."""
    result = sample.reward
    metrics = {} if result.total is None else {"reward": result.total}
    for name, value in result.parts.items():
        metrics[f"reward/{name}"] = value
    metrics |= result.counts
    metrics["completion_length"] = sample.length
    metrics["truncated"] = not sample.answer.stopped
    if sample.answer.episode is not None:
        metrics |= sample.answer.episode.metrics
    for name, value in result.metrics.items():
        metrics["logged/" + re.sub(r"[^\w./-]", "_", name)] = value
    return metrics


def training_metrics(scored: Sequence[Group], ranked: Sequence[Group]) -> Metrics:
    """Return an update's means, each reward's standard deviation, and the share of groups that rank equal."""
    samples = [sample for group in scored for sample in group]
    rows = [sample_metrics(sample) for sample in samples]
    means = mean_by_name(rows)
    metrics = dict(means)
    tokens = sum(sample.length for sample in samples)
    metrics["entropy"] = sum(sample.answer.entropy for sample in samples) / max(tokens, 1)
    for name in means:
        if name.startswith("reward"):
            spread = statistics.pstdev(row[name] for row in rows if name in row)
            metrics[name.replace("reward", "reward_std", 1)] = spread
    if len(ranked[0]) > 1:
        metrics["no_signal"] = statistics.fmean(not has_signal(group) for group in ranked)
    return metrics


def phase_metrics(seconds: Timings, whole: float, *, has_tools: bool) -> Metrics:
    """Return the seconds of an update's phases, given those of the whole. With overlap, they add up to more."""
    phases = {name: seconds[name] for name in ("sampling", "tools", "reward", "sync", "trainer_idle")}
    phases["training"] = whole - seconds["trainer_idle"]
    phases["sampler_idle"] = whole - seconds["sampling"] - seconds["sync"]
    return {f"seconds/{name}": value for name, value in phases.items() if has_tools or name != "tools"}


def held_out_metrics(group: Group, pass_reward: float) -> Metrics:
    """Return the metrics of one prompt, whose group is its greedy answer followed by its sampled ones."""
    greedy, *sampled = group
    metrics = sample_metrics(greedy)
    results = [sample.reward for sample in sampled if sample.reward.total is not None]
    totals = [result.total or 0.0 for result in results]
    if totals:
        metrics["sampled_reward"] = statistics.fmean(totals)
        passed = sum(not one.has_failed and (one.total or 0.0) >= pass_reward - 1e-9 for one in results)
        metrics["pass_at_k"] = passed > 0
        for k in (2**power for power in range(len(totals).bit_length())):
            metrics[f"pass_at_{k}"] = pass_at(k, len(totals), passed)
    return metrics


def passing_total(weights: Mapping[str, float], pass_reward: float | None) -> float:
    """Return the total reward that counts as a pass. Unless it is given, that is the sum of the positive weights."""
    return sum(max(weight, 0) for weight in weights.values()) if pass_reward is None else pass_reward


def pass_at(k: int, sampled: int, passed: int) -> float:
    """Estimate without bias the chance that one of k answers passes (Chen et al. 2021, arXiv:2107.03374)."""
    return 1 - math.comb(sampled - passed, k) / math.comb(sampled, k)
