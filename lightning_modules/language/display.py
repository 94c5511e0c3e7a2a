"""A model's answers as people read them: in TensorBoard, in the report, and as the table that `predict` writes."""

import json
from collections.abc import Sequence

import pandas as pd

from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Messages, Tokeniser
from litpolicy.runtime.markup import block

SHOWN_ANSWERS = 4
SHOWN_CHARACTERS = 600
BEFORE = "Before training"


def showcase(examples: Sequence[Example], answers: Sequence[Answer], tokeniser: Tokeniser) -> str:
    """Markdown for the first few, with each prompt as the model saw it."""
    parts = [
        f"Prompt\n\n{block(tokeniser.decode(tokeniser.prompt(example)))}\n\nAnswer\n\n{block(answer.text)}"
        for example, answer in zip(examples[:SHOWN_ANSWERS], answers, strict=False)
    ]
    return "\n\n---\n\n".join(parts)


def compared(
    earlier: list[dict[str, str]], examples: Sequence[Example], answers: Sequence[Answer], stage: str
) -> list[dict[str, str]]:
    """The report's rows for the first few: the prompt, the answer before training, this one, and the data's own."""
    before = {row["Prompt"]: row[BEFORE] for row in earlier if BEFORE in row}
    rows: list[dict[str, str]] = []
    for example, answer in zip(examples[:SHOWN_ANSWERS], answers, strict=False):
        prompt = _said(example.completion if example.prompt is None else example.prompt)
        prompt = prompt if len(prompt) <= SHOWN_CHARACTERS else "…" + prompt[-SHOWN_CHARACTERS:]
        texts = {BEFORE: before[prompt]} if prompt in before else {}
        texts[stage] = answer.text[: 3 * SHOWN_CHARACTERS]
        if example.prompt is not None and example.completion:
            texts["In the data"] = _said(example.completion)[: 3 * SHOWN_CHARACTERS]
        if not any(row["Prompt"] == prompt for row in rows):  # a greedy answer to it would only repeat
            rows.append({"Prompt": prompt, **texts})
    return rows


def _said(text: str | Messages | None) -> str:
    """Of a conversation, its last turn."""
    return str(text[-1]["content"]) if isinstance(text, list) and text else str(text or "")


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
