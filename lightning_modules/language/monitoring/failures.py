"""Warn of rewards that fail, that leave some answers out, or that cannot read a whole text."""

from collections.abc import Sequence

from litpolicy.lightning_modules.language.rollout import Group
from litpolicy.rollouts.rewards.failures import applying_rewards
from litpolicy.rollouts.rewards.models import LONG_ANSWER, LONG_PROMPT
from litpolicy.rollouts.rewards.runner import RewardResult
from litpolicy.runtime.messages import Warnings

TOO_LONG = {
    LONG_PROMPT: f"Some texts are too long for a reward model, and lose the start of their prompt ({LONG_PROMPT}).",
    LONG_ANSWER: (
        f"Some answers are too long for a reward model, and get no score from it ({LONG_ANSWER}). Lower "
        "model.max_new_tokens, or use a reward model that reads more."
    ),
}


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
            warnings.add(TOO_LONG[name])
    if result.failure is not None:
        name, _, cause = result.failure.partition(": ")
        opening = f"Answers on which the reward {name} fails are tried again, and rank last if it still does."
        if not any(warning.startswith(opening) for warning in warnings):
            warnings.add(f"{opening} The first failure: {cause}")
    elif not result.counts.get(LONG_ANSWER):
        for name in sorted(applying - result.parts.keys()):
            warnings.add(
                f"The reward {name} gives None for some answers to a prompt that it applies to. They never gain by "
                "that, but a number would say what they are worth."
            )
