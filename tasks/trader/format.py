"""The trader's prompt and answer, and the two checks on an answer."""

import json
import re
from collections.abc import Sequence
from typing import TypeGuard

from litpolicy.rollouts.rewards.signature import answer_texts
from litpolicy.runtime.types import Json

INSTRUCTION = (
    "You are a trader. Read the market state and the signals, think briefly inside <thought> tags, then give one JSON "
    "action inside <action> tags: direction (0 hold, 1 buy, 2 sell), size, stop loss sl and take profit tp."
)
DEFAULT_REASONING = "Weighing the signals against the position limit."
STATE_SIZE = 24
Action = dict[str, float]  # direction, size, sl and tp
Completion = str | list[Json]  # plain text, or messages
_ANSWER = re.compile(r"\s*<thought>(?:(?!</thought>).)*</thought>\s*<action>([^<]{1,2000})</action>\s*", re.DOTALL)


def is_number(value: object) -> bool:
    """Whether a JSON value is a finite number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def is_action(action: object) -> TypeGuard[Action]:
    """Whether a JSON value is a whole action."""
    if not isinstance(action, dict):
        return False
    has_numbers = all(is_number(action.get(key)) for key in ("direction", "size", "sl", "tp"))
    return has_numbers and action["direction"] in (0, 1, 2)


def prompt_text(state: list[float], ta: float, fa: float, position_limit: float, decimals: int) -> str:
    """Write a state and its signals as JSON, rounded and without spaces. Full precision can fill the length limit."""

    def rounded(number: float) -> float:
        return round(number, decimals) + 0.0  # never -0.0

    signals = {"ta": rounded(ta), "fa": rounded(fa), "position_limit": rounded(position_limit)}
    return _compact({"state": [rounded(number) for number in state], "signals": signals})


def answer_text(reasoning: str | None, action: Action) -> str:
    """Write a thought, then the action. Its numbers keep four significant digits, since a stop loss can be tiny."""
    numbers = {key: float(f"{action[key]:.4g}") for key in ("size", "sl", "tp")}
    thought = re.sub("</?(thought|action)>", "", reasoning or "").strip() or DEFAULT_REASONING
    decision = _compact({"direction": int(action["direction"]), **numbers})
    return f"<thought>\n{thought}\n</thought>\n<action>\n{decision}\n</action>"


def parse_answer(text: str) -> Action | None:
    """Return the action of a well-formed answer, and otherwise None."""
    found = _ANSWER.fullmatch(text)
    if found is None:
        return None
    try:
        action = json.loads(found[1])
    except (ValueError, RecursionError):
        return None
    return action if is_action(action) else None


def parses(completions: Sequence[Completion], final_answers: list[str] | None = None, **columns: object) -> list[float]:
    """Give a reward of 1 to each well-formed answer."""
    return [float(parse_answer(text) is not None) for text in answer_texts(completions, final_answers)]


def right_direction(
    completions: Sequence[Completion], direction: list[int], final_answers: list[str] | None = None, **columns: object
) -> list[float]:
    """Give a reward of 1 to each well-formed answer that has the logged direction."""
    actions = [parse_answer(text) for text in answer_texts(completions, final_answers)]
    return [
        float(action is not None and action["direction"] == logged)
        for action, logged in zip(actions, direction, strict=True)
    ]


def _compact(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"))
