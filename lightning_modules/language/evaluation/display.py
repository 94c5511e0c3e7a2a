"""A model's answers as people read them: in TensorBoard and in the report."""

import json
from collections.abc import Sequence

from litpolicy.lm.pictures.messages import pictures_of
from litpolicy.lm.pictures.picture import Picture, without_marks
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Example, Messages, Tokeniser
from litpolicy.runtime.display.markup import block

from .thumbnails import PICTURES_OF, cell_pictures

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
    before = {_question(row): row for row in earlier if BEFORE in row}
    rows: dict[object, dict[str, str]] = {}
    for example, answer in zip(examples[:SHOWN_ANSWERS], answers, strict=False):
        row = prompt_cell(example, answer)
        was = before.get(_question(row), {})
        row |= {name: was[name] for name in (BEFORE, PICTURES_OF + BEFORE) if name in was}
        row |= answer_cell(stage, answer, 3 * SHOWN_CHARACTERS)
        if example.prompt is not None and example.completion:
            row["In the data"] = last_words(example.completion)[: 3 * SHOWN_CHARACTERS]
        rows.setdefault(_question(row), row)  # a greedy answer to it would only repeat
    return list(rows.values())


def _question(row: dict[str, str]) -> tuple[str, str | None]:
    return row["Prompt"], row.get(f"{PICTURES_OF}Prompt")


def prompt_cell(example: Example, answer: Answer | None) -> dict[str, str]:
    """Start a row of the report with the end of a prompt, and all its pictures."""
    return {"Prompt": prompt_text(example, answer)} | cell_pictures("Prompt", prompt_pictures(example, answer))


def answer_cell(column: str, answer: Answer, limit: int) -> dict[str, str]:
    """Show an answer in a column of the report, with any pictures that its episode was shown."""
    return {column: shown_text(answer, limit)} | cell_pictures(
        column, answer.episode.pictures if answer.episode else []
    )


def prompt_pictures(example: Example, answer: Answer | None) -> list[Picture]:
    """List the pictures of a row's prompt, and then any that an environment added."""
    return pictures_of(example.asked) + (answer.episode.added_pictures if answer and answer.episode else [])


def pictures_seen(example: Example, answer: Answer) -> list[Picture]:
    """List the distinct pictures of a prompt and of its episode."""
    later = answer.episode.pictures if answer.episode else []
    return list(dict.fromkeys([*prompt_pictures(example, answer), *later]))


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
