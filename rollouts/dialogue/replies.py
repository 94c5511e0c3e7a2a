"""Turn what the model wrote in one turn into a message, with its reasoning and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from litpolicy.errors import require
from litpolicy.lm.chat import omissions
from litpolicy.lm.chat.calls import Call, CallError, CallFormat, checked_call, find_call_format
from litpolicy.lm.chat.reasoning import FIELDS, QUESTION
from litpolicy.lm.chat.template import CALLING, RESULT, TOOL, Context
from litpolicy.lm.pictures.messages import with_marks_changed
from litpolicy.lm.pictures.picture import defused
from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import PROMPT_TAIL, Tokeniser
from litpolicy.runtime.types import Json

OTHER_TEMPLATE = (
    "Set model.chat_template to a Jinja file that can, or for a ChatML model such as SmolLM2 to chatml_tools."
)


@dataclass(frozen=True)
class Reply:
    """One turn of the model's."""

    message: Json
    calls: list[Call] = field(default_factory=list)
    error: str | None = None  # why a call that it started cannot be read


class ReplyReader:
    """Reads turns with the tokenizer's own parser where it has one, and otherwise as its template writes them."""

    def __init__(self, tokeniser: Tokeniser) -> None:
        self.tokeniser = tokeniser
        self._template = tokeniser.template
        self._has_parser = getattr(tokeniser.tokenizer, "response_template", None) is not None

    def require_tools(self) -> None:
        """Refuse a template that cannot show tools, calls and results, or whose calls cannot be read."""
        require(self._template.source, f"Tools need a chat template, and the tokenizer has none. {OTHER_TEMPLATE}")
        left_out = omissions.left_out_of_prompt(self._template, [QUESTION], Context([TOOL]))
        shown = self._template.try_render([QUESTION, CALLING, RESULT], Context([TOOL]))
        require(
            not left_out and "ARGUMENT" in shown and "RESULT" in shown,
            f"The model's chat template cannot show tools, their calls and their results. {OTHER_TEMPLATE}",
        )
        require(
            self._has_parser or self._call_format is not None,
            "The model's chat template writes tool calls in a form that cannot be read back. Give its tokenizer a "
            "response_template, or set model.chat_template to another template.",
        )

    def read(self, prompt: list[int], answer: Answer, tools: Sequence[Json], turn: int) -> Reply:
        """Read a turn. A call within the reasoning is only a thought, and a picture's mark is only text."""
        reply = self._read(prompt, answer, tools, turn)
        return replace(reply, message=with_marks_changed(reply.message, defused))

    def _read(self, prompt: list[int], answer: Answer, tools: Sequence[Json], turn: int) -> Reply:
        answer = replace(answer, text=self.tokeniser.quoted(answer.text, answer.ids))
        message, rest = self._without_reasoning(prompt, answer)
        if not tools:
            return Reply(message)
        try:
            content, calls = self._split(prompt, answer, rest, tools)
        except CallError as error:
            return Reply(message, error=str(error))
        if not calls:
            return Reply(message)
        entries: list[Json] = [{"type": "function", "function": call._asdict()} for call in calls]
        if self._template.mentions("id") or self._template.mentions("tool_call_id"):
            for number, entry in enumerate(entries):
                entry["id"] = f"c{turn % 10_000:04}{number:04}"
        is_channel = bool(self._template.reasoning.answer_opening)  # what precedes its call is only a header
        return Reply(message | {"content": "" if is_channel else content.strip(), "tool_calls": entries}, calls)

    def _without_reasoning(self, prompt: list[int], answer: Answer) -> tuple[Json, str]:
        """Return a turn as a message without calls, and its text after any reasoning, with the special tokens."""
        form = self._template.reasoning
        parts = form.split(self.tokeniser.decode(prompt[-PROMPT_TAIL:]), answer.text)
        if parts is None:
            return {"role": "assistant", "content": answer.plain_text}, answer.text
        reasoning, rest = parts
        if form.answer_opening:
            rest = answer.text.partition(form.end)[2] if reasoning else answer.text
        if not form.is_native:
            return {"role": "assistant", "content": answer.plain_text}, rest
        message = {"role": "assistant", "content": answer.final_answer}
        return message | ({form.field or FIELDS[0]: answer.reasoning} if reasoning else {}), rest

    def _split(self, prompt: list[int], answer: Answer, rest: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """Return the text beside the calls, and the calls."""
        parsed = self.tokeniser.parsed_message(prompt, answer.ids, [*tools])
        if parsed is not None and parsed.get("tool_calls"):
            functions = [call.get("function") if isinstance(call, dict) else None for call in parsed["tool_calls"]]
            fields = [function if isinstance(function, dict) else {} for function in functions]
            return parsed["content"], [checked_call(call.get("name"), call.get("arguments", {})) for call in fields]
        if self._call_format is None:
            if parsed is None:
                raise CallError("the turn does not parse")
            return rest, []
        content, calls = self._call_format.split(rest, tools)
        if not self._template.reasoning.is_native:  # reasoning that the template does not know stays in the text
            content = answer.text.removesuffix(rest) + content
        unquoted = self._template.controls.unquoted
        calls = [Call(unquoted(name), unquoted(arguments)) for name, arguments in calls]
        return self.tokeniser.without_special_tokens(content), calls

    @cached_property
    def _call_format(self) -> CallFormat | None:
        return find_call_format(self._template)
