"""What must not pass from one episode to another, or from an exception to the model and the run's files."""

import json
import sqlite3
from pathlib import Path

import pytest

from litpolicy.errors import UsageError
from litpolicy.lm.tokenising import Tokeniser
from support.models import tokenizer
from support.rollouts.agents import play
from support.rollouts.escapes import Fragile

END = "<|im_end|>"


@pytest.fixture(scope="module")
def tokeniser():
    return Tokeniser(tokenizer(), [0])


def call(name):
    return f"<call>{json.dumps({'name': name, 'arguments': {}})}</call>{END}"


def results(episode):
    return [message["content"] for message in episode.answer().episode.messages if message["role"] == "tool"]


class Notebook:
    def __init__(self, notes=None):
        self.notes = [] if notes is None else notes
        self.connection = sqlite3.connect(":memory:")  # which works only in the thread that made it

    def note(self) -> int:
        """Take a note, and count them."""
        self.notes.append(self.connection.execute("SELECT 1").fetchone())
        return len(self.notes)


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("entry", [Notebook, {"class_path": f"{__name__}.Notebook", "init_args": {"notes": []}}])
def test_each_episode_has_its_own_instance_of_a_class_of_tools(tokeniser, entry, parallel):
    episodes, _ = play(tokeniser, [[call("note"), call("note"), END]] * 3, tools=[entry], parallel_tools=parallel)
    assert [results(episode) for episode in episodes] == [["1", "2"]] * 3


def test_a_factory_that_hands_out_one_environment_twice_is_refused(tokeniser):
    only = Fragile()
    with pytest.raises(UsageError, match="the same Fragile for several episodes"):
        play(tokeniser, [["yes"]] * 2, environment=lambda: only, max_turns=2)


def test_an_episode_whose_tools_cannot_be_made_does_not_start(tokeniser):
    class Once(Notebook):
        made = 0

        def __init__(self):
            Once.made += 1
            assert Once.made == 1

    (episode,), _ = play(tokeniser, [[END]], tools=[Once])
    assert (episode.ending, episode.turns) == ("error", [])
    assert "a class in model.tools raised AssertionError" in episode.faults[0]


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("403 for url: https://files.test/a.csv?X-Sig=s1gned&n=1", "403 for url: https://files.test/a.csv?"),
        ("cannot reach postgres://me:s1gned@db.test:5432/shop", "db.test:5432/shop"),
        ("cannot reach redis://:a/b@s1gned@db.test", "db.test"),
        ("cannot reach me:s1gned@db.test/shop", "db.test/shop"),
        ("cannot reach https://s1gned@git.test/repo", "git.test/repo"),
        ("Max retries exceeded with url: /v1/a?key=s1gned (Caused by a timeout)", "(Caused by a timeout)"),
        ("sent to https://app.test/back#access_token=s1gned.", "https://app.test/back"),
        ('{"url": "https:\\/\\/files.test\\/a?s1gned", "code": 403}', '"code": 403'),
        ("bad header Bearer sk-s1gned", "bad header"),
    ],
)
def test_the_model_is_told_an_error_without_its_credentials(tokeniser, message, kept):
    Path("reply.txt").write_text(message)

    def fetch() -> str:
        """Fail with a text that the tool was never given, as a server's reply is."""
        raise OSError(Path("reply.txt").read_text())

    (episode,), _ = play(tokeniser, [[call("fetch"), END]], tools=[fetch])
    assert kept in results(episode)[0]
    assert "s1gned" not in results(episode)[0] + episode.answer().text + str(UsageError(message))
