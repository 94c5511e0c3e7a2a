"""Whether an answer gives the right count."""

import re
from collections import Counter
from collections.abc import Iterable

from litpolicy.lm.tokenising import Example

METRICS = ("accuracy", "majority_accuracy")
_WORDS = {"no": 0, "none": 0, "zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
_NUMBER = re.compile(rf"\b(?:[0-9]{{1,9}}|{'|'.join(_WORDS)})\b")


def stated_count(answer: str) -> int | None:
    """Read the number in an answer, in digits or as a word. An answer with several numbers states none."""
    numbers = {int(_WORDS.get(found, found)) for found in _NUMBER.findall(answer.lower())}
    return numbers.pop() if len(numbers) == 1 else None


def right_count(final_answers: list[str], count: list[int]) -> list[float]:
    """Reward each answer that states its row's count."""
    return [float(stated_count(answer) == wanted) for answer, wanted in zip(final_answers, count, strict=True)]


def commonest_count(examples: Iterable[Example | None]) -> int | None:
    """Find the best answer for one who does not look at the pictures."""
    counts = Counter(example.columns["count"] for example in examples if example)
    return max(sorted(counts), key=counts.__getitem__, default=None)
