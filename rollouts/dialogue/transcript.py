"""Join an episode's turns into one answer: its text for people, and its sequences for training."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from litpolicy.lm.packing import Tokens, joined_turns, shared_length
from litpolicy.lm.pictures.picture import defused, without_marks
from litpolicy.lm.sampling.requests import Answer, Trajectory
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.runtime.types import Messages

from .replies import Reply


@dataclass
class Turn:
    """One turn of the model's, and what came of it."""

    prompt: list[int]
    answer: Answer
    reply: Reply
    reward: float = 0.0
    observations: Messages = field(default_factory=list)  # those that the model was then shown


def whole_answer(turns: Sequence[Turn], episode: Trajectory, tokeniser: Tokeniser, *, is_chat: bool) -> Answer:
    """Make the answer of an episode. Its final answer is its last turn's, unless that is a call."""
    last_sequence = episode.sequences[-1].ids
    is_answered = bool(turns) and not turns[-1].reply.calls and turns[-1].reply.error is None
    final_answer = turns[-1].answer.final_answer if is_answered else ""
    reasoning = "\n\n".join(turn.answer.reasoning for turn in turns if turn.answer.reasoning)
    return Answer(
        text="".join(_text(turn, is_chat=is_chat) for turn in turns),
        plain_text=final_answer,
        stopped=episode.ending != "context" and all(turn.answer.stopped for turn in turns),
        ids=tokeniser.stock_ids(last_sequence[shared_length(episode.prompt, last_sequence) :].tolist()),
        log_probs=[value for turn in turns for value in turn.answer.log_probs],
        entropy=sum(turn.answer.entropy for turn in turns),
        parts=(reasoning, final_answer),
        episode=episode,
        update=turns[0].answer.update if turns else 0,
    )


def sequences_of(turns: Sequence[Turn]) -> list[Tokens]:
    """Lay each turn after the very tokens that it was sampled from."""
    return joined_turns(Tokens.of(turn.prompt, turn.answer.ids) for turn in turns)


def messages_of(turns: Sequence[Turn]) -> Messages:
    """List the model's messages and their observations, which have the marks of their pictures."""
    return [message for turn in turns for message in (turn.reply.message, *turn.observations)]


def marked_text(turns: Sequence[Turn]) -> str:
    """Write an episode that follows a string prompt, with the marks of its pictures."""
    return "".join(defused(turn.answer.text) + "".join(seen["content"] for seen in turn.observations) for turn in turns)


def _text(turn: Turn, *, is_chat: bool) -> str:
    """Write a turn and its observations. In a chat, each change of speaker gets a line."""
    if not is_chat:
        return turn.answer.text + "".join(without_marks(message["content"]) for message in turn.observations)
    lines = [turn.answer.text]
    for message in turn.observations:
        speaker = f"tool {message['name']}" if message["role"] == "tool" else message["role"]
        lines += [f"[{speaker}]", without_marks(message["content"])]
    return "\n".join([*lines, "[assistant]\n"] if turn.observations else lines)
