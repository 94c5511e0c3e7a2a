"""`RUN/rollouts/`: one line for each answer that was sampled in training."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.rollouts.rewards.failures import broken_by
from litpolicy.rollouts.samples import Draw
from litpolicy.runtime.storage.formats import VERSIONS, finite, replacing
from litpolicy.runtime.storage.redaction import redacted
from litpolicy.runtime.types import Json

Totals = Sequence[float | None]  # what each sample of an update was ranked by
UPDATES_PER_FILE = 100
_NAME = re.compile(r"updates_(\d+)-\d+\.jsonl")


class RolloutLog:
    """Appends the samples of each update to files of `UPDATES_PER_FILE` updates.

    Args:
        updates_done: Whatever is there from later updates is removed, since a resumed run samples those again.

    Attributes:
        is_full: Whether an update did not fit within `max_bytes`. No later one is written.
    """

    def __init__(self, folder: Path, max_bytes: float, updates_done: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self.is_full = False
        for first_update, file in self._files():
            if first_update > updates_done:
                file.unlink()
        latest = self._file_of(updates_done)
        if updates_done and latest.is_file():
            _cut_after(latest, updates_done)
        self._size = sum(file.stat().st_size for _, file in self._files())

    def write(self, update: int, draws: Sequence[Draw], totals: Totals, tokeniser: Tokeniser) -> None:
        """Append an update, whole or not at all."""
        if self.is_full:
            return
        lines = [
            json.dumps(finite(redacted(line)), ensure_ascii=False) for line in _lines(update, draws, totals, tokeniser)
        ]
        content = "".join(f"{line}\n" for line in lines).encode(errors="replace")
        self.is_full = self._size + len(content) > self._max_bytes
        if not self.is_full:
            self._folder.mkdir(exist_ok=True)
            with self._file_of(update).open("ab") as file:
                self._size += file.write(content)

    def _file_of(self, update: int) -> Path:
        first = (update - 1) // UPDATES_PER_FILE * UPDATES_PER_FILE + 1
        return self._folder / f"updates_{first:06}-{first + UPDATES_PER_FILE - 1:06}.jsonl"

    def _files(self) -> list[tuple[int, Path]]:
        named = [(_NAME.fullmatch(file.name), file) for file in self._folder.glob("*.jsonl")]
        return [(int(name[1]), file) for name, file in named if name]


def _lines(update: int, draws: Sequence[Draw], totals: Totals, tokeniser: Tokeniser) -> Iterator[Json]:
    remaining = iter(totals)
    for number, draw in enumerate(draws):
        prompts = cache(tokeniser.decode_briefly)  # a group's are the same, unless an environment adds to them
        is_replaced = number + 1 < len(draws) and draws[number + 1].retry > 0
        for sample in draw.group:
            reward = sample.reward
            ranked_as = next(remaining)
            yield {
                "format_version": VERSIONS["rollouts"],
                "update": update,
                "group": number,
                "row": draw.row,
                "prompt": prompts(tuple(sample.prompt)),
                "answer": sample.answer.text,
                "reward": ranked_as if broken_by(sample.answer) else reward.total,
                **({} if ranked_as == reward.total else {"ranked_as": ranked_as}),
                **{f"reward/{name}": value for name, value in reward.parts.items()},
                **{f"extra/{name}": value for name, value in reward.extras.items()},
                **({"failure": reward.failure} if reward.failure else {}),
                **({"ungraded": sorted(reward.ungraded)} if reward.ungraded else {}),
                "tokens": sample.length,
                "stopped": sample.answer.stopped,
                "replaced": is_replaced,
                **_episode_fields(sample.answer),
            }


def _episode_fields(answer: Answer) -> Json:
    episode = answer.episode
    if episode is None:
        return {}
    return {
        "final_answer": answer.final_answer,
        "messages": episode.messages,
        "step_rewards": episode.step_rewards,
        "turns": len(episode.turn_lengths),
        "ended": episode.ending,
    }


def _cut_after(file: Path, update: int) -> None:
    """Remove the lines of later updates, and one that a kill has torn."""
    with file.open("rb") as old, replacing(file) as scratch, scratch.open("wb") as new:
        for line in old:
            found = re.search(rb'"update": *(\d+)', line)
            if found and int(found[1]) <= update and line.endswith(b"\n"):
                new.write(line)
