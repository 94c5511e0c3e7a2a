"""What makes two rows the same prompt, whatever their layout, their file and the algorithm that reads them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litpolicy.data.cache import digest
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.types import Array

# A request is a standing instruction if it has this many contexts, and they are more than this share of the data.
INSTRUCTION_CONTEXTS = 10
INSTRUCTION_SHARE = 0.05
_NO_REQUEST = 0
_IN_PART = 0x5EEDED  # turns the key of a request into the key that says that it was part of a trained prompt
_TRANSCRIPT = re.compile(r"\s*(?:<\|im_start\|>|Human:|User:)")
_USER_TURN = re.compile(
    r"(?:<\|im_start\|>user\n|(?:^|\n)(?:Human|User):)(.*?)(?:<\|im_end\|>|\nAssistant:|\Z)", re.DOTALL
)


class Prompt(NamedTuple):
    """A row's prompt.

    Attributes:
        request: What the user says, turn by turn.
        context: All else that the model is given, such as a system message.
    """

    request: Sequence[str]
    context: str = ""

    def request_keys(self) -> list[int]:
        """Hash the request up to each of its turns. Case, spacing and Unicode forms make no difference."""
        keys = [_NO_REQUEST]
        for turn in self.request:
            words = unicodedata.normalize("NFKC", turn).casefold().split()
            if words:
                keys.append(digest(f"{keys[-1]} {' '.join(words)}"))
        return keys[1:] or keys


def prompt_of(example: Example | None, system: str = "") -> Prompt:
    """Find an example's prompt. `system` is any system message that has been put before a string."""
    asked = None if example is None else example.asked
    if isinstance(asked, list):
        request = [turn["content"] for turn in asked if turn["role"] == "user"]
        return Prompt(request, repr([turn["content"] for turn in asked if turn["role"] != "user"]))
    text = (asked or "").removeprefix(f"{system}\n\n")
    turns = _USER_TURN.findall(text.lstrip()) if _TRANSCRIPT.match(text) else []
    return Prompt(turns or [text], repr([system] if system else []))


def scrambled(keys: Array, salt: Array | int) -> Array:
    """Hash numbers with a salt, by SplitMix64."""
    bits = keys.astype(np.uint64) + np.asarray(salt).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    hashed: Array = (bits ^ (bits >> np.uint64(31))).astype(np.int64)
    return hashed


class PromptKeys:
    """The prompts of all the rows that were read, as keys.

    A prompt is its request, so the same question under another system message is the same prompt. But where the
    request is a standing instruction, such as "Summarise this", the context tells the prompts apart.

    Args:
        requests: The key of each row's whole request.
        contexts: The key of each row's context.
        openings: The keys of the requests that longer conversations begin with.
        opening_rows: The row of each of those.

    Attributes:
        keys: The key of each row's prompt.
    """

    def __init__(self, requests: Array, contexts: Array, openings: Array, opening_rows: Array) -> None:
        in_context = scrambled(requests, contexts)
        self._requests = requests
        self._is_instruction = _are_instructions(requests, in_context)
        self._openings = openings
        self._opening_rows = opening_rows
        self.keys: Array = np.where(self._is_instruction, in_context, requests)

    def keys_of_training(self, rows: Array) -> Array:
        """List the keys that training on some rows leaves in a record."""
        instructions = self._requests[rows[self._is_instruction[rows]]]
        parts = np.concatenate([instructions, self._openings[np.isin(self._opening_rows, rows)]])
        return np.union1d(self.keys[rows], parts ^ _IN_PART)

    def differ_by_context(self) -> bool:
        """Whether it is their contexts that tell many of the prompts apart."""
        return len(np.unique(self.keys)) - len(np.unique(self._requests)) >= INSTRUCTION_CONTEXTS - 1

    def are_openings(self) -> Array:
        """Flag the rows whose prompt is how another row's conversation begins."""
        flags: Array = np.isin(self.keys, self._openings)
        return flags

    def are_among(self, trained: Array) -> Array:
        """Flag the rows whose prompt has been trained on, by the keys that such training left."""
        other_keys = np.where(self._is_instruction, self._requests, self._requests ^ _IN_PART)
        flags: Array = np.isin(self.keys, trained) | np.isin(other_keys, trained)
        return flags


def _are_instructions(requests: Array, in_context: Array) -> Array:
    """Flag the rows whose request does not tell them apart."""
    _, distinct_rows = np.unique(in_context, return_index=True)
    distinct, contexts = np.unique(requests[distinct_rows], return_counts=True)
    is_common = (contexts >= INSTRUCTION_CONTEXTS) & (contexts > INSTRUCTION_SHARE * len(distinct_rows))
    return np.isin(requests, distinct[is_common | (distinct == _NO_REQUEST) | (len(distinct) == 1)])
