"""How long 32 episodes wait in each turn for a tool that sleeps for a second.

python benchmarks/run.py agent_waits

The model's turns come from a script, since a small model makes no steady calls. The loop is that of training.
"""

import asyncio
import time

from litpolicy.lm.tokenising import Tokeniser
from support.models import tokenizer
from support.rollouts.agents import play

EPISODES = 32
TURNS = 3


def sleep() -> None:
    """Wait."""
    time.sleep(1)


async def sleep_async() -> None:
    """Wait."""
    await asyncio.sleep(1)


if __name__ == "__main__":
    for tool in (sleep, sleep_async):
        script = [f'<call>{{"name": "{tool.__name__}", "arguments": {{}}}}</call><|im_end|>']
        episodes, waited = play(Tokeniser(tokenizer(), [0]), [script] * EPISODES, tools=[tool], max_turns=TURNS)
        metrics = [episode.answer().episode.metrics for episode in episodes]
        succeeded = sum(counts["tool_calls"] - counts["failed_calls"] for counts in metrics)
        print(f"{tool.__name__}: {succeeded} calls, {waited / TURNS:.2f} s in each turn")
