"""Tools and environments that behave well and badly, in episodes that follow a script."""

import asyncio
import json
import sqlite3
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from litpolicy.datamodules import SQLAgentData
from litpolicy.errors import UsageError
from litpolicy.lm.chat.calls import Call
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.rollouts.agents.observations import Observation
from litpolicy.rollouts.agents.tools import run_call
from litpolicy.rollouts.agents.world import AgentSettings, World
from support.models import tokenizer
from support.rollouts.agents import play

END = "<|im_end|>"


@pytest.fixture(scope="module")
def tokeniser():
    return Tokeniser(tokenizer(), [0])


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>{END}"


def results(episode):
    return [message["content"] for message in episode.answer().episode.messages if message["role"] != "assistant"]


def misbehave(way: str) -> object:
    """Go wrong.

    Args:
        way: How.
    """
    if way == "raise":
        raise KeyError("no such thing")
    if way == "exit":
        sys.exit(3)
    if way == "sleep":
        time.sleep(30)
    while way == "spin":
        pass
    return {"huge": "x" * 5_000_000, "half": "a\ud800b", "none": None}[way]


async def misbehave_later(way: str) -> object:
    """Go wrong.

    Args:
        way: How.
    """
    await asyncio.sleep(30 if way in ("sleep", "spin") else 0)
    return misbehave(way)


def test_a_world_is_made_of_plain_tools_or_an_environments_class():
    class Echo:
        def reset(self, word):
            return word

        def step(self, text):
            return text, len(text), True

    world = World(AgentSettings(tools=[misbehave]))
    assert world.has_tools
    result = run_call(Call("misbehave", {"way": "none"}), {"misbehave": misbehave}, world.new_worker())
    assert result.observation.text == "None"
    world = World(AgentSettings(environment=Echo))
    instance = world.lend(world.pools[None])
    assert instance.reset({"word": "hi", "other": 1}, 0).text == "hi"
    assert instance.step("ho") == (Observation(("",)), 2, True)
    assert (world.columns_read(), world.rewards()[0]([instance.environment])) == ({"word"}, [2])


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("tool", [misbehave, misbehave_later])
def test_whatever_a_tool_does_the_model_is_told_and_the_episode_goes_on(tokeniser, tool, parallel):
    ways = ["raise", "exit", "sleep", "spin", "huge", "half", "none"]
    turns = [*(call(tool.__name__, way=way) for way in ways), call("other"), call(tool.__name__, manner=1), "bye" + END]
    settings = {"tool_timeout": 0.3, "max_observation_length": 200, "parallel_tools": parallel}
    (episode,), _ = play(tokeniser, [turns], tools=[tool], **settings)
    expected = ["no such thing", "tried to exit", "longer than 0.3", "longer than 0.3", "4,999,800 more characters"]
    expected += ["a?b", "None", "Tool other not found", "do not fit"]
    assert all(part in result for part, result in zip(expected, results(episode), strict=True))
    answer = episode.answer()
    counts = [answer.episode.metrics[name] for name in ("tool_calls", "failed_calls", "cut_observations", "turns")]
    assert (counts, answer.final_answer) == ([9, 6, 1, 10], "bye")
    (tokens,) = answer.episode.sequences
    assert len(tokens.ids) == len(tokens.is_target)
    assert tokens.count == len(answer.log_probs) == sum(answer.episode.turn_lengths)


def test_a_tool_that_changes_its_argument_leaves_the_recorded_call_as_written(tokeniser):
    def last(items: list[int]) -> int:
        """Take one off.

        Args:
            items: From these.
        """
        return items.pop()

    (episode,), _ = play(tokeniser, [[call("last", items=[1, 2]), END]], tools=[last])
    asked, result, _ = episode.answer().episode.messages
    assert (asked["tool_calls"][0]["function"]["arguments"], result["content"]) == ({"items": [1, 2]}, "2")


@pytest.mark.parametrize("is_async", [False, True])
def test_the_tools_of_32_episodes_all_run_at_once(tokeniser, is_async):
    barrier = asyncio.Barrier(32) if is_async else threading.Barrier(32)

    def meet() -> str:
        """Return once all have come."""
        return barrier.wait()  # a coroutine, if it is async

    episodes, _ = play(tokeniser, [[call("meet"), call("meet"), END]] * 32, tools=[meet], tool_timeout=30)
    for turn in range(2):
        assert sorted(int(results(episode)[turn]) for episode in episodes) == list(range(32))


def test_an_episode_that_never_answers_ends_at_the_context_or_the_turn_limit(tokeniser):
    script = [[call("misbehave", way="none")]]
    (episode,), _ = play(tokeniser, script, tools=[misbehave], context=900)
    assert (episode.ending, episode.answer().stopped, episode.answer().final_answer) == ("context", False, "")
    assert len(episode.turns) > 2
    assert len(episode.turns[-1].prompt) < 900
    (episode,), _ = play(tokeniser, script, tools=[misbehave], max_turns=2)
    assert [message["role"] for message in episode.answer().episode.messages] == ["assistant", "tool", "assistant"]
    assert episode.answer().episode.metrics["ended/max_turns"] == 1


@pytest.mark.parametrize("parallel", [True, False])
def test_an_instances_code_all_runs_in_one_thread(tokeniser, parallel):
    class Ledger:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def reset(self, **row):
            return f" from {self.connection.execute('SELECT 1').fetchone()[0]}"

        def add(self) -> int:
            """Add."""
            return self.connection.execute("SELECT 2").fetchone()[0]

    episodes, _ = play(tokeniser, [[call("add"), END]] * 3, environment_factory=Ledger, parallel_tools=parallel)
    assert [results(episode) for episode in episodes] == [["2"]] * 3
    assert all("go from 1" in tokeniser.decode(episode.prompt) for episode in episodes)
    assert len({id(episode.instance.environment) for episode in episodes}) == 3


def test_an_async_client_in_openenvs_form_plays_with_a_plain_prompt(tokeniser):
    class Client:
        async def reset(self, **row):
            return SimpleNamespace(observation=f" {row['word']}:", reward=None, done=False)

        async def step(self, text):
            return SimpleNamespace(observation=f"[{text}]", reward=len(text), done=text == "no")

    (episode,), _ = play(tokeniser, [["yes", "no"]], "say", columns={"word": "it"}, environment=Client)
    answer = episode.answer()
    assert tokeniser.decode(answer.episode.sequences[0].ids) == "say it:yes[yes]no"
    assert (answer.text, answer.episode.step_rewards, episode.ending) == ("yes[yes]no", [3, 2], "done")


def test_a_step_that_raises_or_hangs_ends_only_its_own_episode(tokeniser):
    class Fragile:
        def reset(self): ...

        def step(self, text):
            return misbehave(text), 1.0, True

    episodes, _ = play(tokeniser, [["raise"], ["sleep"], ["exit"], ["none"]], environment=Fragile, tool_timeout=0.3)
    assert [episode.ending for episode in episodes] == ["error", "error", "error", "done"]


@pytest.mark.parametrize("returned", ["text", ("", 1, False, False, {}), ("", float("nan"), True), ("", "1", True)])
def test_a_step_of_another_form_is_refused(tokeniser, returned):
    class Wrong:
        def reset(self): ...

        def step(self, text):
            return returned

    with pytest.raises(UsageError, match=r"model\.environment: .*must"):
        play(tokeniser, [["yes"]], environment=Wrong)


def test_the_sql_agents_tools_and_rewards(tokeniser):
    data = SQLAgentData()
    example = next(
        row for row in data.text_splits.examples("train", range(99)) if "price of the" in row.columns["question"]
    )
    sql, result, file = (example.columns[name] for name in ("sql", "result", "database"))
    scripts = [
        [call("tables"), call("query", sql=sql), f" {float(result):.5f}{END}"],
        [call("query", sql="DELETE FROM products"), call("query", sql="SELECT price FROM products"), "1" + END],
        [result + END],
    ]
    episodes, _ = play(tokeniser, scripts, columns=example.columns, environment_factory=data.environment_factory())
    shown = [message["content"] for message in example.completion if message["role"] == "tool"]
    assert results(episodes[0]) == shown
    assert "not authorized" in results(episodes[1])[0]
    assert results(episodes[1])[1].endswith("\nand 28 more rows")
    answers = [episode.answer().final_answer for episode in episodes]
    assert data.task.answer(answers, [result] * 3, [sql] * 3, [file] * 3) == [0.5, 0, 0.5]
    full, partial, none = data.task.best_query(
        [episode.instance.environment for episode in episodes], [sql] * 3, [file] * 3
    )
    assert 0.5 == full > partial > none == 0
