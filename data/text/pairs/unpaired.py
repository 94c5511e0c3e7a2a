"""Tokenise answers that are each desirable or undesirable: a row's labelled answer, or those of its pairs."""

import json
from dataclasses import dataclass, replace

from litpolicy.data.text.encoders import IN_THE_PROMPT, Demonstrations
from litpolicy.data.text.tokens import Encoded, LengthLimit, Pair
from litpolicy.lm.packing import Tokens
from litpolicy.lm.tokenising import Example, Tokeniser
from litpolicy.runtime.messages import Remark
from litpolicy.runtime.types import Messages

from .encoder import NO_MARGIN

_NO_PROMPT = Remark("they are plain text, without a prompt and an answer to it")
_IN_BETWEEN = Remark("they are neither the best nor the worst answer to their prompt", unit="answer")


@dataclass(frozen=True)
class LabelledAnswers:
    """Makes each answer a pair with only one side: the chosen if it is desirable. No answer is ever cut."""

    tokeniser: Tokeniser
    max_positions: int | None
    title = "One answer, with what its label judges between >>> and <<<"

    @property
    def key(self) -> object:
        """Changes whenever the result of `encode` might."""
        return "labelled", self.tokeniser.fingerprint

    def encode(self, example: Example, limit: LengthLimit) -> Encoded:
        """Tokenise a row. If one of its answers cannot be used, none is."""
        if example.prompt is None:
            return Encoded(problem=_NO_PROMPT)
        encoder = Demonstrations(self.tokeniser, self.max_positions)
        labelled = labelled_answers(example)
        sequences: list[Tokens] = []
        pairs = []
        remarks = [NO_MARGIN] if example.margin else []
        unread = []
        for answer, is_desirable in labelled:
            alone = replace(example, completion=answer, is_bad=False, learn_prompt_turns=False)
            encoded = encoder.encode(alone, replace(limit, cut=False))
            if encoded.problem:
                return Encoded(problem=encoded.problem)
            places = list(range(len(sequences), len(sequences) + len(encoded.sequences)))
            pairs.append(Pair(places, []) if is_desirable else Pair([], places))
            sequences += encoded.sequences
            remarks += [remark for remark in encoded.remarks if remark != IN_THE_PROMPT]
            unread += encoded.unread
        in_between = len({index for pair in example.pairs for index in pair}) - len(labelled)
        remarks = [*dict.fromkeys(remarks), *[_IN_BETWEEN] * in_between]
        return Encoded(sequences, None, json.dumps(pairs), remarks, list(dict.fromkeys(unread)), pairs)


def labelled_answers(example: Example) -> list[tuple[str | Messages | None, bool]]:
    """List a row's answers, each with whether it is desirable. Among several, the best are and the worst are not."""
    if not example.pairs:
        return [(example.completion, not example.is_bad)]
    better, worse = map(set, zip(*example.pairs, strict=True))
    return [(example.answers[index], index in better) for index in sorted(better ^ worse)]
