"""A language model as a sequence classifier with one output: the text that it reads, and its head."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from torch import Tensor, nn

from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.types import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class RewardFormat:
    """The form of text that a reward model was trained on. Its export stores this.

    Attributes:
        prompts: Whether they were all chats, all plain text, or some of each.
    """

    prompts: Literal["chat", "text", "mixed"] = "mixed"
    chat_template_kwargs: Json = field(default_factory=dict)

    def ids(self, tokeniser: Tokeniser, example: Example) -> list[int]:
        """Return the tokens up to the one that is scored. As in transformers, that is the last but for padding."""
        ids = tokeniser.exchange(self._fitted(tokeniser, example))
        pad = pad_token_id(tokeniser.tokenizer)
        while len(ids) > 1 and ids[-1] == pad:
            ids.pop()
        return ids

    def _fitted(self, tokeniser: Tokeniser, example: Example) -> Example:
        prompt = example.prompt
        if self.prompts == "chat" and not isinstance(prompt, list):
            return replace(example, prompt=[{"role": "user", "content": prompt or ""}])
        takes_chats = self.prompts != "text" and tokeniser.tokenizer.chat_template
        if isinstance(prompt, list) and tokeniser.is_chat(example) and not takes_chats:
            joined = "\n\n".join(turn["content"] for turn in prompt)
            quoted = tokeniser.template.controls.quoted
            return replace(example, prompt=quoted(joined), completion=quoted(example.completion))
        return example


def stock_ids(tokeniser: Tokeniser, example: Example, *, include_prompt: bool) -> list[int]:
    """Tokenise a prompt and a policy's answer for a classifier that does not say what it was trained on."""
    prompt = example.prompt
    answer = example.completion or ""
    if isinstance(prompt, list) and include_prompt and tokeniser.tokenizer.chat_template:
        return tokeniser.exchange(Example(prompt, answer))
    quoted = tokeniser.template.controls.quoted
    if isinstance(prompt, list):
        prompt = quoted("".join(f"{turn['content']}\n\n" for turn in prompt))
    text = quoted(answer if isinstance(answer, str) else str(answer[-1]["content"]))
    ids = tokeniser.framed(tokeniser.template.framed((prompt or "") + text if include_prompt else text))
    return ids or [tokeniser.tokenizer.eos_token_id or 0]


def pad_token_id(tokenizer: "PreTrainedTokenizerBase") -> int | None:
    """Return the token that a batch is padded with. A tokenizer without one uses its end of text."""
    pad: int | None = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return pad


class ScoreHead(nn.Linear):
    """Turns a state into a score, in fp32. It starts at 0: random scores would first have to be unlearnt."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, bias=False)

    def reset_parameters(self) -> None:
        """Start at 0."""
        nn.init.zeros_(self.weight)

    def forward(self, states: Tensor) -> Tensor:
        """(sequences, width) -> (sequences,)"""
        return (states.float() * self.weight).sum(-1)  # autocast would round a matrix product to bf16
