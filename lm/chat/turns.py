"""The text of an assistant's turn, as the model would write it after its own generation prompt.

Many templates render a finished turn in another way than they start a new one. They open the reasoning for the model
and strip it afterwards, or close it in the prompt and show no trace of that later. Training must follow the prompt.
"""

from dataclasses import dataclass

from litpolicy.errors import require
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json, Messages

from .reasoning import ANSWER, QUESTION, THINK_TAGS, ReasoningFormat
from .template import ChatTemplate, Context

NO_PLACE = Remark(
    "their reasoning is not trained, since the model's chat template has no place for it",
    "To train it, write it into the turn's content.",
    "turn",
)
SWITCHED_OFF = Remark(
    "their reasoning is not trained, since the prompt switches thinking off",
    "To train it, set model.chat_template_kwargs.{switch} to true.",
    "turn",
)
FOREIGN_TAGS = Remark(
    "their <think> block is trained as part of the answer, since this model marks its reasoning in another way",
    "To train it as reasoning, move it to the turn's reasoning_content.",
    "turn",
)


@dataclass(frozen=True)
class WrittenTurn:
    """A prompt and what follows it, up to whatever the template puts after the turn."""

    prompt: str
    text: str
    remark: Remark | None = None


def write_turn(template: ChatTemplate, history: Messages, turn: Json, context: Context) -> WrittenTurn:
    """Write one turn after the generation prompt for its history."""
    form = template.reasoning
    prompt = template.render(history, context, answer_next=True)
    turn = template.controls.quoted_message(turn)  # as it is rendered, so that its reasoning is found there
    reasoning, bare = form.part(turn)
    is_foreign = form.is_native and form.start != THINK_TAGS.start
    remark = FOREIGN_TAGS if is_foreign and bare["content"].lstrip().startswith(THINK_TAGS.start) else None

    whole = template.render([*history, turn], context)
    text = _after_prompt(prompt, whole, reasoning, form)
    if text is None and form.answer_opening:  # a finished turn may change how the steps before it are rendered
        first_prompt = template.render([QUESTION], context, answer_next=True)
        text = _after_prompt(first_prompt, template.render([QUESTION, turn], context), reasoning, form)
    if text is not None:
        return WrittenTurn(prompt, text, remark)

    if bare != turn:
        whole = template.render([*history, bare], context)
    if form.is_open(prompt):
        answer = _answer_part(template, history, context, prompt, whole)
        return WrittenTurn(prompt, reasoning.strip() + form.closing + answer, remark)
    if reasoning.strip() and form.is_native and not form.answer_opening and not form.is_closed(prompt):
        answer = _answer_part(template, history, context, prompt, whole)
        return WrittenTurn(prompt, form.opening + reasoning.strip() + form.closing + answer, remark)

    if reasoning.strip():
        remark = _switched_off(template) if form.is_closed(prompt) else NO_PLACE
    if whole.startswith(prompt):
        return WrittenTurn(prompt, whole[len(prompt) :], remark)
    return WrittenTurn(prompt, _answer_part(template, history, context, prompt, whole), remark)


def _after_prompt(prompt: str, whole: str, reasoning: str, form: ReasoningFormat) -> str | None:
    """Return the template's own text for a turn, if that continues the prompt and holds the turn's reasoning."""
    text = whole[len(prompt) :]
    stays_open = form.is_open(prompt) and form.end not in text
    return text if whole.startswith(prompt) and reasoning.strip() in text and not stays_open else None


def _switched_off(template: ChatTemplate) -> Remark:
    switch = "enable_thinking" if template.mentions("enable_thinking") else "thinking"
    return SWITCHED_OFF._replace(remedy=SWITCHED_OFF.remedy.format(switch=switch))


def _answer_part(template: ChatTemplate, history: Messages, context: Context, prompt: str, whole: str) -> str:
    """Find the last turn's text and calls in a rendering that has no reasoning."""
    form = template.reasoning
    stem = _before_reasoning(prompt, form)
    if stem != prompt and whole.startswith(stem):
        return _after_empty_reasoning(whole[len(stem) :], form)
    # The history itself is rendered in another way once a turn follows it. That turn starts where any other would.
    head, found, _ = template.render([*history, ANSWER], context).rpartition(ANSWER["content"])
    require(
        found and whole.startswith(head),
        "the chat template renders this answer so unlike its generation prompt that the answer cannot be located. "
        "Give a consistent template with model.chat_template.",
    )
    answer = whole[len(head) :]
    follows_a_word = head.endswith(" ") and not prompt[-1:].isspace() and not form.is_open(prompt)
    return f" {answer}" if follows_a_word else answer


def _before_reasoning(prompt: str, form: ReasoningFormat) -> str:
    """Take the start of the reasoning, or an empty block of it, off the end of a prompt."""
    if form.is_closed(prompt):
        prompt = prompt.rstrip().removesuffix(form.end)
    if form.is_open(prompt):
        prompt = prompt.rstrip().removesuffix(form.start)
    return prompt


def _after_empty_reasoning(text: str, form: ReasoningFormat) -> str:
    for marker in (form.start, form.end):
        if text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    # The closing brings its own line breaks.
    return text.lstrip("\n") if form.closing.endswith("\n") else text
