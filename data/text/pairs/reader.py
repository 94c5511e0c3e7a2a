"""Read a row as a prompt, its answers, and the pairs among those."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from litpolicy.data.readers.files import column_key
from litpolicy.data.readers.records import structured
from litpolicy.data.roles import ColumnError, RoleFinder
from litpolicy.data.text.layouts.dotted import ABSENT, fields_within, follow
from litpolicy.data.text.layouts.marks import is_good
from litpolicy.data.text.layouts.messages import is_conversation, message, text_of
from litpolicy.data.text.layouts.pictures import PLACEHOLDER
from litpolicy.data.text.layouts.shapes import ROLES, SHAPES, RowReader, holds_turns, last_turn_only, turns_of
from litpolicy.data.text.layouts.survey import Survey, is_blank
from litpolicy.data.text.layouts.wrapped import parsed
from litpolicy.errors import brief
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json, Messages

from .implicit import Opening, shared_opening
from .ratings import PAIR_ROLES, Rated, listed_answers, number_in
from .winners import (
    TIE,
    Side,
    WinnerValue,
    count_numbers,
    is_beyond,
    is_no_winner,
    may_name_a_winner,
    named_sides,
    numbered_sides,
    preference_by_name,
    preference_by_values,
)

NO_PAIR = Remark(
    "they have no pair of answers",
    "A row needs chosen and rejected, or several rated answers. data.columns names other columns for those. For "
    "single answers with a label, such as a thumbs up or down, use KTO: --config kto.yaml.",
)
TIED = Remark("their answers are rated the same", "If a winner of 0 is no tie, set data.winner_values.")
IDENTICAL = Remark("their answers are identical")
_MISSING = Remark("an answer of their pair is missing or empty")
_UNRATED = Remark("their answers have no rating", "data.columns.rating or data.columns.winner names its column.")
_OTHER_PROMPTS = Remark("their answers follow different prompts")
_BAD_MARGIN = Remark("their margin is not a number", "If it means something else, list its column in data.ignore.")
_EMPTY_ANSWER = Remark("they are empty, and so in no pair", unit="answer")
_UNRATED_ANSWER = Remark("they have no rating, and so are in no pair", unit="answer")
_OVERRULED = Remark("their rejected answer is rated above the chosen one, which still counts as the better")
_BEYOND = Remark(
    "their winner lies outside data.winner_values, and counts for the nearer value", "A third value there names a tie."
)
_TIE_COLUMNS = ("tie", "is_tie", "winner_tie")
_ANSWER = " answer"  # where the reader puts one answer after another. No column's key has a space.


class PairReader(RowReader):
    """Reads `chosen` and `rejected`, two numbered answers and a winner, or a list of rated answers.

    Attributes:
        opening: The prompt, where it had to be found as the common start of plain texts.
    """

    def __init__(
        self,
        row: Json,
        mapping: dict[str, str],
        ignored: Collection[str] = (),
        survey: Survey | None = None,
        winner_values: Sequence[WinnerValue] | None = None,
    ) -> None:
        super().__init__(row, mapping, ignored, survey)
        self._winner_values = winner_values
        self._used_in_answers: set[str] = set()  # the mapped roles that a list of answers has used
        self.opening: Opening | None = None
        free = [name for name in self._filled_columns() if name not in self._columns.values()]
        self._columns = RoleFinder(PAIR_ROLES).find(free) | self._columns
        self._numbered = numbered_sides(self._cells)

    @property
    def has_two_answers(self) -> bool:
        """Whether the row has `chosen` and `rejected`, or two numbered answers."""
        return self._has_sides() or bool(self._numbered)

    @property
    def has_listed_answers(self) -> bool:
        """Whether the row has a list of answers, or of their ratings."""
        ratings = (parsed(self.peek(role)) for role in ("rating", "rank"))
        return self.peek("answers") is not None or any(isinstance(rating, list) for rating in ratings)

    @property
    def is_one_rated_answer(self) -> bool:
        """Whether the row has a single answer with a rating, to be compared with other rows' answers."""
        is_rated = any(self.peek(role) is not None for role in ("rating", "rank"))
        return is_rated and not self.has_two_answers and not self.has_listed_answers

    def used_roles(self) -> set[str]:
        """Add the roles that name a field of each answer."""
        return super().used_roles() | self._used_in_answers

    def is_judged(self) -> bool:
        """Whether the user has named a column that says which of two answers is the better."""
        if self._has_sides():
            self._require_no_other_winner()
            return self._has_a_named_winner() or {"chosen_rating", "rejected_rating"} <= set(self._mapping)
        return bool(self._numbered) and self._has_a_named_winner()

    def comparison(self, system_prompt: str | None) -> Example | None:
        """Read the row. One without a pair gets a `problem`, but keeps any answers that it has, for `predict`."""
        self._unwrap_roles()
        rated = self._rated()
        if rated is None:
            self.problem = NO_PAIR
            return self._single(system_prompt)
        has_sides = self._has_sides() and not self._has_a_named_winner()
        given = [index for index, answer in enumerate(rated) if not is_blank(answer.cell)]
        if not given:
            self.problem = _MISSING
            return None
        example = self._with_answers([rated[index].cell for index in given], system_prompt)
        found = dict(zip(given, example.answers, strict=False))
        usable = [index for index, answer in found.items() if not _is_empty(answer)]
        answers = [found[index] if index in usable else "" for index in range(len(rated))]
        example = replace(example, answers=answers, has_sides=has_sides)
        if len(usable) < 2:
            self.problem = self.problem or (_MISSING if len(rated) > 1 else NO_PAIR)
            return example
        self.remarks += [_EMPTY_ANSWER] * (len(rated) - len(usable))
        pairs = self._pairs({index: rated[index].rating for index in usable}, example)
        best = max(usable, key=lambda index: sum(index == chosen for chosen, _ in pairs))
        return replace(example, completion=example.answers[best], pairs=pairs, margin=self._margin())

    # The answers

    def _has_sides(self) -> bool:
        """Whether the answers are `chosen` and `rejected`. A winner that the user names is about numbered answers."""
        if self._numbered and not {"chosen", "rejected"} & set(self._mapping) and self._has_a_named_winner():
            return False
        names = [*ROLES["chosen"], *ROLES["rejected"], *(self._columns.get(role) for role in ("chosen", "rejected"))]
        return any(name in self._cells for name in names)

    def _has_a_named_winner(self) -> bool:
        """Whether the source has a winner that `data.columns` or `data.winner_values` speaks of. A row may omit it."""
        mapped = self.mapped_column("winner")
        names = [mapped] if mapped else PAIR_ROLES["winner"] if self._winner_values else ()
        names = [name for name in names if name not in map(column_key, self.ignored)]
        return any(name in self._cells for name in names) or any(self.survey.ask(_has_any, name) for name in names)

    def _rated(self) -> list[Rated] | None:
        """List the answers in the row's order. Returns None for a row that is in no layout of pairs."""
        if self._has_sides():
            return self._sides()
        if self._numbered:
            for side in self._numbered:
                self._columns[f"answer {side.position}"] = side.column
                self._unwrap(side.column)
            preference = self._preference(self._numbered)
            first, second = (self.cell(f"answer {side.position}") for side in self._numbered)
            return [Rated(first, preference), Rated(second, -preference)]
        if self.peek("answers") is not None:
            return self._listed("answers")
        if self.has_listed_answers and self.peek("completion") is not None:
            return self._listed("completion")
        return None

    def _listed(self, role: str) -> list[Rated]:
        answers = parsed(self.cell(role))
        rated = listed_answers(answers, self.cell, self._paths)
        self._used_in_answers = {
            role
            for role in self._paths.keys() & {"completion", "rating", "rank"}
            if any(isinstance(answer, dict) and follow(answer, self._paths[role]) is not ABSENT for answer in answers)
        }
        self.cell("completion")  # where rows of one answer were joined, the list is made of it
        return [Rated(self._messages_within(answer.cell), answer.rating) for answer in rated]

    def _sides(self) -> list[Rated]:
        """Rate `chosen` and `rejected`. Where they only number the answers, a winner or their ratings decide."""
        self._require_no_other_winner()
        cells = self.cell("chosen"), self.cell("rejected")
        sides = self._named_sides()
        if self._has_a_named_winner():
            preference = self._preference(sides)
            return list(map(Rated, cells, (preference, -preference)))
        chosen, rejected = (number_in(self.cell(role)) for role in ("chosen_rating", "rejected_rating"))
        if sides[0].position and "chosen_rating" in self._mapping:
            return list(map(Rated, cells, (TIE, TIE) if self._is_marked_as_tie() else (chosen, rejected)))
        if chosen < rejected:
            self.remarks.append(_OVERRULED)
        return list(map(Rated, cells, (float(chosen != rejected), 0.0)))

    def _named_sides(self) -> list[Side]:
        return named_sides(*(self._columns.get(role, role) for role in ("chosen", "rejected")))

    def _require_no_other_winner(self) -> None:
        """Refuse to take reply_a as always the better answer, while another column seems to say which is."""
        first, second = self._named_sides()
        if first.position is None or self._has_a_named_winner() or "chosen_rating" in self._mapping:
            return
        mapped = set(map(column_key, self._mapping.values()))
        for name, cell in self._cells.items():
            is_nested = isinstance(parsed(cell), dict | list)
            if name in mapped or not (is_nested or may_name_a_winner(name)):
                continue
            for path in (name + within for within in self.survey.ask(_varying_paths, name)):
                if may_name_a_winner(path):
                    raise ColumnError(
                        f"'{brief(path, 50)}' may say whether {brief(first.column, 30)} or {brief(second.column, 30)} "
                        f"is better. If the first always is, list {brief(name, 30)} in data.ignore.",
                        "Otherwise name it in data.columns.winner.",
                    )

    def _is_marked_as_tie(self) -> bool:
        ties = [name for name in _TIE_COLUMNS if name in self.other_cells()]
        self.read.update(ties)
        return any(is_good(self._cells[name]) for name in ties)

    def _preference(self, sides: list[Side]) -> float:
        """Read the winner as 1 for the first answer, -1 for the second, 0 for a tie and NaN for none."""
        winner = self.cell("winner")
        if self._is_marked_as_tie():
            return TIE
        if is_blank(winner) or is_no_winner(winner):
            return math.nan
        if not self._winner_values:
            return preference_by_name(
                winner, sides, lambda: self.survey.ask(count_numbers, self._columns["winner"], None)
            )
        self.remarks += [_BEYOND] if is_beyond(winner, self._winner_values) else []
        return preference_by_values(winner, self._winner_values)

    def _pairs(self, ratings: dict[int, float], example: Example) -> list[list[int]]:
        """Pair each answer with every worse one."""
        known = [index for index, rating in ratings.items() if not math.isnan(rating)]
        texts = {index: _stripped(example.answers[index]) for index in known}
        pairs = []
        left_out = []
        for first, second in combinations(known, 2):
            if texts[first] == texts[second]:
                left_out.append(IDENTICAL)
            elif ratings[first] == ratings[second]:
                left_out.append(TIED)
            else:
                pairs.append([first, second] if ratings[first] > ratings[second] else [second, first])
        if not pairs:
            self.problem = self.problem or (left_out[0] if left_out else _UNRATED)
        self.remarks += [_UNRATED_ANSWER] * (len(ratings) - len(known))
        self.remarks += [remark._replace(unit="pair") for remark in left_out]
        return pairs

    def _margin(self) -> float:
        cell = self.cell("margin")
        if is_blank(cell):
            return 0.0
        margin = number_in(cell)
        if not abs(margin) < 1e6:
            self.problem = self.problem or _BAD_MARGIN
            return 0.0
        return margin

    # The prompt

    def _single(self, system_prompt: str | None) -> Example:
        """Read a row in any other shape, with its completion as the only answer."""
        example = self.example(system_prompt)
        return replace(example, answers=[example.completion] if example.completion else [])

    def _with_answers(self, cells: list[object], system_prompt: str | None) -> Example:
        self._find_the_prompt()
        if self.peek("messages"):  # a table has the answer's turn as JSON text
            cells = [structured(cell) if is_conversation(structured(cell)) else cell for cell in cells]
        if not set(self._columns) & set(SHAPES) and not any(map(holds_turns, cells)):
            cells = self._without_opening([text_of(cell, "an answer") for cell in cells])
        elif any(map(holds_turns, cells)):
            cells = [
                cell if holds_turns(cell) else [message("assistant", text_of(cell, "an answer"))] for cell in cells
            ]
        self._columns["chosen"] = _ANSWER
        self._as_written[_ANSWER] = None  # the answers are unwrapped already
        sides = []
        for cell in cells:
            self._cells[_ANSWER] = cell
            sides.append(self.example(system_prompt))
        first = replace(sides[0], learn_prompt_turns=False)
        if not isinstance(first.prompt, list):
            return replace(first, answers=[side.completion or "" for side in sides])
        return self._forked(first, [[*turns_of(side.prompt), *turns_of(side.completion)] for side in sides])

    def _find_the_prompt(self) -> None:
        """Leave only roles that belong to the prompt. Some files repeat the chosen answer in other columns."""
        repeated = ["completion", "prompt"] if self.peek("messages") else ["completion"]
        self.read.update(
            self._columns[role] for role in repeated if role in self._columns.keys() - self._mapping.keys()
        )
        for role in ("completion", "text"):
            self._columns.pop(role, None)
        if self.peek("messages"):
            turns = self._turns.read(self.cell("messages"))
            self._cells[self._columns["messages"]] = turns[:-1] if turns[-1]["role"] == "assistant" else turns
        if not set(self._columns) & set(SHAPES):
            name = next((name for name in ("question", "input") if self._cells.get(name)), None)
            if name is not None:
                self._columns = {role: other for role, other in self._columns.items() if other != name}
                self._columns["instruction"] = name

    def _without_opening(self, texts: list[str]) -> list[object]:
        """Make the common start of whole exchanges the prompt, and return the rest of each."""
        opening = shared_opening(texts)
        if not opening.is_marked and self._has_other_text():
            raise ColumnError(
                "no column is known to hold the prompt.",
                "Name it, as in --data.columns.instruction NAME, or list the others in data.ignore.",
            )
        if opening.is_marked or PLACEHOLDER in opening.text or not self.pictures.listed:
            self.opening = opening
        prompt = self.opening.text if self.opening else ""  # the texts answer the pictures alone
        self._columns["prompt"] = "prompt"
        self._cells["prompt"] = self._as_written["prompt"] = prompt
        return [text[len(prompt) :] for text in texts]

    def _reads_strings_as_chats(self) -> bool:
        """Keep the start of a transcript as the text that it is."""
        return self.opening is None and super()._reads_strings_as_chats()

    def _answered(self, prompt: Messages, completion: object) -> Example:
        """Read an answer. A whole exchange stands for the prompt, even if that column words it otherwise."""
        example = super()._answered(prompt, completion)
        turns = turns_of(example.completion)
        is_whole = bool(turns) and turns[0]["role"] in ("system", "user") and prompt[-1]["role"] == "user"
        return last_turn_only(turns) if is_whole else example

    def _forked(self, first: Example, exchanges: list[Messages]) -> Example:
        """Make the turns that all exchanges share the prompt. They must part at a turn of the assistant's."""
        shared = 0
        while all(len(turns) > shared + 1 and turns[shared] == exchanges[0][shared] for turns in exchanges):
            shared += 1
        answers = [turns[shared:] for turns in exchanges]
        if len(exchanges) == 1:
            return replace(first, answers=[first.completion or []])
        if any(turns[-1]["role"] != "assistant" for turns in answers):
            self.problem = _MISSING
        elif any(turns[0]["role"] != "assistant" for turns in answers):
            self.problem = _OTHER_PROMPTS
        if self.problem is not None:
            return replace(first, answers=[])
        return replace(first, prompt=exchanges[0][:shared], answers=[*answers])


def _has_any(cells: Iterable[object]) -> bool:
    return any(True for _ in cells)


def _varying_paths(cells: Iterable[object]) -> list[str]:
    """List the ends of the paths into a column that lead to several values. That of the column itself is empty."""
    return [path for path, values in fields_within("", cells).items() if len(set(map(str, values))) > 1]


def _is_empty(answer: str | Messages) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    return not answer or not (answer[-1]["content"].strip() or answer[-1].get("tool_calls"))


def _stripped(answer: str | Messages) -> str:
    if isinstance(answer, str):
        return answer.strip()
    return json.dumps([{**turn, "content": turn["content"].strip()} for turn in answer], sort_keys=True, default=str)
