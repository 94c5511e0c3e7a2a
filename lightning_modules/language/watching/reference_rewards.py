"""What the rewards give a row's own answer. If that is not their best, the reward or a column is probably wrong."""

from dataclasses import replace

from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import number
from litpolicy.tasks.rewards.models import ModelReward
from litpolicy.tasks.rewards.runner import Completion, RewardRunner

from .preview import printable, quoted

ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "reference", "target")


def reference_rewards(runner: RewardRunner, tokeniser: Tokeniser, example: Example, *, has_episodes: bool) -> list[str]:
    """Write a row's reference answer and its rewards. Reward models are left out, since they have weights."""
    from transformers import TrainerState

    text = _reference(example)
    if not text:
        return ["  It has no reference answer to try the rewards on. data.columns.completion names its column."]
    functions = [reward for reward in runner.rewards if not isinstance(reward.function, ModelReward)]
    functions = [reward for reward in functions if not (has_episodes and reward.takes("environments"))]
    prompt = tokeniser.prompt(example)
    ids = [*tokeniser.tokenizer.encode(text, add_special_tokens=False), *tokeniser.stop_token_ids[-1:]]
    answer = Answer(text, text, stopped=True, ids=ids, parts=tokeniser.parted([], text))
    (result,) = replace(runner, rewards=functions)([Completion(example, prompt, answer)], TrainerState(0, 0, 1))
    lines = ["  Its reference answer:", quoted(printable(text))]
    for reward in runner.rewards:
        if isinstance(reward.function, ModelReward):
            lines.append(f"  The reward {reward.name} is a model, and is not loaded here.")
        elif reward not in functions:
            lines.append(f"  The reward {reward.name} may read an environment, and none is played here.")
        elif reward.name in result.parts:
            lines.append(f"  The reward {reward.name} gives it {number(result.parts[reward.name])}.")
        else:
            lines.append(f"  The reward {reward.name} gives it nothing. {result.failure or ''}".rstrip())
    return lines


def _reference(example: Example) -> str:
    if example.prompt is not None and example.completion:
        return example.completion if isinstance(example.completion, str) else str(example.completion[-1]["content"])
    cells = (example.columns.get(name) for name in ANSWER_COLUMNS)
    return next((str(cell) for cell in cells if isinstance(cell, str | int | float)), "")
