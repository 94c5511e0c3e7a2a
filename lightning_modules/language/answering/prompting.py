"""How a run put prompts to its model, so that a new prompt can be put in the same way without the run's data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from litpolicy.data.text.conversion import RowConverter, TextOptions
from litpolicy.data.text.layouts.shapes import RESPONSE_HEADING
from litpolicy.data.text.sources import generated_rows
from litpolicy.datamodules.text_rows import TextRows
from litpolicy.errors import UsageError, require
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.types import Json, Messages

Form = Literal["chat", "alpaca", "text"]


@dataclass(frozen=True)
class Prompting:
    """What a run's data adds to a prompt and its answer. A checkpoint stores it.

    Attributes:
        form: That of the training prompts. Unset: a chat, if the model has a template.
        has_environment: Whether the task brings one.
    """

    form: Form | None = None
    system_prompt: str | None = None
    stop_strings: list[str] = field(default_factory=list)
    grammar: Json | None = None
    max_image_size: int | None = None
    has_environment: bool = False

    @classmethod
    def of(cls, data: TextRows, tokeniser: Tokeniser) -> "Prompting":
        """Describe data that has been prepared for training."""
        (first,) = data.text_splits.examples("train", [0])
        assert first is not None
        is_alpaca = (first.plain_prompt or "").endswith(RESPONSE_HEADING)
        return cls(
            form="chat" if tokeniser.is_chat(first) else "alpaca" if is_alpaca else "text",
            system_prompt=data.system_text(),
            stop_strings=list(data.stop_strings),
            grammar=data.grammar(),
            max_image_size=data.max_image_size,
            has_environment=data.environment_factory() is not None,
        )

    def takes_chats(self, tokeniser: Tokeniser) -> bool:
        """Whether a string stands for a user's message."""
        return self.form == "chat" if self.form else bool(tokeniser.template.source)

    def example(self, prompt: str | Messages, tokeniser: Tokeniser) -> Example:
        """Read a prompt as `predict` reads a row that holds it."""
        row: Json = {"messages": prompt}
        if isinstance(prompt, str) and self.takes_chats(tokeniser):
            row = {"messages": [{"role": "user", "content": prompt}]}
        elif isinstance(prompt, str):
            row = {"instruction" if self.form == "alpaca" else "prompt": prompt}
        options = TextOptions(system_prompt=self.system_prompt)
        example = RowConverter(generated_rows(None, lambda: [row]), "rows", options).convert(row).example
        if example is None:
            raise UsageError("it is empty.")
        require(example.completion is None, "it ends with the assistant's turn, which leaves nothing to answer.")
        return example


def is_one_prompt(prompts: object) -> bool:
    """Tell a string or a chat from a list of them, and refuse anything else."""

    def is_prompt(value: object) -> bool:
        is_chat = isinstance(value, list) and bool(value) and all(isinstance(turn, Mapping) for turn in value)
        return is_chat or isinstance(value, str)

    if is_prompt(prompts):
        return True
    require(
        isinstance(prompts, list | tuple) and all(map(is_prompt, prompts)),
        "generate takes a string, a chat (a list of dicts with role and content), or a list of those.",
    )
    return False
