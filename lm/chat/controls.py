"""Keep a message that spells a control token, such as `<|im_end|>`, from becoming that token.

Before a template sees a message, each such spelling is replaced by a stand-in. The control tokens that are left in the
rendered text are then the template's own, and `TextEncoder` tokenises each stand-in as ordinary text. transformers'
`sanitize_control_tokens` does not serve here: it gives no text to find a turn in, and it also takes `<think>` apart.
"""

import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, TypeVar, cast

from litpolicy.runtime.types import Json

from .reasoning import THINK_TAGS, ReasoningFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

# Capitals and digits pass unchanged through a template's `tojson`, `trim` and `upper`, and through Python's `repr`.
_PREFIX = "SPELLED7C41E09B5D"
_STAND_IN = re.compile(rf"{_PREFIX}([0-9]{{1,9}})X")
_TAG = re.compile(r"</?\w+>")


class ControlTokens:
    """The special tokens of a tokenizer, and the added tokens that its chat template marks a conversation up with.

    The markers of reasoning are not among them. Nor are plain tags such as `<tool_call>`, which chats write into their
    text on purpose, except in a tool's result.

    Args:
        template: The Jinja text of the chat template.
        plain_chat: What that makes of a few turns without reasoning or tools.
    """

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: str, plain_chat: str, reasoning: ReasoningFormat
    ) -> None:
        # A format of channels marks its reasoning with the very tokens that open and close turns.
        own_markers = "" if reasoning.answer_opening else f"{reasoning.start} {reasoning.end}"
        of_reasoning = f"{own_markers} {THINK_TAGS.start} {THINK_TAGS.end}"
        self._spellings: dict[int, str] = {}
        tags = set()
        for index, token in tokenizer.added_tokens_decoder.items():
            text = token.content
            is_markup = text.startswith(("<", "[")) and (text in template or text in plain_chat)
            if (token.special or is_markup) and text not in of_reasoning:
                self._spellings[index] = text
                if not token.special and _TAG.fullmatch(text) and text not in plain_chat:
                    tags.add(text)
        self._stand_ins = {text: f"{_PREFIX}{index}X" for index, text in self._spellings.items()}
        self._pattern = any_of(self._stand_ins.keys() - tags)
        self._pattern_with_tags = any_of(self._stand_ins)
        self._survive_repr = all(text.isprintable() and not set(text) & set("\\'") for text in self._stand_ins)

    def __contains__(self, token: int) -> bool:
        return token in self._spellings

    def are_spelled_in(self, value: object) -> bool:
        """Whether a text, or any text within a JSON value, spells a control token."""
        return self.may_be_in(value) and self.quoted(value) != value

    def may_be_in(self, value: object) -> bool:
        """Rule out, in far less time than quoting takes, that a JSON value spells a control token or a tag."""
        return not self._survive_repr or self._pattern_with_tags.search(repr(value)) is not None

    def quoted(self, value: T) -> T:
        """Put stand-ins for the control tokens in a text, or in all the texts and keys of a JSON value."""
        return _with_texts(value, self._pattern, self._stand_in)

    def quoted_message(self, message: Json) -> Json:
        """Quote the control tokens in a message, whose role decides whether plain tags count."""
        if not self.may_be_in(message):
            return message
        pattern = self._pattern_with_tags if message["role"] == "tool" else self._pattern
        return _with_texts(message, pattern, self._stand_in)

    def quoted_where_spelled(self, text: str, ids: list[int], decode: Callable[[list[int]], str]) -> str:
        """In the decoded text of some tokens, put stand-ins only where ordinary tokens spell a control token."""
        found = self._pattern.findall(text)
        if not found:
            return text
        places = [place for place, token in enumerate(ids) if self._spellings.get(token) in found]
        if found == [self._spellings[ids[place]] for place in places] and decode(ids[: places[-1] + 1]) in text:
            return text
        real_ends = {len(decode(ids[: place + 1])) for place in places}
        return self._pattern.sub(lambda match: match[0] if match.end() in real_ends else self._stand_in(match), text)

    def unquoted(self, value: T) -> T:
        """Put the spellings back in place of their stand-ins."""
        return _with_texts(value, _STAND_IN, lambda match: self._spellings.get(int(match[1]), match[0]))

    def split(self, text: str) -> list[str]:
        """Cut a text at its stand-ins. Every second part is the spelling that one stands for."""
        if _PREFIX not in text:
            return [text]
        parts = _STAND_IN.split(text)
        parts[1::2] = [self.unquoted(f"{_PREFIX}{index}X") for index in parts[1::2]]
        return parts

    def _stand_in(self, match: re.Match[str]) -> str:
        return self._stand_ins[match[0]]


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Make a pattern that finds any of some texts, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _with_texts(value: T, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str]) -> T:
    """Replace a pattern in all the texts and keys of a JSON value."""

    def changed(part: object) -> object:
        if isinstance(part, str):
            return pattern.sub(replacement, part)
        if isinstance(part, dict):
            return {changed(key): changed(item) for key, item in part.items()}
        return [changed(item) for item in part] if isinstance(part, list) else part

    return cast(T, changed(value))
