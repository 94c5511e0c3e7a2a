"""Servers that are down, silent, restarted or wrong: the others take their work, and nothing hangs."""

import itertools
import threading
from pathlib import Path

import pytest

from litpolicy.errors import RunError
from support.rollouts.servers.front import HANG_UP, SHORT
from support.rollouts.servers.sampling import REQUESTS, assert_written_by, both_ways, loaded, moved, sampler_for, write

LOADING = ("/v1/load_lora_adapter", "/collective_rpc")


def dies(server):
    server.kill()


def fails(server):
    server.rule = lambda call: (500, {"error": {"message": "out of memory"}})


def freezes(server):
    server.rule = server.hang


def stops_writing(server):
    server.rule = lambda call: server.hang(call) if call.route == "/v1/completions" else server.forward(call)


def babbles(server):
    server.rule = lambda call: (200, "<html>")


CAUSES = {
    dies: "cannot be reached",
    fails: r"answered \S+ with 500 \(out of memory\)",
    freezes: "made no progress|did not answer",
    stops_writing: "made no progress",
    babbles: "sent a malformed reply",
}


@pytest.mark.parametrize("failure", CAUSES)
def test_the_other_server_takes_the_work_and_the_later_updates(servers, failure):
    lm = loaded()
    with sampler_for(lm, servers, seconds=4 * SHORT) as sampler:
        sampler.take_weights(moved(lm))
        failure(servers[0])
        assert_written_by(lm, write(sampler))
        sampler.take_weights(moved(lm))
        assert_written_by(lm, write(sampler))
        servers[0].close()
    assert [servers[0].url in warning for warning in lm.warnings] == [True]


@pytest.mark.parametrize(("failure", "cause"), CAUSES.items(), ids=[failure.__name__ for failure in CAUSES])
def test_when_none_is_left_the_error_names_each_cause(servers, failure, cause):
    lm = loaded()
    with sampler_for(lm, servers, SHORT) as sampler:
        sampler.take_weights(moved(lm))
        failure(servers[0])
        servers[1].kill()
        with pytest.raises(RunError, match=f"{servers[0].url}.* ({cause})") as error:
            write(sampler, REQUESTS[:2])
        servers[0].close()
    assert f"{servers[1].url} cannot be reached" in str(error.value)
    assert "--model.vllm_url null samples without servers" in str(error.value)
    assert not Path("shared").exists()


@both_ways
def test_neither_a_sync_nor_the_goodbye_hangs(server, lora, monkeypatch):
    monkeypatch.setattr("litpolicy.rollouts.samplers.vllm.server.GOODBYE_SECONDS", 0.1)
    lm = loaded(lora)
    with sampler_for(lm, [server], SHORT) as sampler:
        sampler.take_weights(moved(lm))
        server.rule = lambda call: (
            server.hang(call) if "load" in call.route or "rpc" in call.route else server.forward(call)
        )
        with pytest.raises(RunError, match="did not answer"):
            sampler.take_weights(moved(lm))
    assert "It may still hold our weights" in lm.warnings[-1]


@both_ways
def test_a_server_that_cannot_see_the_folder_is_told_apart(server, lora):
    def elsewhere(call):
        return (500, "no such file") if call.route in LOADING and "shared" in str(call.body) else server.forward(call)

    server.rule = elsewhere
    lm = loaded(lora)
    with sampler_for(lm, [server], SHORT) as sampler, pytest.raises(RunError, match="must see the run's folder"):
        sampler.take_weights(moved(lm))
    assert server.version() == "default"


@both_ways
@pytest.mark.parametrize("moment", ["between updates", "before an answer", "before the probe"])
def test_a_restart_that_breaks_no_connection_never_yields_an_answer_of_the_starting_weights(server, lora, moment):
    def restarting(call):
        if call.route == "/v1/completions" and call.is_sampling == (moment == "before an answer"):
            server.rule = server.forward
            server.forget()
        return server.forward(call)

    lm = loaded(lora)
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        if moment == "between updates":
            server.forget()
        else:
            server.rule = restarting
        sampler.take_weights(moved(lm))
        assert_written_by(lm, write(sampler, REQUESTS[:1]), REQUESTS[:1])
    assert server.rule == server.forward


@both_ways
def test_the_only_server_is_waited_for_and_gets_the_weights_again(server, lora):
    def dying(call):
        if call.is_sampling and once.acquire(blocking=False):
            server.restart()
        return server.forward(call)

    lm, once = loaded(lora), threading.Lock()
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        unbroken = write(sampler)
        server.rule = dying
        answers = write(sampler)
    assert_written_by(lm, answers)
    assert [answer.ids for answer in answers] == [answer.ids for answer in unbroken]


def test_a_server_that_comes_up_late_joins_in(servers):
    lm = loaded()
    servers[1].kill()
    with sampler_for(lm, servers) as sampler:
        sampler.take_weights(moved(lm))
        assert "cannot be reached" in lm.warnings[0]
        servers[1].restart()
        for _ in range(1000):
            assert_written_by(lm, write(sampler, REQUESTS[::4]), REQUESTS[::4])
            if servers[1].bodies("sampling"):
                break
    assert servers[1].bodies("sampling")


def test_one_that_comes_back_with_another_model_is_left_alone(servers):
    lm = loaded(None)
    with sampler_for(lm, servers) as sampler:
        sampler.take_weights(moved(lm))
        servers[0].restart()
        servers[0].spoil("/detokenize", lambda reply: reply.update(prompt="other words"))
        sampler.take_weights(moved(lm))
        assert_written_by(lm, write(sampler))
        assert (servers[0].version(), servers[0].bodies("sampling")) == ("default", [])
    assert "another vocabulary" in lm.warnings[0]


@both_ways
def test_errors_now_and_then_cost_no_answer(server, lora):
    def flaky(call):
        turn = next(turns) % 23
        return (503, "busy") if turn == 7 else HANG_UP if turn == 22 else server.forward(call)

    lm, turns = loaded(lora), itertools.count()
    server.rule = flaky
    with sampler_for(lm, [server]) as sampler:
        for _ in range(2):
            sampler.take_weights(moved(lm))
            assert_written_by(lm, write(sampler))
        server.rule = server.forward


def test_a_long_answer_is_waited_for_while_tokens_are_counted(server):
    def slow(call):
        if call.route == "/metrics":
            count = next(counts)
            if count == 30:  # one and a half time limits
                server.released.set()
            return 200, f"vllm:generation_tokens_total {count}\n"
        if call.is_sampling:
            server.hang(call)
        return server.forward(call)

    lm, counts = loaded(), itertools.count()
    with sampler_for(lm, [server], SHORT) as sampler:
        sampler.take_weights(moved(lm))
        server.rule = slow
        write(sampler, REQUESTS[:1])
    assert (len(server.bodies("sampling")), lm.warnings) == (1, [])


SPOILED = {
    "a token outside the vocabulary": {"token_ids": [5, 6, 10**6]},
    "a token that is text": {"token_ids": [5, 6, "7"]},
    "too many tokens": {"token_ids": [5] * 4, "logprobs": {"token_logprobs": [-1] * 4}},
    "no tokens": {"token_ids": [], "logprobs": {"token_logprobs": []}},
    "too few log-probabilities": {"logprobs": {"token_logprobs": []}},
    "none at all": {"logprobs": None},
    "one that is not a number": {"token_ids": [0], "logprobs": {"token_logprobs": [float("nan")]}},
    "a logit": {"token_ids": [0], "logprobs": {"token_logprobs": [2.5]}},
    "an abort": {"finish_reason": "abort"},
    "another prompt": {"prompt_token_ids": [9]},
}


def test_no_reply_that_cannot_be_right_is_believed(server):
    def spoil(reply):
        if changes:
            reply["choices"][0].update(changes.pop())

    lm, changes = loaded(), []
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        right = write(sampler, REQUESTS[:1])
        server.spoil("sampling", spoil)
        for name, change in SPOILED.items():
            changes.append(change)
            server.calls.clear()
            assert (write(sampler, REQUESTS[:1])[0].ids, len(server.bodies("sampling"))) == (right[0].ids, 2), name
