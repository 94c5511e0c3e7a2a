"""How long an answer may be, and what its tokens say, whoever has drawn them."""

from dataclasses import dataclass

from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.tokenising import Tokeniser

from .requests import Answer, Request, Stops


@dataclass(frozen=True)
class AnswerRules:
    """Ends and reads the answers of one model.

    Attributes:
        max_positions: A prompt must be shorter than this, and an answer ends there.
        grammar: What every answer is held to.
    """

    tokeniser: Tokeniser
    stops: Stops
    max_positions: int | None
    grammar: Grammar | None = None

    def limit(self, request: Request) -> int:
        """Return the most tokens that a request's answer may have."""
        if self.max_positions is None:
            return self.stops.max_new_tokens
        return min(self.stops.max_new_tokens, self.max_positions - len(request.prompt))

    def ends(self, ids: list[int]) -> bool:
        """Whether an answer's newest token ends it."""
        return self.stops.reached(ids, self.tokeniser)

    def answer(
        self, request: Request, ids: list[int], log_probs: list[float], entropy: float, *, stopped: bool
    ) -> Answer:
        """Make the answer that some tokens spell."""
        text = self.stops.text(ids, self.tokeniser, special=True)
        plain_text = self.stops.text(ids, self.tokeniser, special=False)
        parts = self.tokeniser.parted(request.prompt, self.tokeniser.quoted(text, ids))
        if parts is not None and not parts[1] and stopped and self._knows_no_reasoning(text):
            parts = None
        return Answer(text, plain_text, stopped, ids, log_probs, entropy, parts)

    def _knows_no_reasoning(self, text: str) -> bool:
        """Whether a grammar has kept reasoning out. Its text is then the answer, even where the prompt opens some."""
        if self.grammar is None:
            return False
        form = self.tokeniser.template.reasoning
        return not any(marker in part for marker in (form.start, form.end) for part in (text, str(self.grammar.spec)))
