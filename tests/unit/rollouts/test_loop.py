"""Episodes go on without one another, and play the same whatever their tools' timing."""

import os
import threading

import pytest
import torch

from litpolicy.rollouts import AgentSettings, Collector, CollectorSettings, Example, LanguageModel, LocalSampler, World
from litpolicy.rollouts.agents.environments import ContractError
from support.models import VOCABULARY, chat, save_model

EPISODES, TURNS = 4, 3


def play(on_step, **settings):
    """Play episodes whose every step first calls `on_step(episode, turn)`. Returns their answers."""

    class Counting:
        def reset(self, number):
            self.number, self.turn = number, 0

        def step(self, text):
            self.turn += 1
            return on_step(self.number, self.turn) or (f"heard {len(text)}", 0.0, self.turn == TURNS)

    lm = LanguageModel.from_pretrained(save_model())
    world = World(AgentSettings(environment=Counting, **settings))
    stops = CollectorSettings(max_new_tokens=8, stop_token_ids=range(0, VOCABULARY, 5))
    collector = Collector(LocalSampler(lm), lm.tokeniser, world=world, settings=stops)
    examples = [Example(chat("go"), columns={"number": number}) for number in range(EPISODES)]
    return [answer for (answer,) in collector.answer(examples, [[seed + 1] for seed in range(EPISODES)])]


def test_the_others_play_to_their_ends_while_one_episodes_tool_is_blocked_and_no_draw_changes():
    last_steps = threading.Semaphore(0)

    def block_the_first(episode, turn):
        if (episode, turn) == (0, 1):
            assert all(last_steps.acquire(timeout=30) for _ in range(EPISODES - 1))
        elif turn == TURNS:
            last_steps.release()

    for found, expected in zip(play(block_the_first), play(lambda *_: None, parallel_tools=False), strict=True):
        assert (found.episode.ending, found.ids) == ("done", expected.ids)
        assert found.log_probs == pytest.approx(expected.log_probs, abs=1e-5)


def test_tools_that_take_turns_are_called_in_order_and_in_the_callers_modes():
    calls = []

    def note(episode, turn):
        calls.append((turn, episode, torch.is_grad_enabled(), torch.is_inference_mode_enabled()))

    first, second = (play(on_step, parallel_tools=False) for on_step in (note, lambda *_: None))
    assert [answer.log_probs for answer in first] == [answer.log_probs for answer in second]
    assert calls == [(turn + 1, episode, True, False) for turn in range(TURNS) for episode in range(EPISODES)]


def test_a_broken_contract_stops_the_play_while_another_tool_is_blocked_and_the_process_is_restored():
    folder, is_over = os.getcwd(), threading.Event()

    def misbehave(episode, turn):
        if episode == 0:
            is_over.wait(30)
        elif (episode, turn) == (1, 2):
            os.chdir("..")
            return "no triple"
        return None

    with pytest.raises(ContractError, match="step must return"):
        play(misbehave)
    is_over.set()
    assert os.getcwd() == folder
