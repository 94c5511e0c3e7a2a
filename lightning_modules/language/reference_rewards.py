"""What the rewards give a row's own answer. If that is not their best, the reward or a column is probably wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from litpolicy.data.splits import SPLITS
from litpolicy.data.text.splits.text_splits import TextSplits
from litpolicy.data.text.tokens import printable
from litpolicy.errors import brief, require
from litpolicy.lm.pictures.messages import prompt_for_users
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.rollouts.rewards.models import ModelReward
from litpolicy.rollouts.rewards.runner import Completion, RewardRunner
from litpolicy.rollouts.rewards.signature import NamedReward
from litpolicy.runtime.messages import in_batches, number
from litpolicy.tasks.rewards.code_answers import code_tests, has_tests
from litpolicy.tasks.rewards.math_answers import ANSWER_COLUMNS, GOLD_COLUMNS, math_answer, row_golds
from litpolicy.tasks.rewards.maths.comparison import is_understood
from litpolicy.tasks.rewards.maths.notation import ParsedAnswer

from .evaluation.display import last_words
from .preview import quoted

MAX_PARSED = 5000  # different gold formulas, each of which takes some milliseconds
MAX_TRIED = 64  # rows whose tests are tried before training, each in a sandbox
_NO_GOLD = "have no gold answer that math_answer can read, so it gives them no reward"
_AS_TEXT = "have a gold answer that math_answer cannot read as mathematics, so only the same text matches"


def gold_warnings(rewards: Sequence[NamedReward], splits: TextSplits) -> list[str]:
    """Count the rows whose gold answer `math_answer` cannot read, if it is a reward. Refuse data that has no others."""
    if not any(reward.function is math_answer for reward in rewards):
        return []
    rows: dict[str, list[tuple[int, object]]] = {_NO_GOLD: [], _AS_TEXT: []}
    formulas: set[ParsedAnswer] = set()
    total = 0
    for row, example in _used_rows(splits, "Reading gold answers"):
        cells = [example.columns.get(name) for name in GOLD_COLUMNS]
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


def untested_warnings(rewards: Sequence[NamedReward], splits: TextSplits) -> list[str]:
    """Count the rows whose tests `code_tests` cannot use, if it is a reward. Refuse data that has no others.

    Tests are compiled and run only in the sandbox, so that is tried on rows spread over the data, with an empty answer.
    """
    if not any(reward.function is code_tests for reward in rewards):
        return []
    total = sum(map(splits.size, SPLITS))
    blank = []
    tried: dict[int, Example] = {}
    for seen, (row, example) in enumerate(_used_rows(splits, "Reading tests")):
        if not has_tests(example.columns.get("test")):
            blank.append(row)
        elif len(tried) * total <= seen * MAX_TRIED:
            tried[row] = example
    tests, entry_points = ([one.columns.get(name) for one in tried.values()] for name in ("test", "entry_point"))
    scores = code_tests([""] * len(tried), tests, entry_points, [prompt_for_users(one.asked) for one in tried.values()])
    useless = [row for row, score in zip(tried, scores, strict=True) if score is None]
    warnings = [
        f"{len(rows):,} of {among} {problem}, so code_tests gives them no reward (first at {splits.place(min(rows))})."
        for rows, among, problem in (
            (blank, f"{total:,} rows", "have no tests"),
            (useless, f"the {len(tried):,} rows that were tried", "have tests that do not run or never use the answer"),
        )
        if rows
    ]
    if warnings and len(useless) == len(tried):
        remedy = "Put Python that checks the answer in the column test, or change model.rewards."
        require(len(rewards) > 1, f"{' '.join(warnings)} {remedy}")
    return warnings


def _used_rows(splits: TextSplits, activity: str) -> Iterator[tuple[int, Example]]:
    """Yield each row that is used, with its number in the input."""
    for split in SPLITS:
        file_rows = splits.file_rows(split)
        for numbers in in_batches(range(splits.size(split)), 1000, activity):
            for index, example in zip(numbers, splits.examples(split, numbers), strict=True):
                if example is not None:
                    yield int(file_rows[index]), example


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
