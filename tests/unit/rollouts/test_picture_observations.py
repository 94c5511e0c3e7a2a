"""Pictures from tools and environments."""

import json

import numpy as np
import pytest

from litpolicy.errors import UsageError
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.pictures.picture import FIRST_PICTURE_TOKEN, Picture, pictures_among
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.agents.world import AgentSettings, World
from litpolicy.rollouts.rewards.finding import find_rewards
from litpolicy.rollouts.rewards.runner import Completion, RewardRunner
from litpolicy.runtime.messages import Warnings
from support.lm.pictures import noise, save_picture_model
from support.models import chat, save_model
from support.rollouts.agents import play
from support.rollouts.pictures import MARK, Slides, camera

ONE, TWO = Picture.read(noise(1)), Picture.read(noise(2))
END = "<|im_end|>"


def tokeniser_of(folder):
    return LanguageModel(ModelSettings(folder), Warnings()).tokeniser


@pytest.fixture(scope="module")
def tokeniser():
    return tokeniser_of(save_picture_model("qwen2_5_vl"))


def call(way):
    return f"<tool_call>{json.dumps({'name': 'camera', 'arguments': {'way': way}})}</tool_call>{END}"


def after_call(tokeniser, line, **settings):
    (episode,), _ = play(tokeniser, [[line, f"done{END}"]], tools=[camera], **settings)
    return episode.answer()


def test_a_cut_keeps_every_picture_whole_and_the_tokens_are_those_of_the_whole_chat(tokeniser):
    answer = after_call(tokeniser, call("list"), max_observation_length=35)
    episode = answer.episode
    assert episode.messages[1]["content"] == [
        *({"type": "text", "text": "a" * 30}, {"type": "image"}, {"type": "text", "text": "b" * 5}, {"type": "image"}),
        {"type": "text", "text": "\n[26 more characters are not shown]"},
    ]
    (tokens,) = episode.sequences
    assert tokens.pictures == episode.pictures == [ONE, TWO]
    tools = World(AgentSettings([camera])).schemas.by_environment[None]
    whole = tokeniser.prompt(Example(chat("go") + episode.marked[:2], tools=tools))
    assert tokens.ids[: len(whole)].tolist() == whole
    assert max(answer.ids) < FIRST_PICTURE_TOKEN
    assert MARK not in answer.text


def test_a_reward_finds_a_tools_picture_in_its_part(tokeniser):
    def reward(completions):
        (part,) = completions[0][1]["content"]
        return [float(np.array_equal(part["image"], noise(1)))]

    completion = Completion(Example(chat("go")), [], after_call(tokeniser, call("image")))
    assert RewardRunner(find_rewards([reward]))([completion])[0].total == 1


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("path", "Paths and URLs are never read"),
        ("url", "Paths and URLs are never read"),
        ("dict", "within a dict"),
        ("empty", "no pixels"),
        ("huge", "limit of 64,000,000 pixels"),
        ("thin", "refuses a picture of 900×2"),
    ],
)
def test_a_picture_that_cannot_be_shown_is_a_failed_call(tokeniser, way, reason):
    noise(3).save("secret.png")
    episode = after_call(tokeniser, call(way)).episode
    assert reason in episode.messages[1]["content"]
    assert reason in episode.faults[0]
    assert (episode.metrics["failed_calls"], episode.ending, episode.sequences[0].pictures) == (1, "answer", [])


@pytest.mark.parametrize("way", ["records", "printed"])
def test_what_only_resembles_a_picture_stays_text(tokeniser, way):
    assert after_call(tokeniser, call(way)).episode.messages[1]["content"] == str(camera(way))


@pytest.mark.parametrize("line", [call(ONE.mark), call(ONE.mark).replace("PICT", "\\u0050ICT"), ONE.mark + call("x")])
def test_a_mark_that_the_model_or_a_tool_spells_stays_text(tokeniser, line):
    episode = after_call(tokeniser, line).episode
    assert episode.ending == "answer"
    assert [tokens.pictures for tokens in episode.sequences] == [[]]


def test_pictures_follow_a_string_prompt_within_their_frame(tokeniser):
    (episode,), _ = play(tokeniser, [[ONE.mark]], prompt="go ", columns={"number": 7}, environment=Slides)
    answer = episode.answer()
    ids = answer.episode.sequences[-1].ids.tolist()
    frame = "<|vision_start|><|image_pad|><|vision_end|>"
    assert tokeniser.decode_briefly(ids) == f"go look: {frame}{ONE.mark}{frame}{ONE.mark}{frame}and this?{ONE.mark}"
    assert ONE not in pictures_among(ids)
    assert answer.text == f"{ONE.mark}<image>{ONE.mark}<image>and this?{ONE.mark}"


def test_a_broken_picture_from_a_step_ends_its_episode(tokeniser):
    class Broken(Slides):
        def step(self, text):
            return camera("empty"), 0, False

    (episode,), _ = play(tokeniser, [["a"]], columns={"number": 7}, environment=Broken)
    assert episode.ending == "error"
    assert "step returned what cannot be shown: the picture cannot be read" in episode.faults[0]


def test_reset_gets_the_pictures_that_its_code_asks_for(tokeniser):
    class Viewer(Slides):
        def reset(self, **row):
            return f"{sorted(row)} {row['image'].size}"

    (episode,), _ = play(tokeniser, [["a"]], prompt=chat(f"{ONE.mark}go"), environment=Viewer)
    assert episode.answer().episode.added_text == "['image'] (24, 16)"


def test_pictures_are_opened_only_for_a_reward_that_asks():
    def blind(**given):
        return [len([name for name in given if name.startswith("im")])]

    def seeing(**given):
        return [len(given["images"][0])]

    runner = RewardRunner(find_rewards([blind, seeing]))
    assert runner([Completion.of_text(chat(ONE.mark + TWO.mark), "a")])[0].parts == {"blind": 0, "seeing": 2}


def test_a_text_model_refuses_a_picture():
    with pytest.raises(UsageError, match="reset returns a picture, and model is a model of text alone"):
        play(tokeniser_of(save_model()), [["a"]], columns={"number": 7}, environment=Slides)
