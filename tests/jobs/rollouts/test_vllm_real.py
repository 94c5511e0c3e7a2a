"""What only `make vllm-check` runs: learning on the real vLLM, killing it, and comparing the stand-in with it."""

import threading

import pytest

from litpolicy.lm.sampling.grammar.masks import Grammar
from litpolicy.lm.sampling.requests import Request, Stops
from support.jobs import on_two_processes
from support.rollouts.servers.front import INSTALLED, Call, served_model
from support.rollouts.servers.lines import (
    ADAPTER,
    ALL_WEIGHTS,
    MAX_GAP,
    assert_nothing_is_left,
    on,
    served_line,
    worst_gap,
)
from support.rollouts.servers.sampling import assert_written_by, both_ways, loaded, moved, sampler_for, write
from support.rollouts.servers.stand_in import StandIn
from support.running import cli, report, run_folder, scalars

pytestmark = pytest.mark.skipif(not INSTALLED, reason="`make vllm-check` runs these against the real vLLM")

UPDATES = 12
TWO_TURNS = "--model.environment=support.rollouts.agents.TwoTurns"
TASKS = {  # the algorithm, the prompts in an update, and flags
    "grpo": ("grpo", 4, ("--model.num_generations=8",)),
    "ppo": ("ppo", 32, ("--model.kl_coef=0",)),
    "agent": ("grpo", 4, ("--model.num_generations=8", "--model.rewards=null", TWO_TURNS)),
}


def learn(server, task, *flags, processes=1, capsys):
    """Teach a random model to write tokens with even numbers, or ASCII in an episode. Returns the run."""
    algorithm, batch, own = TASKS[task]
    line = *served_line(server, algorithm=algorithm, rows=200), *own, "--name=run", "--model.temperature=0.3"
    line += "--model.max_new_tokens=2", "--model.evaluate_before=true", "--model.eval_generations=4"
    line += f"--trainer.max_steps={UPDATES}", "--trainer.limit_val_batches=0", f"--data.batch_size={batch // processes}"
    line += "--model.lr=5e-3", "--trainer.log_every_n_steps=1", *flags
    (cli if processes == 1 else on_two_processes)("fit", *line)
    run = run_folder("run")
    results = report(run)["results"]
    before, after = (results[split]["sampled_reward"] for split in ("test_before", "test"))
    with capsys.disabled():
        print(f"\n{task} {flags} on {processes}: {before:.2f} to {after:.2f}, sampler_gap {worst_gap(run):.1e}")
    assert before < 0.75 < 0.95 < after
    assert list(scalars(run, "train/reward")) == list(range(1, UPDATES + 1))
    return run


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("trained", [ADAPTER, ALL_WEIGHTS], ids=["adapter", "all weights"])
@pytest.mark.parametrize("task", TASKS)
def test_a_tiny_model_learns(server, task, trained, processes, capsys):
    run = learn(server, task, trained, processes=processes, capsys=capsys)
    assert worst_gap(run) < MAX_GAP
    assert_nothing_is_left(run, server)


def test_it_learns_under_a_grammar(server, capsys):
    grammar = "--model.grammar={regex: '[A-Z]{5}'}", "--model.max_new_tokens=6", "--model.temperature=0.6"
    assert worst_gap(learn(server, "grpo", ADAPTER, *grammar, capsys=capsys)) < MAX_GAP


def test_it_learns_from_samples_that_lag_by_an_update(server, capsys):
    run = learn(server, "grpo", ALL_WEIGHTS, "--model.max_staleness=1", capsys=capsys)
    assert max(scalars(run, "train/staleness").values()) == 1


@both_ways
def test_the_stand_in_answers_as_the_real_server_does(server, lora):
    def both(call):
        with one_at_a_time:
            real = server.forward(call)
            pairs.append((call, stand_in(*call[:3]), real))
        return real

    stand_in, pairs, one_at_a_time = StandIn(served_model()), [], threading.Lock()
    server.rule = both
    lm = loaded(lora)
    requests = [Request([5, 6, 7]), Request([8, 9]), Request([5, 6, 7], seed=1)]
    for grammar in (None, Grammar({"regex": "[0-9]{1,3}"}, "model.grammar", lm.source.tokenizer, [0, 2])):
        lm.grammar = grammar
        with sampler_for(lm, [server]) as sampler:
            sampler.check()
            for _ in range(2):
                sampler.take_weights(moved(lm))
                text = "".join(answer.text for answer in write(sampler, requests, Stops(6, [0, 2], [])))
                whole = [character for character in text if character.isascii()]  # vLLM holds back a broken one
                write(sampler, requests, Stops(6, [0, 2], whole[:1]))
    body = server.bodies("sampling")[0] | {"model": served_model()}
    for change in ({"model": "unknown"}, {"max_tokens": 2000}, {"temperature": 3}, {"stop": list("abcde")}):
        both(Call("POST", "/v1/completions", body | change))
    both(Call("POST", "/v1/load_lora_adapter", {"lora_name": "lost", "lora_path": f"{served_model()}/nothing"}))
    both(Call("POST", "/v1/unload_lora_adapter", {"lora_name": "lost"}))
    both(Call("GET", "/nothing", None))
    both(Call("GET", "/metrics", None))
    for call, (status, ours), (real_status, real) in pairs:
        assert status == real_status, call
        if call.route == "/metrics":
            assert f"\n{ours.rpartition(' ')[0]} " in real
        elif call.route == "/v1/completions" and "seed" in call.body:
            assert_is_part_of(ours, real, call, drawn=True)  # each has its own generator
        else:
            assert_is_part_of(ours, real, call)


def assert_is_part_of(ours, real, call, drawn=False):
    """Each field of the stand-in's reply is in the real one, with the same value unless it is `drawn` by chance."""
    assert type(ours) is type(real), call
    if isinstance(ours, dict):
        for key, value in ours.items():
            if not (drawn and key.startswith("token_id:")):
                assert_is_part_of(value, real[key], call, drawn or key in ("instance_id", "message"))
    elif isinstance(ours, list):
        assert drawn or len(ours) == len(real), call
        for mine, theirs in zip(ours, real, strict=False):
            assert_is_part_of(mine, theirs, call, drawn)
    elif not drawn:
        assert ours == (pytest.approx(real, abs=1e-4) if isinstance(real, float) else real), call


def test_killing_one_of_two_servers_loses_no_update(servers, capsys):
    def kill_it_midway(call):
        if len(servers[0].bodies("sampling")) > 150:
            doomed.kill()
        return servers[0].forward(call)

    doomed = servers[1].engine
    servers[0].rule = kill_it_midway
    run = learn(servers[0], "grpo", ALL_WEIGHTS, on(servers[0], doomed), capsys=capsys)
    assert worst_gap(run) < MAX_GAP
    assert [warning for warning in report(run)["warnings"] if doomed.url in warning]


def test_a_restarted_process_gets_the_weights_again_before_it_answers(server):
    lm = loaded(None)
    with sampler_for(lm, [server.engine], seconds=600) as sampler:
        sampler.take_weights(moved(lm))
        server.engine.kill()
        server.engine.start()
        server.engine.wait()
        assert_written_by(lm, write(sampler))
