"""The forms in which algorithms have their rows tokenised: whole demonstrations, or prompts alone."""

from dataclasses import dataclass, replace

import numpy as np

from litpolicy.errors import listing, require
from litpolicy.lm.chat import omissions
from litpolicy.lm.packing import Tokens
from litpolicy.lm.pictures.picture import FIRST_PICTURE_TOKEN
from litpolicy.lm.tokenising import Example, Tokeniser, is_demonstration
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json, Messages

from .layouts.tool_schemas import ToolSchemas
from .tokens import Encoded, LengthLimit

LONGER = "Raise data.max_length."
_NO_TEMPLATE = Remark(
    "their tools or chat_template_kwargs have no effect, since a string prompt is not given to the chat template",
    "To make it a chat, name its column with data.columns.instruction.",
)
_LABELLED_BAD = Remark(
    "their label marks the answer as bad", "If it means something else, list its column in data.ignore."
)
_OTHER_TOOLS = Remark("their own list of tools is replaced by the tools that the model can call")
_SPELLED = Remark(
    "their messages spell a control token of the model's, which is read as ordinary text",
    "A chat that is already rendered belongs in a string prompt.",
)
_MARKED = Remark("they are marked as not to be trained", unit="turn")
IN_THE_PROMPT = Remark("they are the assistant's, but part of the prompt, so they are not trained", unit="turn")
_AFTER_THE_END = Remark("they come after the last trained answer", unit="turn")
_SOME_CALLS = Remark(
    "they are not trained, since the model's chat template shows only the first of their tool calls",
    omissions.OTHER_TEMPLATE,
    "turn",
)
_ONLY_CALLS = Remark(
    "the model's chat template shows their tool calls, but not the text beside those", omissions.OTHER_TEMPLATE, "turn"
)


@dataclass(frozen=True)
class Prompts:
    """Tokenises prompts, for an algorithm whose model writes its own answers of up to `new_tokens` tokens."""

    tokeniser: Tokeniser
    max_positions: int | None
    new_tokens: int
    schemas: ToolSchemas | None = None  # of an agent's tools
    may_be_empty: bool = False  # since an environment's `reset` adds to them
    title = "One prompt"

    @property
    def key(self) -> object:
        """Changes whenever the result of `encode` might."""
        return (
            "prompts",
            self.tokeniser.fingerprint,
            self.max_positions,
            self.new_tokens,
            self.schemas,
            self.may_be_empty,
        )

    def encode(self, example: Example, limit: LengthLimit) -> Encoded:
        """Tokenise a row's prompt, which is never cut."""
        own_tools = example.tools
        if self.schemas is not None:
            example = self.schemas.shown_in(example)
        ids = self.tokeniser.prompt(example, limit.tokens)
        if not ids and self.may_be_empty:
            ids = self.tokeniser.stop_token_ids[:1]  # stands in for the prompt that `reset` will give
        if not ids:
            return Encoded(problem=Remark("their prompt has no tokens"))
        if len(ids) >= limit.tokens:
            return Encoded(problem=Remark(f"their prompt alone fills data.max_length={limit.tokens} tokens", LONGER))
        problem = None
        if self.max_positions is not None and len(ids) + self.new_tokens > self.max_positions:
            problem = Remark(
                f"the prompt stays whole, but the model's limit of {self.max_positions} tokens leaves its answer "
                f"fewer than model.max_new_tokens={self.new_tokens}"
            )
        messages = example.prompt if isinstance(example.prompt, list) else []
        remarks = left_out(self.tokeniser, example, messages)
        if own_tools and own_tools != example.tools:
            remarks.append(_OTHER_TOOLS)
        return Encoded(
            [Tokens.of(ids, [])],
            problem,
            context=repr(example.columns),  # rewards learn from the columns
            remarks=remarks,
            unread=omissions.unread_fields(self.tokeniser.template, messages),
        )


@dataclass(frozen=True)
class Demonstrations:
    """Tokenises whole rows, with the answers as targets."""

    tokeniser: Tokeniser
    max_positions: int | None
    title = "One row, with what is trained between >>> and <<<"

    @property
    def key(self) -> object:
        """Changes whenever the result of `encode` might."""
        return "demonstrations", self.tokeniser.fingerprint

    def encode(self, example: Example, limit: LengthLimit) -> Encoded:
        """Tokenise a row, and cut or drop it if it is too long."""
        _require_clear_marks(example)
        problem = self._problem(example)
        if problem is not None:
            return Encoded(problem=problem)
        remarks = _untrained_turns(example)
        if self.tokeniser.is_chat(example):
            example = self._without_incomplete_turns(example, remarks)
            if not _answers(example):
                return Encoded(problem=_SOME_CALLS._replace(unit="row"))
        sequences = self.tokeniser.demonstration(example, remarks, limit.tokens)
        if example.prompt is None and example.pictures:
            sequences = [_after_the_pictures(tokens) for tokens in sequences]
        messages = _messages(example)
        last = max(_trained_places(example), default=0)
        remarks += left_out(self.tokeniser, example, messages[:last])
        unread = omissions.unread_fields(self.tokeniser.template, messages)
        return replace(_within(limit, sequences), remarks=remarks, unread=unread)

    def _problem(self, example: Example) -> Remark | None:
        if example.is_bad:
            return _LABELLED_BAD
        answers = _answers(example)
        if not answers and any(turn.get("weight") == 0 for turn in _messages(example) if turn["role"] == "assistant"):
            return Remark("every answer is marked as not to be trained", "data.ignore can list the mark.")
        if not answers:
            return Remark("they have no answer to learn", "data.columns.completion names its column.")
        if not all(turn["content"].strip() or turn.get("tool_calls") for turn in answers):
            return Remark("an answer is empty")
        if not self.tokeniser.is_chat(example):
            return None
        template = self.tokeniser.template
        for turn in answers:
            if turn.get("tool_calls"):
                if not omissions.shown_calls(template, turn):
                    return Remark("the model's chat template does not show their tool calls", omissions.OTHER_TEMPLATE)
            elif not template.reasoning.part(turn)[1]["content"].strip():
                return Remark("an answer ends within its reasoning, or right after it")
        return None

    def _without_incomplete_turns(self, example: Example, remarks: list[Remark]) -> Example:
        """Mark the turns of whose calls the template shows only some. The model must not learn to omit the others."""
        template = self.tokeniser.template
        messages = _messages(example)
        for place in _trained_places(example):
            turn = messages[place]
            calls = len(turn.get("tool_calls") or ())
            if calls and omissions.shown_calls(template, turn) < calls:
                messages[place] = {**turn, "weight": 0}
                remarks.append(_SOME_CALLS)
            elif calls and not omissions.shows_text(template, turn):
                remarks.append(_ONLY_CALLS)
        length = len(example.prompt or ())
        return replace(example, prompt=messages[:length], completion=messages[length:])


def _require_clear_marks(example: Example) -> None:
    names = example.unclear_marks
    require(
        not names,
        f"an assistant's turn has {listing(names)}, which may or may not mean that it is not to be trained. If false "
        f"or 0 means that, set data.columns.weight to {listing(names[:1])}. If not, add it to data.ignore.",
    )


def left_out(tokeniser: Tokeniser, example: Example, messages: Messages) -> list[Remark]:
    """List what the model is not shown of some messages and their row's settings, or is shown only as text."""
    spelled = [_SPELLED] if tokeniser.template.controls.are_spelled_in(_messages(example)) else []
    if tokeniser.is_chat(example):
        return [*omissions.left_out_of_prompt(tokeniser.template, messages, example.context), *spelled]
    has_settings = example.tools or example.template_variables or tokeniser.template.variables
    return [_NO_TEMPLATE, *spelled] if has_settings else spelled


def _messages(example: Example) -> Messages:
    """List all the turns of a chat. Any other row has none."""
    return [turn for part in (example.prompt, example.completion) if isinstance(part, list) for turn in part]


def _first_learned(example: Example) -> int:
    return 1 if example.learn_prompt_turns else len(example.prompt or ())


def _trained_places(example: Example) -> list[int]:
    messages = _messages(example)
    return [place for place in range(_first_learned(example), len(messages)) if is_demonstration(messages[place])]


def _answers(example: Example) -> list[Json]:
    """List the turns of a row that are to be learned."""
    if isinstance(example.completion, str):
        return [{"content": example.completion}]
    messages = _messages(example)
    return [messages[place] for place in _trained_places(example)]


def _untrained_turns(example: Example) -> list[Remark]:
    remarks = []
    last = max(_trained_places(example), default=0)
    for place, turn in enumerate(_messages(example)):
        if turn["role"] != "assistant":
            remarks += [_AFTER_THE_END] if place > last else []
        elif not is_demonstration(turn):
            remarks.append(_MARKED)
        elif place < _first_learned(example):
            remarks.append(IN_THE_PROMPT)
    return remarks


def _after_the_pictures(tokens: Tokens) -> Tokens:
    """Train a plain text only from its last picture on. No model writes a picture, or what frames one."""
    last = np.flatnonzero(tokens.ids >= FIRST_PICTURE_TOKEN).max(initial=0)
    return Tokens(tokens.ids, np.arange(len(tokens.ids)) > last)


def _to_last_target(tokens: Tokens) -> Tokens:
    """Drop the end that is not trained, which may be a part of a picture."""
    end = np.flatnonzero(tokens.is_target)[-1] + 1
    return Tokens(tokens.ids[:end], tokens.is_target[:end])


def shortened(sequences: list[Tokens], length: int) -> list[Tokens]:
    """Cut sequences to a length, and leave out those that then have no target."""
    cut = [Tokens(tokens.ids[:length], tokens.is_target[:length]) for tokens in sequences]
    return [_to_last_target(tokens) if tokens.pictures else tokens for tokens in cut if tokens.count]


def _within(limit: LengthLimit, sequences: list[Tokens]) -> Encoded:
    if all(len(tokens.ids) <= limit.tokens for tokens in sequences):
        return Encoded(sequences)
    too_long = f"they are longer than data.max_length={limit.tokens}"
    if not limit.cut:
        return Encoded(problem=Remark(too_long, LONGER))
    kept = shortened(sequences, limit.tokens)
    if not kept:
        return Encoded(problem=Remark(f"their answer starts beyond data.max_length={limit.tokens}", LONGER))
    return Encoded(kept, Remark(f"{too_long}, and lose their end with its stop token", LONGER))
