"""Read a row as a prompt, its answers, and the pairs among those."""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from itertools import combinations

from litpolicy.datamodules.readers.records import structured
from litpolicy.datamodules.text.messages import is_conversation, message, text_of
from litpolicy.datamodules.text.shapes import ROLES, SHAPES, RowReader, holds_turns, last_turn_only
from litpolicy.errors import listing, require
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Json, Messages

from .implicit import Opening, shared_opening
from .ratings import PAIR_ROLES, Rated, listed_answers, number_in, numbered_columns, ratings_by_winner

NO_PAIR = Remark(
    "they have no pair of answers",
    "A row needs chosen and rejected, or several rated answers. data.columns names other columns for those.",
)
TIED = Remark("their answers are rated the same")
IDENTICAL = Remark("their answers are identical")
_MISSING = Remark("an answer of their pair is missing or empty")
_UNRATED = Remark("their answers have no rating", "data.columns.rating or data.columns.winner names its column.")
_OTHER_PROMPTS = Remark("their answers follow different prompts")
_BAD_MARGIN = Remark("their margin is not a number", "If it means something else, list its column in data.ignore.")
_EMPTY_ANSWER = Remark("they are empty, and so in no pair", unit="answer")
_UNRATED_ANSWER = Remark("they have no rating, and so are in no pair", unit="answer")
_OVERRULED = Remark("their rejected answer is rated above the chosen one, which still counts as the better")
_ANSWER = " answer"  # where the reader puts one answer after another. No column's key has a space.


class PairReader(RowReader):
    """Reads `chosen` and `rejected`, two numbered answers and a winner, or a list of rated answers.

    Attributes:
        problem: Why the row has no pair, once it is read.
        remarks: What else the account of the input is to count.
        opening: The prompt, where it had to be found as the common start of plain texts.
    """

    def __init__(self, row: Json, mapping: dict[str, str], ignored: Collection[str] = ()) -> None:
        super().__init__(row, mapping, ignored)
        self.problem: Remark | None = None
        self.remarks: list[Remark] = []
        self.opening: Opening | None = None
        free = [name for name, cell in self._cells.items() if cell is not None and name not in self._columns.values()]
        for role, names in PAIR_ROLES.items():
            found = next((name for name in names if name in free), None)
            if found is not None:
                self._columns.setdefault(role, found)
        self._numbered = numbered_columns(list(self._cells))

    @property
    def is_one_rated_answer(self) -> bool:
        """Whether the row has a single answer with a rating, to be compared with other rows' answers."""
        ratings = [self.peek(role) for role in ("rating", "rank") if self.peek(role) is not None]
        has_several = self._has_sides() or self._numbered or self.peek("answers") is not None
        return bool(ratings) and not has_several and not isinstance(structured(ratings[0]), list)

    def column_of(self, role: str) -> str | None:
        """Return the key of the column that has a role."""
        return self._columns.get(role)

    def comparison(self, system_prompt: str | None) -> Example | None:
        """Read the row. One without a pair gets a `problem`, but keeps any answers that it has, for `predict`."""
        rated = self._rated()
        if rated is None:
            self.problem = NO_PAIR
            return self._single(system_prompt)
        has_sides = self._has_sides()
        given = [index for index, answer in enumerate(rated) if not _is_blank(answer.cell)]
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
        names = [*ROLES["chosen"], *ROLES["rejected"], *(self._columns.get(role) for role in ("chosen", "rejected"))]
        return any(name in self._cells for name in names)

    def _rated(self) -> list[Rated] | None:
        """List the answers in the row's order. Returns None for a row that is in no layout of pairs."""
        if self._has_sides():
            return self._sides()
        if self._numbered:
            self.read.update(self._numbered.values())
            self._columns.update({f"answer {ending}": name for ending, name in self._numbered.items()})
            ratings = ratings_by_winner(self.cell("winner"), list(self._numbered))
            return list(map(Rated, (self._cells[name] for name in self._numbered.values()), ratings))
        has_ratings = any(isinstance(structured(self.peek(role)), list) for role in ("rating", "rank"))
        if self.peek("answers") is not None:
            return listed_answers(self.cell("answers"), self.cell, self._mapping)
        if has_ratings and self.peek("completion") is not None:
            return listed_answers(self.cell("completion"), self.cell, self._mapping)
        return None

    def _sides(self) -> list[Rated]:
        chosen, rejected = (number_in(self.cell(role)) for role in ("chosen_rating", "rejected_rating"))
        if chosen < rejected:
            self.remarks.append(_OVERRULED)
        return [Rated(self.cell("chosen"), float(chosen != rejected)), Rated(self.cell("rejected"), 0.0)]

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
        if _is_blank(cell):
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
        sides = []
        for cell in cells:
            self._cells[_ANSWER] = cell
            sides.append(self.example(system_prompt))
        first = replace(sides[0], learn_prompt_turns=False)
        if not isinstance(first.prompt, list):
            return replace(first, answers=[side.completion or "" for side in sides])
        return self._forked(first, [[*_turns(side.prompt), *_turns(side.completion)] for side in sides])

    def _find_the_prompt(self) -> None:
        """Leave only roles that belong to the prompt. Some files repeat the chosen answer in other columns."""
        self.cell("completion")
        for role in ("completion", "text"):
            self._columns.pop(role, None)
        if self.peek("messages"):
            self.cell("prompt")
            turns = self._turns.read(self.cell("messages"))
            self._cells[self._columns["messages"]] = turns[:-1] if turns[-1]["role"] == "assistant" else turns
        if not set(self._columns) & set(SHAPES):
            name = next((name for name in ("question", "input") if self._cells.get(name)), None)
            if name is not None:
                self._columns = {role: other for role, other in self._columns.items() if other != name}
                self._columns["instruction"] = name

    def _without_opening(self, texts: list[str]) -> list[object]:
        """Make the common start of whole exchanges the prompt, and return the rest of each."""
        self.opening = shared_opening(texts)
        require(
            self.opening.is_marked or not self._has_other_text(),
            f"no column is known to hold the prompt. It has: {listing(self._row)}. Name it, as in "
            "--data.columns.instruction NAME, or list the others in data.ignore.",
        )
        self._columns["prompt"] = "prompt"
        self._cells["prompt"] = self.opening.text
        return [text[len(self.opening.text) :] for text in texts]

    def _answered(self, prompt: Messages, completion: object) -> Example:
        """Read an answer. A whole exchange stands for the prompt, even if that column words it otherwise."""
        example = super()._answered(prompt, completion)
        turns = _turns(example.completion)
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


def _turns(text: str | Messages | None) -> Messages:
    return text if isinstance(text, list) else []


def _is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell or cell in ([], {})  # pandas writes an empty cell as NaN


def _is_empty(answer: str | Messages) -> bool:
    if isinstance(answer, str):
        return not answer.strip()
    return not answer or not (answer[-1]["content"].strip() or answer[-1].get("tool_calls"))


def _stripped(answer: str | Messages) -> str:
    if isinstance(answer, str):
        return answer.strip()
    return json.dumps([{**turn, "content": turn["content"].strip()} for turn in answer], sort_keys=True, default=str)
