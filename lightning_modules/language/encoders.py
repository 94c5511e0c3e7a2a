"""The forms in which algorithms have their rows tokenised: whole demonstrations, or prompts alone."""

from dataclasses import dataclass

from litpolicy.datamodules.text.tokens import Encoded, LengthLimit
from litpolicy.lm.packing import Tokens
from litpolicy.lm.tokenising import Example, Messages, Tokeniser, is_demonstration


@dataclass(frozen=True)
class Prompts:
    """Tokenises prompts, for an algorithm whose model writes its own answers of up to `new_tokens` tokens."""

    tokeniser: Tokeniser
    max_positions: int | None
    new_tokens: int
    title = "One prompt"

    @property
    def key(self) -> object:
        """Changes whenever the result of `encode` might."""
        return "prompts", self.tokeniser.fingerprint, self.max_positions, self.new_tokens

    def encode(self, example: Example, limit: LengthLimit) -> Encoded:
        """Tokenise a row's prompt, which is never cut."""
        ids = self.tokeniser.prompt(example)
        if not ids:
            return Encoded(problem="their prompt has no tokens")
        if len(ids) >= limit.tokens:
            return Encoded(problem=f"their prompt alone fills data.max_length={limit.tokens} tokens")
        problem = ""
        if self.max_positions is not None and len(ids) + self.new_tokens > self.max_positions:
            problem = (
                f"the prompt stays whole, but the model's limit of {self.max_positions} tokens leaves its answer "
                f"fewer than model.max_new_tokens={self.new_tokens}"
            )
        return Encoded([Tokens.of(ids, [])], problem, context=repr(example.columns))  # rewards learn from the columns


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
        answers = _answers(example)
        if not answers:
            return Encoded(problem="they have no answer to learn; data.columns.completion names its column")
        if not all(turn["content"].strip() or turn.get("tool_calls") for turn in answers):
            return Encoded(problem="an answer is empty")
        sequences = self.tokeniser.demonstration(example)
        if not self._shows_calls(answers, sequences):
            return Encoded(problem="the model's chat template does not show their tool calls")
        return _within(limit, sequences)

    def _shows_calls(self, answers: Messages, sequences: list[Tokens]) -> bool:
        calls = [call for turn in answers for call in turn.get("tool_calls") or ()]
        if not calls:
            return True
        learned = "".join(self.tokeniser.decode(tokens.ids[tokens.is_target]) for tokens in sequences)
        return all(str(call.get("function", call).get("name", "")) in learned for call in calls)


def _answers(example: Example) -> Messages:
    """List the turns of a row that are to be learned."""
    if isinstance(example.completion, str):
        return [{"content": example.completion}]
    turns = example.completion or []
    if example.learn_prompt_turns and isinstance(example.prompt, list):
        turns = example.prompt[1:] + turns
    return [turn for turn in turns if is_demonstration(turn)]


def _within(limit: LengthLimit, sequences: list[Tokens]) -> Encoded:
    if all(len(tokens.ids) <= limit.tokens for tokens in sequences):
        return Encoded(sequences)
    too_long = f"they are longer than data.max_length={limit.tokens}"
    if not limit.cut:
        return Encoded(problem=too_long)
    shortened = [Tokens(tokens.ids[: limit.tokens], tokens.is_target[: limit.tokens]) for tokens in sequences]
    shortened = [tokens for tokens in shortened if tokens.count]
    if not shortened:
        return Encoded(problem=f"their answer starts beyond data.max_length={limit.tokens}")
    return Encoded(shortened, f"{too_long}, and lose their end with its stop token")
