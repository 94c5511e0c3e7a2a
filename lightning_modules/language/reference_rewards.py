"""What the rewards give a row's own answer. If that is not their best, the reward or a column is probably wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import printable
from litpolicy.errors import brief, require
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.rollouts.rewards.models import ModelReward
from litpolicy.rollouts.rewards.runner import Completion, RewardRunner
from litpolicy.rollouts.rewards.signature import NamedReward
from litpolicy.runtime.messages import in_batches, number
from litpolicy.tasks.rewards.math_answers import ANSWER_COLUMNS, GOLD_COLUMNS, math_answer, row_golds
from litpolicy.tasks.rewards.maths.comparison import is_understood
from litpolicy.tasks.rewards.maths.notation import ParsedAnswer

from .evaluation.display import last_words
from .preview import quoted

MAX_PARSED = 5000  # different gold formulas, each of which takes some milliseconds
_NO_GOLD = "have no gold answer that math_answer can read, so it gives them no reward"
_AS_TEXT = "have a gold answer that math_answer cannot read as mathematics, so only the same text matches"


def gold_warnings(rewards: Sequence[NamedReward], splits: TextSplits) -> list[str]:
    """Count the rows whose gold answer `math_answer` cannot read, if it is a reward. Refuse data that has no others."""
    if not any(reward.function is math_answer for reward in rewards):
        return []
    rows: dict[str, list[tuple[int, object]]] = {_NO_GOLD: [], _AS_TEXT: []}
    formulas: set[ParsedAnswer] = set()
    total = 0
    for row, cells in _gold_cells(splits):
        total += 1
        golds = row_golds(cells)
        formulas.update(gold for gold in golds if len(formulas) < MAX_PARSED and not gold.value.isdigit())
        if not golds or all(gold in formulas and not is_understood(gold) for gold in golds):
            rows[_AS_TEXT if golds else _NO_GOLD].append((row, next(filter(None, cells), "")))
    warnings = []
    for problem, found in rows.items():
        if found:
            row, cell = min(found, key=lambda entry: entry[0])
            first = f"first at {splits.place(row)}: {brief(repr(cell), 60)}"
            bound = "At least " if problem == _AS_TEXT and len(formulas) >= MAX_PARSED else ""
            warnings.append(f"{bound}{len(found):,} of {total:,} rows {problem} ({first}).")
    if total and len(rows[_NO_GOLD]) == total:
        require(len(rewards) > 1, f"{warnings[0]} Put each result in the column answer, or change model.rewards.")
    return warnings


def _gold_cells(splits: TextSplits) -> Iterator[tuple[int, list[object]]]:
    """Yield the number in the input of each row that is used, and its cells that may hold a gold answer."""
    for split in ("train", "val", "test"):
        file_rows = splits.file_rows(split)
        for numbers in in_batches(range(splits.size(split)), 1000, "Reading gold answers"):
            for index, example in zip(numbers, splits.examples(split, numbers), strict=True):
                if example is not None:
                    yield int(file_rows[index]), [example.columns.get(name) for name in GOLD_COLUMNS]


def reference_rewards(runner: RewardRunner, tokeniser: Tokeniser, example: Example, *, has_episodes: bool) -> list[str]:
    """Write a row's reference answer and its rewards. Reward models are left out, since they have weights."""
    from transformers import TrainerState

    text = _reference(example)
    if not text:
        return ["  It has no reference answer to try the rewards on. data.columns.completion names its column."]
    functions = [reward for reward in runner.rewards if not isinstance(reward.function, ModelReward)]
    functions = [reward for reward in functions if not (has_episodes and reward.takes("environments"))]
    prompt = tokeniser.stock_ids(tokeniser.prompt(example))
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
        return last_words(example.completion)
    cells = (example.columns.get(name) for name in ANSWER_COLUMNS)
    cells = (cell[0] if cell and isinstance(cell, list) else cell for cell in cells)
    return next((str(cell) for cell in cells if isinstance(cell, str | int | float)), "")
