"""Servers, addresses and adapters that do not suit a run are refused, with what to do about it."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pytest

from litpolicy.errors import RunError, UsageError
from litpolicy.lm.sampling.requests import Stops
from litpolicy.rollouts.samplers.vllm import probe
from litpolicy.rollouts.samplers.vllm.sampler import ServerSampler
from litpolicy.runtime.machine.connection import UnsuitableError
from support.models import save_model
from support.rollouts.servers.front import HANG_UP, SHAPE, served_model
from support.rollouts.servers.sampling import (
    LORA,
    assert_written_by,
    both_ways,
    loaded,
    moved,
    sampler_for,
    unloaded,
    write,
)

READING = {"/v1/models", "/server_info", "/detokenize", "/weight_info"}


def claim(server, part, **settings):
    """Have a server say that it was started with other settings."""
    server.spoil("/server_info", lambda info: (info | info["vllm_config"])[part].update(settings))


def refusal(lm, fronts, seconds=60, **options):
    with sampler_for(lm, fronts, seconds) as sampler, pytest.raises(UsageError) as refused:
        sampler.check(**options)
    assert {call.route for front in fronts for call in front.calls} <= READING
    assert not Path("shared").exists()
    return str(refused.value)


def another_model():
    return save_model(folder="other", tie_word_embeddings=True, **SHAPE, initializer_range=0.05)


@pytest.mark.parametrize(
    ("urls", "message"),
    [
        ([], "empty list"),
        (["127.0.0.1:1"], "scheme"),
        (["ftp://me:secret@127.0.0.1"], "scheme"),
        (["http://me:secret@127.0.0.1:port"], "no URL"),
        (["http://127.0.0.1:99999"], "port"),
        (["http://127.0.0.1:1?key=secret"], "VLLM_API_KEY"),
        (["http://127.0.0.1:1/", "http://me:secret@127.0.0.1:1/v1/"], "names http://127.0.0.1:1 twice"),
    ],
)
def test_addresses_are_checked_without_any_call(urls, message):
    with pytest.raises(UsageError, match=message) as refused:
        ServerSampler(urls, None, Path("shared"), 1)
    assert "secret" not in str(refused.value)


@pytest.mark.parametrize(
    ("part", "settings", "message"),
    [
        ("model_config", {"logprobs_mode": "raw_logprobs"}, "reports raw_logprobs"),
        ("model_config", {"max_model_len": 100}, "takes 100 tokens, and a prompt with its answer may have 200"),
        ("parallel_config", {"data_parallel_size": 2}, "has 2 replicas"),
        ("parallel_config", {"_api_process_count": 3}, "has 3 replicas"),
        ("lora_config", {"max_lora_rank": 1}, "only up to rank 1"),
        ("vllm_env", {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": False}, "takes adapters only when it starts"),
    ],
)
def test_one_server_with_the_wrong_flags_is_refused_before_any_weights_load(servers, part, settings, message):
    claim(servers[1], part, **settings)
    cause, line = refusal(unloaded(), servers, longest=200).splitlines()
    assert cause.startswith(f"model.vllm_url: {servers[1].url} ")
    assert message in cause
    assert line.endswith(
        f"VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {served_model()} --host 127.0.0.1 "
        "--logprobs-mode processed_logprobs --generation-config vllm --enable-lora --max-lora-rank 8"
    )


def test_a_server_without_its_development_mode_is_refused(server):
    server.rule = lambda call: server.forward(call) if call.route.startswith("/v1") else (404, "")
    assert "has no /server_info" in refusal(unloaded(None), [server])


def test_another_vocabulary_is_refused(server):
    server.spoil("/detokenize", lambda reply: reply.update(prompt="other words"))
    assert "another vocabulary" in refusal(unloaded(), [server])


def test_two_addresses_of_one_server_are_refused(servers):
    servers[1].engine = servers[0].engine
    assert "names one server twice" in refusal(unloaded(), servers)


def test_the_check_waits_for_one_server_and_no_longer_than_the_limit(servers):
    servers[0].kill()
    with sampler_for(unloaded(), servers) as sampler:
        sampler.check()
    servers[1].kill()
    message = refusal(unloaded(), servers, seconds=0.3)
    assert f"{servers[0].url}, {servers[1].url} cannot be reached" in message
    assert "vllm serve" in message


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": [5]},
        {"layer_replication": [[0, 2], [1, 2]]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_is_no_plain_adapter_is_never_sent_as_one(server, setting):
    assert f"cannot run an adapter with {next(iter(setting))}." in refusal(unloaded(LORA | setting), [server])
    assert server.calls == []


def test_an_adapter_on_experts_is_refused_by_name(server):
    lm = unloaded(LORA)
    lm.settings.name_or_path = save_model("granitemoe", "mixture")
    assert "adapter on experts or routers" in refusal(lm, [server])
    assert server.calls == []


def test_an_adapter_that_goes_on_training_is_sent_with_its_own_settings(server):
    first = loaded({"r": 2, "alpha": 7, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]})
    first.network.save_pretrained("adapter")
    lm = loaded({}, "adapter")
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        assert_written_by(lm, write(sampler))


@both_ways
def test_another_model_is_refused_and_left_alone_but_a_copy_of_ours_will_do(server, lora):
    assert f"serves another model, {served_model()}" in refusal(unloaded(lora, another_model()), [server])
    lm = loaded(lora, str(shutil.copytree(served_model(), "copy")))
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))


def test_files_that_we_cannot_read_are_judged_by_their_name_or_by_the_probe(server):
    claim(server, "model_config", model="/nowhere/model")
    assert "--served-model-name" in refusal(unloaded(None, another_model()), [server])
    with sampler_for(unloaded(None), [server]) as sampler:  # it is served under our name
        sampler.check()
    lm = loaded(LORA, "other")
    with sampler_for(lm, [server]) as sampler, pytest.raises(UsageError, match="has another model or stale weights"):
        sampler.take_weights(moved(lm, by=0))
    assert server.adapters() == []


def test_the_probe_finds_raw_log_probabilities_whatever_the_server_claims(server):
    server.spoil("/v1/completions", lambda reply: reply["choices"][0]["logprobs"].update(token_logprobs=[-5.8]))
    lm = loaded()
    with sampler_for(lm, [server]) as sampler, pytest.raises(UsageError, match=r"raw log-prob.*\n.*processed_logprobs"):
        sampler.take_weights(moved(lm))


@both_ways
@pytest.mark.parametrize("by", [0.03, 2e-5], ids=["far", "a little"])
def test_a_server_that_says_yes_and_keeps_its_old_weights_is_refused(server, lora, by):
    def loading_the_old_files(call):
        if call.route == "/v1/load_lora_adapter":
            call.body["lora_path"] = str(old)
        return (200, "") if call.route == "/collective_rpc" else server.forward(call)

    lm = loaded(lora)
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        sampler.take_weights(moved(lm, by=0))  # equal weights are not stale
        old = shutil.copytree(next(Path("shared").glob("*/")), Path("old").resolve())
        server.rule = loading_the_old_files
        with pytest.raises(UsageError, match="has stale weights"):
            sampler.take_weights(moved(lm, by))
        server.rule = server.forward


def test_rounding_on_either_side_is_no_alarm_and_hides_a_stale_server_only_for_a_while():
    rng = np.random.default_rng(0)
    exact, direction = -rng.exponential(4, 63), rng.normal(size=63)
    comparison, theirs = probe.ProbeComparison(), None
    for update in range(2000):
        if update % 5 == 0:  # in between, its rounded weights stay the same
            theirs = exact + rng.normal(0, 0.02, 63)
        exact = exact + 1e-4 * direction
        comparison.require_match(exact + rng.normal(0, 0.02, 63), theirs, probe.IN_16_BITS)
    with pytest.raises(UnsuitableError, match="stayed as they were"):
        comparison.require_match(exact + 0.11 * direction, theirs, probe.IN_16_BITS)


@both_ways
def test_the_weights_of_a_living_run_are_left_alone(server, lora):
    lm = loaded(lora)
    with sampler_for(lm, [server]) as living:
        living.take_weights(moved(lm))
        held = server.adapters(), server.version()
        with sampler_for(loaded(lora), [server], folder="another run") as other:
            if lora:
                other.take_weights(moved(loaded(lora)))
            else:
                with pytest.raises(UsageError, match="holds the weights of another run"):
                    other.check()
        assert (server.adapters(), server.version()) == held


@pytest.mark.parametrize(("lora", "folder"), [(LORA, "shared"), (None, "shared"), (None, "another run")])
def test_what_a_killed_run_has_left_is_replaced(server, lora, folder, monkeypatch):
    lm = loaded(lora)
    with monkeypatch.context() as patch, sampler_for(lm, [server]) as killed:
        killed.take_weights(moved(lm))
        server.rule = lambda call: HANG_UP
        patch.setattr(shutil, "rmtree", lambda *arguments, **options: None)
    server.rule = server.forward
    assert server.adapters() or server.version() != "default"
    with sampler_for(lm, [server], folder=folder) as later:
        later.check()
        later.take_weights(moved(lm))
        assert_written_by(lm, write(later))
    assert (server.adapters(), server.version()) == ([], "default")


def test_a_request_that_the_server_would_cut_short_is_refused(server):
    claim(server, "model_config", max_model_len=70)
    lm = loaded()
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        with pytest.raises(UsageError, match=r"takes 70 tokens.* 103\. Raise its --max-model-len"):
            write(sampler, stops=Stops(100, [], []))


def test_a_server_that_a_seed_would_crash_gets_none(server):
    claim(server, "scheduler_config", enable_chunked_prefill=True)
    lm = loaded()
    with sampler_for(lm, [server]) as sampler:
        sampler.take_weights(moved(lm))
        assert_written_by(lm, write(sampler))
    assert not [call for call in server.calls if "seed" in (call.body or {})]
    assert "--no-enable-chunked-prefill" in lm.warnings[0]


def test_weights_that_are_not_finite_are_not_blamed_on_the_server(server):
    lm = loaded()
    with sampler_for(lm, [server]) as sampler, pytest.raises(UsageError, match=r"Lower model\.lr"):
        sampler.take_weights(moved(lm, by=np.nan))


def test_a_folder_that_cannot_be_written_is_named(server):
    Path("shared").touch()
    lm = loaded()
    with sampler_for(lm, [server]) as sampler, pytest.raises(RunError, match=r"cannot be written to .*shared"):
        sampler.take_weights(moved(lm))


def test_credentials_are_sent_and_never_shown_and_no_proxy_sees_them(servers, monkeypatch):
    server, proxy = servers
    for name in ("HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    server.rule = lambda call: (401, "")
    assert "Set VLLM_API_KEY" in refusal(unloaded(), [server])
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    server.rule = lambda call: (500, "hush or sesame is wrong")
    assert "… or sesame is wrong" in refusal(unloaded(), [server], seconds=0.3)
    assert server.calls[-1].authorization == "Bearer hush"
    server.url = server.url.replace("//", "//me:sesame@")
    assert "sesame" not in refusal(unloaded(), [server], seconds=0.3)
    assert server.calls[-1].authorization == f"Basic {base64.b64encode(b'me:sesame').decode()}"
    assert proxy.calls == []
