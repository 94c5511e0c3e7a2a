"""The trader's prompt and answer, and the two checks on an answer."""

import json
import math
import re
from typing import Any

from litpolicy.tasks.rewards import completion_text

INSTRUCTION = (
    "You are a trader. Read the market state and the signals, think briefly inside <thought> tags, then give one JSON "
    "action inside <action> tags: direction (0 hold, 1 buy, 2 sell), size, stop loss sl and take profit tp."
)
DEFAULT_REASONING = "Weighing the signals against the position limit."
STATE_SIZE = 24
_ANSWER = re.compile(r"\s*<thought>(?:(?!</thought>).)*</thought>\s*<action>([^<]{1,2000})</action>\s*", re.DOTALL)


def is_number(value: Any) -> bool:
    """Whether a JSON value is a finite number."""
    return (
        isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300 and math.isfinite(value)
    )


def is_action(action: Any) -> bool:
    """Whether a JSON value is a whole action."""
    if not isinstance(action, dict):
        return False
    return all(is_number(action.get(key)) for key in ("direction", "size", "sl", "tp")) and action["direction"] in (
        0,
        1,
        2,
    )


def prompt_text(state: list[float], ta: float, fa: float, position_limit: float, decimals: int) -> str:
    """Rounded and without spaces: full-precision floats alone can fill the length limit."""
    ta, fa, position_limit, *state = (_rounded(x, decimals) for x in (ta, fa, position_limit, *state))
    return _compact({"state": state, "signals": {"ta": ta, "fa": fa, "position_limit": position_limit}})


def answer_text(reasoning: str | None, action: dict[str, float]) -> str:
    """A thought, then the action. Its numbers keep four significant digits, since a stop loss can be tiny."""
    numbers = {key: float(f"{action[key]:.4g}") for key in ("size", "sl", "tp")}
    thought = re.sub("</?(thought|action)>", "", reasoning or "").strip() or DEFAULT_REASONING
    decision = _compact({"direction": int(action["direction"]), **numbers})
    return f"<thought>\n{thought}\n</thought>\n<action>\n{decision}\n</action>"


def parse_answer(text: str) -> dict[str, float] | None:
    """The action of a well-formed answer."""
    found = _ANSWER.fullmatch(text)
    try:
        action = json.loads(found[1]) if found else None
    except (ValueError, RecursionError):
        return None
    return action if is_action(action) else None


def parses(completions: list[Any], **columns: Any) -> list[float]:
    """A reward: 1 for a well-formed answer."""
    return [float(parse_answer(completion_text(completion)) is not None) for completion in completions]


def right_direction(completions: list[Any], direction: list[int], **columns: Any) -> list[float]:
    """A reward: 1 for a well-formed answer with the logged direction."""
    actions = [parse_answer(completion_text(completion)) for completion in completions]
    return [
        float(action is not None and action["direction"] == logged)
        for action, logged in zip(actions, direction, strict=True)
    ]


def _rounded(number: float, decimals: int) -> float:
    return round(number, decimals) + 0.0  # never -0.0


def _compact(value: dict[str, Any]) -> str:
    return json.dumps(value, separators=(",", ":"))
