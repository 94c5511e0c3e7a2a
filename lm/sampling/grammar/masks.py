"""Find the tokens that a grammar allows after each prefix of an answer, through llguidance."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from litpolicy.errors import UsageError, brief, require
from litpolicy.runtime.types import Json

from .keywords import grammar_warnings
from .shortest import fewest_tokens
from .spec import grammar_source, with_its_ending
from .vocabulary import vocabulary_for

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from transformers import PreTrainedTokenizerBase

MAX_REMEMBERED_BYTES = 1 << 26
PREFIX_BYTES = 200  # what one remembered prefix takes, beside its mask


@dataclass(slots=True)
class _Prefix:
    """A node in the tree of the answers seen so far."""

    mask: bytes | None = None  # one bit for each token, once it is known
    is_dead_end: bool = False
    following: dict[int, "_Prefix"] = field(default_factory=dict)


class Grammar:
    """A grammar over one tokenizer. It remembers the masks of recent prefixes, which training asks for again.

    Args:
        spec: A mapping with one of the keys regex, json_schema and lark.
        name: What messages call it.
        stop_token_ids: The tokens that end an answer. They are allowed wherever it is complete.

    Attributes:
        portable: Lark text that gives the same masks on a server, which knows only its tokenizer's stop token.
    """

    def __init__(self, spec: Json, name: str, tokenizer: "PreTrainedTokenizerBase", stop_token_ids: list[int]) -> None:
        from llguidance import LLMatcher, LLParserLimits

        require(stop_token_ids, f"{name} needs a token that ends an answer, so model.stop_token_ids cannot be empty.")
        self.spec = spec
        self.name = name
        self.stop_token_ids = stop_token_ids
        self._source = grammar_source(spec, name)
        self.portable = with_its_ending(self._source, stop_token_ids)
        try:
            self._vocabulary = vocabulary_for(spec, tokenizer, stop_token_ids)
        except ValueError as error:
            raise UsageError(f"{name} cannot be used with this model's tokenizer: {brief(error, 120)}") from error
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(self._vocabulary, self._source, log_level=0, limits=limits)
        reason = brief(self._matcher.get_error(), 200)
        place = " in a pattern" if "json_schema" in spec and reason.startswith("regex") else ""
        require(not self._matcher.is_error(), f"{name} does not compile{place}: {reason}")
        self.warnings = grammar_warnings(self._source, self._matcher.get_grammar_warnings(), name)
        self._forget()

    def require_room(self, max_new_tokens: int) -> None:
        """Refuse a grammar that no answer satisfies within a limit, its stop token included."""
        fewest = fewest_tokens(self._source, self._vocabulary, max_new_tokens)
        require(fewest != 0, f"{self.name} allows no answer at all.")
        require(
            fewest is None or fewest <= max_new_tokens,
            f"No answer fits both {self.name} and model.max_new_tokens={max_new_tokens}: the shortest that was found "
            f"has {fewest} tokens. Raise the limit.",
        )

    def cursor(self) -> "Cursor":
        """Start an answer."""
        if self._remembered > MAX_REMEMBERED_BYTES:
            self._forget()
        return Cursor(self, self._root)

    def masks_along(self, answer: Sequence[int]) -> list[bytes]:
        """Return the mask that each token of an answer was drawn under."""
        cursor = self.cursor()
        masks = []
        for token in answer:
            masks.append(cursor.mask())
            cursor.advance(token)
        return masks

    def new_matcher(self) -> "LLMatcher":
        """Make a parser that has read nothing."""
        return self._matcher.deep_copy()

    def remember(self, mask: bytes) -> bytes:
        """Count one more prefix, and return the one copy that is kept of its mask."""
        self._remembered += PREFIX_BYTES + (0 if mask in self._masks else len(mask))
        return self._masks.setdefault(mask, mask)

    def _forget(self) -> None:
        self._root = _Prefix()
        self._masks: dict[bytes, bytes] = {}
        self._remembered = 0


class Cursor:
    """The end of one answer so far. The parser runs only where no earlier answer has been."""

    def __init__(self, grammar: Grammar, root: _Prefix) -> None:
        self._grammar = grammar
        self._prefix = root
        self._matcher: LLMatcher | None = None
        self._unread: list[int] = []

    @property
    def is_dead_end(self) -> bool:
        """Whether `mask` found no way on, or the parser gave up. Only a stop token is then allowed."""
        return self._prefix.is_dead_end

    def mask(self) -> bytes:
        """Return one bit for each token, set where it may come next."""
        prefix = self._prefix
        if prefix.mask is None:
            if self._matcher is None:
                self._matcher = self._grammar.new_matcher()
            self._matcher.consume_tokens(self._unread)
            self._unread.clear()
            prefix.mask = self._grammar.remember(self._matcher.compute_bitmask())
            prefix.is_dead_end = self._matcher.is_error()
        return prefix.mask

    def advance(self, token: int) -> None:
        """Add a token."""
        following = self._prefix.following
        if token not in following:
            following[token] = _Prefix()
        self._prefix = following[token]
        self._unread.append(token)
