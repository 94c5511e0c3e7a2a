"""A new task, outside the package: adding two numbers. It works with SFT, GRPO, PPO and rloo.py.

litpolicy fit --config grpo.yaml --data sums.Sums --data.largest 50
"""

import re

from litpolicy.datamodules import TextData


def last_number(text):
    found = re.findall(r"\d{1,9}", text)
    return int(found[-1]) if found else None


def closeness(completions, total):
    """1 for the right sum, and a little for a near one, so that a weak model gets a signal too."""
    answers = [last_number(completion[0]["content"]) for completion in completions]
    pairs = zip(answers, total, strict=True)
    return [0.0 if answer is None else 1 / (1 + abs(answer - right)) for answer, right in pairs]


class Sums(TextData):
    """Generated sums.

    Args:
        largest: The largest number to add.
    """

    metric_names = ("accuracy",)

    def __init__(self, largest: int = 20, **settings):
        super().__init__(**settings)
        self.largest = largest

    def generate(self):
        """Rows in any shape that TextData reads. SFT learns the output; a reward gets the other columns."""
        for a in range(self.largest + 1):
            for b in range(self.largest + 1):
                yield {"instruction": f"What is {a} + {b}?", "output": str(a + b), "total": a + b}

    def rewards(self):
        return [closeness]

    def score(self, example, answer):
        return {"accuracy": float(last_number(answer.text) == example.columns["total"])}
