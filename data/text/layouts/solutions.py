"""End a prompt where the model is to take over, so that it shows nothing of a recorded solution."""

import re
from dataclasses import replace

from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Messages

from .shapes import turns_of

_RESULT = re.compile(r"\s*(?:<(?:tool|function)_(?:response|result|output)s?>|observation:|function response:)", re.I)
_CUT = Remark("their prompt is cut before the answers, calls or results that follow the user's last turn")
_SHOWS_RESULTS = Remark("their prompt holds tool calls and results that follow the user's last turn")


def without_solution(example: Example, *, has_tools: bool, is_prompt_only: bool) -> tuple[Example, list[Remark]]:
    """Move the assistant's last turns from a prompt to its completion, and say what was found.

    Args:
        example: A row, whose prompt may be a chat.
        has_tools: Whether the model makes its own calls. One that cannot needs the results in its prompt.
        is_prompt_only: Whether the row gives just a `prompt`, which may be meant to start in the midst of an episode.
    """
    prompt = turns_of(example.prompt)
    start = _start_of_solution(prompt)
    end = len(prompt)
    while end > start and prompt[end - 1]["role"] == "assistant":
        end -= 1
    if has_tools and not (is_prompt_only and end == len(prompt)):
        end = start
    remarks = [_SHOWS_RESULTS] if end > start else []
    if end == len(prompt):
        return example, remarks
    completion = prompt[end:] + turns_of(example.completion)
    return replace(example, prompt=prompt[:end], completion=completion), [*remarks, _CUT]


def _start_of_solution(messages: Messages) -> int:
    """Find the assistant's first turn after the user's last. Some layouts give a tool's result the user's role."""
    start = len(messages)
    for place in range(len(messages) - 1, 0, -1):
        turn = messages[place]
        is_result = messages[place - 1]["role"] != "system" and _RESULT.match(turn["content"])
        if turn["role"] == "user" and not is_result:
            break
        if turn["role"] == "assistant":
            start = place
    return start
