"""A new task, outside the package: adding two numbers. It works with SFT, GRPO, PPO and rloo.py.

litpolicy fit --config grpo.yaml --data sums.Sums --data.largest 50
"""

import re

from litpolicy.datamodules import TextData


def last_number(text):
    found = re.findall(r"\d{1,9}", text)
    return int(found[-1]) if found else None


def closeness(completions, total):
    """Give 1 for the right sum, and a little for a near one, so that a weak model gets a signal too."""
    rewards = []
    for completion, right in zip(completions, total, strict=True):
        answer = last_number(completion[0]["content"])
        rewards.append(0.0 if answer is None else 1 / (1 + abs(answer - right)))
    return rewards


class Sums(TextData):
    """Generated sums.

    Args:
        largest: The largest number to add.
    """

    metric_names = ("accuracy", "error")
    lower_is_better = ("error",)

    def __init__(self, largest: int = 20, **settings):
        super().__init__(**settings)
        self.largest = largest

    def generate(self):
        """Yield rows in any shape that TextData reads. SFT learns the output; a reward gets the other columns."""
        for a in range(self.largest + 1):
            for b in range(self.largest + 1):
                yield {"instruction": f"What is {a} + {b}?", "output": str(a + b), "total": a + b}

    def rewards(self):
        return [closeness]

    def score(self, example, answer):
        """Measure one held-out answer. One without a number counts as saying 0."""
        said = last_number(answer.text)
        right = example.columns["total"]
        return {"accuracy": float(said == right), "error": abs((said or 0) - right)}

    def headline(self, outcome):
        scores = outcome.scores
        return f"{scores['accuracy']:.0%} of the sums are right, and the mean error is {scores['error']:.3g}"
