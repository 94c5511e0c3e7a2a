"""The collector alone, on a sampler that has no model."""

from contextlib import contextmanager

import pytest

from litpolicy.lm.sampling.requests import Answer
from litpolicy.lm.tokenising import Tokeniser
from litpolicy.rollouts import AgentSettings, Collector, CollectorSettings, Example, Snapshot, World
from support.models import chat, tokenizer


class StandIn:
    """Writes its request's seed, or `greedy`. Like a server, it may hand answers over singly, the last first."""

    def __init__(self, tokeniser, one_at_a_time=False):
        self.tokeniser = tokeniser
        self.one_at_a_time = one_at_a_time
        self.update = 0
        self.sessions = []
        self.waiting = {}

    def take_weights(self, weights):
        self.update = weights.update

    @contextmanager
    def session(self, decoding):
        self.sessions.append(decoding)
        yield
        assert not self.waiting

    def submit(self, requests):
        self.waiting.update(requests)

    def results(self):
        numbers = [max(self.waiting)] if self.one_at_a_time else list(self.waiting)
        return {number: self.write(self.waiting.pop(number)) for number in numbers}

    def write(self, request):
        text = "greedy" if request.seed is None else str(request.seed % 100)
        ids = [*self.tokeniser.tokenizer.encode(text, add_special_tokens=False), self.tokeniser.stop_token_ids[0]]
        return Answer(text, text, True, ids, [-1.0] * len(ids), update=self.update)


class Countdown:
    def reset(self, turns):
        self.left = turns

    def step(self, text):
        self.left -= 1
        return f"{self.left} left", 0.5, self.left == 0


def is_wanted(completions, wanted):
    return [float(completion[0]["content"] == text) for completion, text in zip(completions, wanted, strict=True)]


@pytest.fixture(scope="module")
def tokeniser():
    found = tokenizer()
    return Tokeniser(found, [found.eos_token_id], max_positions=200)


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_each_seed_gets_a_rewarded_answer_whatever_order_they_come_in(tokeniser, one_at_a_time):
    sampler = StandIn(tokeniser, one_at_a_time)
    sampler.take_weights(Snapshot(7))
    prompts = [Example(chat("a"), columns={"wanted": "2"}), Example(chat("bb"), columns={"wanted": "greedy"})]
    groups = Collector(sampler, tokeniser, [is_wanted]).collect(prompts, [[1, 2, 3], [None]])
    assert [[sample.answer.text for sample in group] for group in groups] == [["1", "2", "3"], ["greedy"]]
    assert [[sample.reward.total for sample in group] for group in groups] == [[0, 1, 0], [1]]
    for prompt, group in zip(prompts, groups, strict=True):
        for sample in group:
            (tokens,) = sample.sequences
            assert sample.prompt == tokeniser.prompt(prompt)
            assert tokens.ids[tokens.is_target].tolist() == sample.answer.ids
            assert sample.update == 7
    assert [session.in_turns for session in sampler.sessions] == [False]


def test_episodes_take_the_same_path_and_do_not_depend_on_the_order_of_the_answers(tokeniser):
    def play(one_at_a_time):
        sampler = StandIn(tokeniser, one_at_a_time)
        sampler.take_weights(Snapshot(3))
        collector = Collector(sampler, tokeniser, world=World(AgentSettings(environment=Countdown)))
        groups = collector.collect([Example(chat("go"), columns={"turns": turns}) for turns in (1, 3)], [[1, 2], [3]])
        assert [session.in_turns for session in sampler.sessions] == [True]
        return [sample for group in groups for sample in group]

    samples = play(one_at_a_time=True)
    assert [sample.answer.text for sample in samples] == [sample.answer.text for sample in play(one_at_a_time=False)]
    assert [len(sample.answer.episode.turn_lengths) for sample in samples] == [1, 1, 3]
    assert [sample.reward.total for sample in samples] == [0.5, 0.5, 1.5]
    assert {sample.update for sample in samples} == {3}


def test_a_plain_answer_has_the_tokens_of_an_episode_of_one_turn(tokeniser):
    prompt = Example(chat("go"), columns={"turns": 1})
    worlds = None, World(AgentSettings(environment=Countdown))
    plain, episode = (Collector(StandIn(tokeniser), tokeniser, world=w).collect([prompt], [[5]])[0][0] for w in worlds)
    assert plain.sequences[0].ids.tolist() == episode.sequences[0].ids.tolist()
    assert plain.sequences[0].is_target.tolist() == episode.sequences[0].is_target.tolist()
    assert plain.reward.total is None


def test_a_row_without_a_prompt_or_without_room_gets_no_greedy_answer(tokeniser):
    sampler = StandIn(tokeniser)
    collector = Collector(sampler, tokeniser, settings=CollectorSettings(max_new_tokens=9))
    answers = collector.answer_greedily([None, Example("a"), Example("a b " * 500)], max_new_tokens=4)
    assert [answer and answer.text for answer in answers] == [None, "greedy", None]
    assert sampler.sessions[0].stops.max_new_tokens == 4
