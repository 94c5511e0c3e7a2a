"""A model's answers as people read them: in TensorBoard and in the report."""

import json
from collections.abc import Sequence

from litpolicy.lm.pictures.picture import without_marks
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Messages, Tokeniser
from litpolicy.runtime.display.markup import block

SHOWN_ANSWERS = 4
SHOWN_CHARACTERS = 600
EPISODE_CHARACTERS = 20_000
BEFORE = "Before training"


def first_answers(examples: Sequence[Example], answers: Sequence[Answer], tokeniser: Tokeniser) -> str:
    """Write the first few answers as Markdown, with each prompt as the model saw it."""
    parts = []
    for example, answer in zip(examples[:SHOWN_ANSWERS], answers, strict=False):
        prompt = tokeniser.prompt(example) if answer.episode is None else answer.episode.prompt
        parts.append(f"Prompt\n\n{block(tokeniser.decode_briefly(prompt))}\n\nAnswer\n\n{block(answer.text)}")
    return "\n\n---\n\n".join(parts)


def report_rows(
    earlier: list[dict[str, str]], examples: Sequence[Example], answers: Sequence[Answer], stage: str
) -> list[dict[str, str]]:
    """Make the report's rows: the prompt, the answer before training, this one, and the data's own."""
    before = {row["Prompt"]: row[BEFORE] for row in earlier if BEFORE in row}
    rows: list[dict[str, str]] = []
    for example, answer in zip(examples[:SHOWN_ANSWERS], answers, strict=False):
        prompt = prompt_text(example, answer)
        texts = {BEFORE: before[prompt]} if prompt in before else {}
        texts[stage] = shown_text(answer, 3 * SHOWN_CHARACTERS)
        if example.prompt is not None and example.completion:
            texts["In the data"] = last_words(example.completion)[: 3 * SHOWN_CHARACTERS]
        if not any(row["Prompt"] == prompt for row in rows):  # a greedy answer to it would only repeat
            rows.append({"Prompt": prompt, **texts})
    return rows


def shown_text(answer: Answer, limit: int) -> str:
    """Cut an answer for the report. An episode has far more room, since its end is what counts."""
    return answer.text[: limit if answer.episode is None else EPISODE_CHARACTERS]


def prompt_text(example: Example, answer: Answer | None) -> str:
    """Return the end of a row's prompt, with whatever an environment added, for the report."""
    prompt = last_words(example.asked) + (answer.episode.added_text if answer and answer.episode else "")
    return "…" + prompt[-SHOWN_CHARACTERS:] if len(prompt) > SHOWN_CHARACTERS else prompt


def last_words(text: str | Messages | None) -> str:
    """Return a text, or the last turn of a conversation."""
    return without_marks(str(text[-1]["content"]) if isinstance(text, list) and text else str(text or ""))


def as_cell(text: str | Messages | None) -> str:
    """Write a prompt for a table: a text as it is, and a conversation as JSON."""
    return without_marks(json.dumps(text, ensure_ascii=False) if isinstance(text, list) else text or "")
