"""Warn of tools and environments that fail, and of rewards that fail or leave some answers out."""

from collections.abc import Iterable, Sequence

from litpolicy.lm.sampling.requests import Answer
from litpolicy.rollouts.rewards.failures import applying_rewards
from litpolicy.rollouts.rewards.models import LONG_ANSWER, LONG_PROMPT, UNSEEN_PICTURES
from litpolicy.rollouts.rewards.runner import UNGRADED, RewardResult
from litpolicy.rollouts.samples import Group
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Metrics

LEFT_OUT = {
    LONG_PROMPT: f"Some texts are too long for a reward model, and lose the start of their prompt ({LONG_PROMPT}).",
    LONG_ANSWER: (
        f"Some answers are too long for a reward model, and get no score from it ({LONG_ANSWER}). Lower "
        "model.max_new_tokens, or use a reward model that reads more."
    ),
    UNSEEN_PICTURES: f"A reward model reads only text, so it scores answers without the pictures ({UNSEEN_PICTURES}).",
    UNGRADED: f"A judge gave some answers no score. They are neither trained on nor in the mean reward ({UNGRADED}).",
}


def count_failures(groups: Sequence[Group], warnings: Warnings, *, are_skipped: bool) -> Metrics:
    """Warn once of each way in which something fails. Returns the share of failed rewards, if those are skipped."""
    samples = [sample for group in groups for sample in group]
    warn_of_faults((sample.answer for sample in samples), warnings)
    warn_of_rewards(groups, warnings)
    if not are_skipped:
        return {}
    return {"reward_failures": sum(bool(sample.reward.failure) for sample in samples) / len(samples)}


def warn_of_faults(answers: Iterable[Answer | None], warnings: Warnings) -> None:
    """Warn once for each way in which each tool fails, and once of each limit that has cost the model something."""
    for episode in filter(None, (answer.episode for answer in answers if answer)):
        for fault in episode.faults:
            if not any(warning.startswith(fault.partition(" at ")[0]) for warning in warnings):
                warnings.add(f"{fault} The run goes on, and counts these in failed_calls or ended/error.")
        if episode.metrics["cut_observations"]:
            warnings.add("Some observations are cut to model.max_observation_length characters (cut_observations).")
        if episode.ending == "context":
            warnings.add(
                "Some episodes fill data.max_length tokens (ended/context), and rank below those that finish. Raise "
                "that, or set model.max_turns."
            )


def warn_of_rewards(groups: Sequence[Group], warnings: Warnings) -> None:
    """Warn once for each reward and each kind of trouble."""
    for group in groups:
        applying = applying_rewards(group)
        for sample in group:
            if sample.length:
                _warn_of(sample.reward, applying, warnings)


def _warn_of(result: RewardResult, applying: set[str], warnings: Warnings) -> None:
    for name, count in result.counts.items():
        if count:
            warnings.add(LEFT_OUT[name])
    if result.failure is not None:
        name, _, cause = result.failure.partition(": ")
        fate = "are left out" if name in result.ungraded else "rank last"
        opening = f"Answers on which the reward {name} fails are tried again, and {fate} if it still does."
        if not any(warning.startswith(opening) for warning in warnings):
            warnings.add(f"{opening} The first failure: {cause}")
    elif not result.counts.get(LONG_ANSWER):
        for name in sorted(applying - result.parts.keys() - result.ungraded):
            warnings.add(
                f"The reward {name} gives None for some answers to a prompt that it applies to. They never gain by "
                "that, but a number would say what they are worth."
            )
