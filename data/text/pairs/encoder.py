"""Tokenise the answers of a row, and keep the pairs whose two answers can be used."""

import json
from dataclasses import dataclass, replace

from litpolicy.data.text.encoders import IN_THE_PROMPT, LONGER, Demonstrations, left_out
from litpolicy.data.text.tokens import Encoded, LengthLimit, Pair
from litpolicy.lm.hub.reward_format import RewardFormat
from litpolicy.lm.packing import Tokens
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Messages

from .reader import IDENTICAL, NO_PAIR

NO_MARGIN = Remark("their margin has no effect, since only a reward model uses one")


@dataclass(frozen=True)
class Pairs:
    """Tokenises each answer as a demonstration, or in a reward model's format. No answer is ever cut."""

    tokeniser: Tokeniser
    max_positions: int | None
    reward_format: RewardFormat | None = None

    @property
    def title(self) -> str:
        """What the sequence that is shown before training is called."""
        if self.reward_format is None:
            return "One answer, with what is compared between >>> and <<<"
        return "One answer, which is scored at its last token"

    @property
    def key(self) -> object:
        """Changes whenever the result of `encode` might."""
        return "pairs", self.tokeniser.fingerprint, self.max_positions, self.reward_format

    def encode(self, example: Example, limit: LengthLimit) -> Encoded:
        """Tokenise a row. A pair is left out if either answer is, or if the two have the same tokens."""
        if not example.pairs:
            return Encoded(problem=NO_PAIR)
        used = sorted({index for pair in example.pairs for index in pair})
        answers = {index: self._answer(replace(example, completion=example.answers[index]), limit) for index in used}
        kept = []
        problems = []
        for chosen, rejected in example.pairs:
            problem = _problem(answers[chosen], answers[rejected])
            if problem is None:
                kept.append((chosen, rejected))
            else:
                problems.append(problem)
        if not kept:
            return Encoded(problem=problems[0])

        sequences: list[Tokens] = []
        places = {}
        for index in sorted({index for pair in kept for index in pair}):
            places[index] = list(range(len(sequences), len(sequences) + len(answers[index].sequences)))
            sequences += answers[index].sequences
        pairs = [
            Pair(places[chosen], places[rejected], example.margin, _longer_wins(example, chosen, rejected))
            for chosen, rejected in kept
        ]
        remarks = [remark for answer in answers.values() for remark in answer.remarks if remark != IN_THE_PROMPT]
        remarks = [*dict.fromkeys(remarks), *(problem._replace(unit="pair") for problem in problems)]
        if example.margin and self.reward_format is None:
            remarks.append(NO_MARGIN)
        unread = [name for answer in answers.values() for name in answer.unread]
        return Encoded(sequences, None, json.dumps(pairs), remarks, list(dict.fromkeys(unread)), pairs)

    def _answer(self, example: Example, limit: LengthLimit) -> Encoded:
        if self.reward_format is None:
            return Demonstrations(self.tokeniser, self.max_positions).encode(example, replace(limit, cut=False))
        ids = self.reward_format.ids(self.tokeniser, example)
        # The state at the last token is asked for as the predictor of one more.
        if len(ids) > limit.tokens or len(ids) == self.max_positions:
            return Encoded(problem=Remark(f"they are longer than data.max_length={limit.tokens}", LONGER))
        messages = [turn for part in (example.prompt, example.completion) if isinstance(part, list) for turn in part]
        return Encoded([Tokens.of(ids, [])], remarks=left_out(self.tokeniser, example, messages))


def _problem(chosen: Encoded, rejected: Encoded) -> Remark | None:
    if chosen.problem or rejected.problem:
        return chosen.problem or rejected.problem
    chosen_ids, rejected_ids = ([tokens.ids.tolist() for tokens in side.sequences] for side in (chosen, rejected))
    return IDENTICAL if chosen_ids == rejected_ids else None


def _longer_wins(example: Example, chosen: int, rejected: int) -> float:
    lead = _characters(example.answers[chosen]) - _characters(example.answers[rejected])
    return 0.5 if lead == 0 else float(lead > 0)


def _characters(answer: str | Messages) -> int:
    if isinstance(answer, str):
        return len(answer.strip())
    own = [turn for turn in answer if turn["role"] == "assistant"]
    calls = [call["function"] for turn in own for call in turn.get("tool_calls", ())]
    return sum(len(turn["content"].strip()) for turn in own) + sum(len(json.dumps(call)) for call in calls)
