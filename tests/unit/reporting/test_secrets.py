"""What a user's class was given stays out of a stored config, and out of what the model is told."""

import random
import string
from functools import partial

import pytest

from litpolicy.lm.chat.calls import Call
from litpolicy.rollouts.agents.tools import run_call
from litpolicy.rollouts.user_code.importing import Importer
from litpolicy.runtime.storage.secrets import without_secrets
from litpolicy.runtime.time_limits import Worker


def test_secrets_are_kept_out_of_a_stored_config():
    config = {"logger": [{"init_args": {"api_key": "k", "token": "t"}}], "max_new_tokens": 3, "eos_token": "x"}
    expected = {"logger": [{"init_args": {"api_key": None, "token": None}}], "max_new_tokens": 3, "eos_token": "x"}
    nulled = ["logger.0.init_args.api_key", "logger.0.init_args.token"]
    assert without_secrets(config) == expected | {"nulled": nulled}


class Search:
    def __init__(self, note):
        self.note = note

    def find(self):
        raise ValueError(f"refused {self.note!r} and {self.note}: try again")


@pytest.mark.parametrize("how", ["init_args", "instance", "partial"])
def test_a_tools_exception_tells_the_model_everything_but_what_the_tool_was_given(how):
    rng = random.Random(how)
    importer = Importer(lambda: None)
    for alphabet in (string.ascii_lowercase, string.ascii_letters + string.digits, string.ascii_lowercase + " '\\/é"):
        note = "x" + "".join(rng.choices(alphabet, k=rng.randint(8, 40))) + "x"
        if how == "init_args":
            tool = importer.constructor("model.tools", Search, {"note": note})().find
        elif how == "instance":
            tool = importer.resolve("model.tools", Search(note))[0].find
        else:
            tool = importer.resolve("model.tools", partial(lambda note: Search(note).find(), note=note))[0]
        text = run_call(Call("find", {}), {"find": tool}, Worker(10, own_thread=False)).observation.text
        assert text == str({"error": f"refused {repr(note)[0]}<hidden>{repr(note)[0]} and <hidden>: try again"})
