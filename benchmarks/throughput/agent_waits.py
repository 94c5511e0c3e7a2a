"""How long 48 episodes of six turns take, if in each a different step sleeps for a second.

python benchmarks/run.py agent_waits

A tiny random model writes the turns. Episodes that waited for one another would take over six seconds.
"""

import asyncio
import tempfile
import time
from pathlib import Path

from litpolicy.rollouts import AgentSettings, Collector, CollectorSettings, Example, LanguageModel, LocalSampler, World
from support.models import chat, save_model

EPISODES = 48
TURNS = 6
TURN_TOKENS = 8
REPEATS = 3


class Sleeper:
    def reset(self, slow_turn):
        self.seconds = [float(turn == slow_turn) for turn in range(TURNS)]

    def step(self, text):
        time.sleep(self.seconds.pop(0))
        return "go on", 0.0, not self.seconds


class AsyncSleeper(Sleeper):
    async def step(self, text):
        await asyncio.sleep(self.seconds.pop(0))
        return "go on", 0.0, not self.seconds


def seconds_to_play(collector, slow_turns):
    examples = [Example(chat(f"Episode {row}"), columns={"slow_turn": turn}) for row, turn in enumerate(slow_turns)]
    begun = time.perf_counter()
    answers = collector.answer(examples, [[seed] for seed in range(len(examples))])
    seconds = time.perf_counter() - begun
    assert {(answer.episode.ending, len(answer.episode.turn_lengths)) for (answer,) in answers} == {("done", TURNS)}
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lm = LanguageModel.from_pretrained(save_model(folder=str(Path(folder, "model")), max_position_embeddings=1024))
        for environment in (Sleeper, AsyncSleeper):
            world = World(AgentSettings(environment=environment))
            settings = CollectorSettings(max_new_tokens=TURN_TOKENS)
            collector = Collector(LocalSampler(lm), lm.tokeniser, world=world, settings=settings)
            seconds_to_play(collector, [None])  # the self-check runs once
            quick = seconds_to_play(collector, [None] * EPISODES)
            slow = [seconds_to_play(collector, [row % TURNS for row in range(EPISODES)]) for _ in range(REPEATS)]
            times = ", ".join(f"{seconds:.2f}" for seconds in slow)
            print(f"{environment.__name__}: {times} s, and {quick:.2f} s without any slow step")
