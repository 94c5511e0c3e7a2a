"""The layouts of common tools and data sets, each as the `data.columns` and `data.winner_values` that read it."""

from collections.abc import Collection
from typing import NamedTuple

from litpolicy.data.readers.files import column_key
from litpolicy.data.text.layouts.dotted import ABSENT, follow
from litpolicy.data.text.layouts.shapes import ROLES, SHAPES
from litpolicy.data.text.layouts.survey import is_blank
from litpolicy.data.text.pairs.ratings import PAIR_ROLES
from litpolicy.data.text.pairs.winners import WinnerValue
from litpolicy.data.text.stored import ONLY_PROMPTS, Reading
from litpolicy.runtime.types import Json

ANSWER_ROLES = ("completion", "chosen", "rejected", *(role for role in PAIR_ROLES if role != "margin"))


class NamedLayout(NamedTuple):
    """A layout that is recognised by the names of its columns."""

    columns: set[str]
    roles: dict[str, str]
    winner_values: list[WinnerValue] | None = None
    unless: tuple[str, ...] = ROLES["chosen"]  # columns or paths, of which a filled one rules it out
    is_for_pairs: bool = False  # whether the row is complete without it, except as a pair


def _decided(first: str, second: str, winner: str, **prompt: str) -> dict[str, str]:
    return {**prompt, "chosen": first, "rejected": second, "winner": winner}


LAYOUTS = {
    "OpenAI's preferences": NamedLayout(
        {"preferred_output", "non_preferred_output"},
        {
            "messages": "input.messages",
            "tools": "input.tools",
            "chosen": "preferred_output",
            "rejected": "non_preferred_output",
        },
    ),
    "ms-swift": NamedLayout(
        {"messages", "rejected_response"},
        {"messages": "messages", "chosen": "messages", "rejected": "rejected_response"},
        unless=(*ROLES["chosen"], "response"),
        is_for_pairs=True,
    ),
    "ms-swift, with whole exchanges": NamedLayout(
        {"messages", "rejected_messages"},
        {"messages": "messages", "chosen": "messages", "rejected": "rejected_messages"},
        is_for_pairs=True,
    ),
    "ms-swift, with a response": NamedLayout(
        {"response", "rejected_response"}, {"chosen": "response", "rejected": "rejected_response"}, is_for_pairs=True
    ),
    "Chatbot Arena, with a column for each winner": NamedLayout(
        {"response_a", "response_b", "winner_model_a", "winner_model_b"},
        {
            "chosen": "response_a",
            "rejected": "response_b",
            "chosen_rating": "winner_model_a",
            "rejected_rating": "winner_model_b",
        },
        unless=(*ROLES["chosen"], "winner"),
    ),
    "SHP": NamedLayout(
        {"history", "human_ref_a", "human_ref_b", "labels"},
        _decided("human_ref_A", "human_ref_B", "labels", instruction="history"),
        [1, 0],
    ),
    "HelpSteer2": NamedLayout(
        {"response_1", "response_2", "preference_strength", "preference_statement"},
        _decided("response_1", "response_2", "preference_strength"),
        [-3, 3],
    ),
    "HelpSteer3": NamedLayout(
        {"context", "response1", "response2", "overall_preference"},
        _decided("response1", "response2", "overall_preference", messages="context"),
        [-3, 3],
    ),
    "Self-Instruct": NamedLayout(
        {"instruction", "instances"},
        {"input": "instances.0.input", "completion": "instances.0.output"},
        unless=("instances.1",),
    ),
    "verl": NamedLayout(
        {"reward_model"}, {"answer": "reward_model.ground_truth"}, unless=("answer", "final_answer", "solution")
    ),
    "verl, flattened": NamedLayout(
        {"reward_model_ground_truth"},
        {"answer": "reward_model.ground_truth"},
        unless=("answer", "final_answer", "solution"),
    ),
}


def with_named_layout(
    row: Json, reading: Reading, given: dict[str, str], ignored: Collection[str]
) -> tuple[dict[str, str], list[WinnerValue] | None]:
    """Add the roles of a row's layout to those that the user has mapped. Also returns its `winner_values`."""
    left_out = set(map(column_key, ignored))
    names = set(map(column_key, row)) - left_out
    for layout in LAYOUTS.values():
        if layout.columns <= names and not any(_is_filled(row, name) for name in layout.unless):
            roles = _applying_roles(layout, reading, given)
            roles = {
                role: name
                for role, name in roles.items()
                if column_key(name) not in left_out and ("." not in name or follow(row, name) is not ABSENT)
            }
            return roles | given, layout.winner_values if "winner" in roles else None
    return given, None


def _applying_roles(layout: NamedLayout, reading: Reading, given: dict[str, str]) -> dict[str, str]:
    """Leave out the prompt's roles, or the answers', where the user has mapped any of those otherwise."""
    if layout.is_for_pairs and reading in ("rows", *ONLY_PROMPTS):
        return {}
    changed = {role for role, name in given.items() if column_key(name) != column_key(layout.roles.get(role, ""))}
    left_out = [*SHAPES, "input"] if changed.intersection(SHAPES) else []
    is_undecided = reading in ONLY_PROMPTS and layout.roles.keys() & PAIR_ROLES.keys()  # `chosen` may be the worse
    if is_undecided or changed.intersection(ANSWER_ROLES):
        left_out += ANSWER_ROLES
    return {role: name for role, name in layout.roles.items() if role not in left_out}


def _is_filled(row: Json, path: str) -> bool:
    cell = follow(row, path)
    return cell is not ABSENT and not is_blank(cell)
