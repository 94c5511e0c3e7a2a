"""A model's answers as people read them: in TensorBoard, and as the table that `predict` writes."""

import json
from collections.abc import Sequence

import pandas as pd

from ..lm.answer import Answer
from ..lm.tokenising import Example, Tokeniser
from ..markup import block

SHOWN_ANSWERS = 4


def showcase(examples: Sequence[Example], answers: Sequence[Answer], tokeniser: Tokeniser) -> str:
    """Markdown for the first few, with each prompt as the model saw it."""
    parts = [
        f"Prompt\n\n{block(tokeniser.decode(tokeniser.prompt(example)))}\n\nAnswer\n\n{block(answer.text)}"
        for example, answer in zip(examples[:SHOWN_ANSWERS], answers, strict=False)
    ]
    return "\n\n---\n\n".join(parts)


def prediction_table(rows: list[int], examples: list[Example | None], answers: list[Answer | None]) -> pd.DataFrame:
    """One line for each row, answered or not."""
    lines = []
    for row, example, answer in zip(rows, examples, answers, strict=True):
        prompt = "" if example is None else example.completion if example.prompt is None else example.prompt
        why_not = "no usable prompt" if example is None else "prompt too long for the model"
        lines.append(
            {
                "row": row,
                "prompt": prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False),
                "answer": answer.text if answer else "",
                "stopped": bool(answer and answer.stopped),
                "note": "" if answer else why_not,
            }
        )
    return pd.DataFrame(lines)
