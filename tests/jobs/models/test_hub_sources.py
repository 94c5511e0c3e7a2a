"""Models and data from the Hub: pinned, offline, and over a network that fails."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants
from transformers import GenerationConfig

from litpolicy.datamodules import TextData
from support.hub import COMMIT
from support.models import chats, ppo_line, prompts, save_model, sft_line, write_rows
from support.running import UNSCORED, fit, report

OLD_COMMIT = "a" * 40
BRIEF = "--trainer.max_steps=1", "--model.max_new_tokens=1", "--model.evaluate_before=false"


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def go_offline(monkeypatch, hub, how):
    if how == "declared":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    else:
        hub.failing = ""


@pytest.mark.parametrize("how", ["declared", "outage"])
@pytest.mark.parametrize(
    "path", ["tester/chats", *(f"hf://datasets/tester/chats{inside}" for inside in ("", "/data", "/data/*.JSONL"))]
)
def test_a_cached_data_set_is_read_without_the_hub(hub, monkeypatch, path, how):
    name = "data/train.JSONL" if "hf://" in path else "data/train.jsonl"
    hub.add("tester/chats", {name: Path(write_rows(chats())).read_bytes(), "video.mp4": b"large"})
    assert TextData(path).size("predict") == 24
    assert not any("video" in request for request in hub.requests)
    go_offline(monkeypatch, hub, how)
    assert TextData(path).size("predict") == 24


@pytest.mark.parametrize("inside", ["default/train", "default/train/0.jsonl"])
@pytest.mark.parametrize(
    ("revision", "written"),
    [*((name, name) for name in ("refs/convert/parquet", "refs/pr/3", "v1")), ("mine/test", "mine%2Ftest")],
)
def test_a_data_sets_revision_is_read_as_the_hub_documents(hub, revision, written, inside):
    hub.add("tester/chats", {"default/train/0.jsonl": Path(write_rows(chats(5))).read_bytes()})
    hub.add_revision(
        "tester/chats", revision, OLD_COMMIT, {"default/train/0.jsonl": Path(write_rows(chats())).read_bytes()}
    )
    assert TextData(f"hf://datasets/tester/chats@{written}/{inside}").size("predict") == 24


def test_a_models_revision_is_pinned_and_its_commit_recorded(hub, refused):
    old = files_of(save_model(folder="old"))
    hub.add("tester/model", files_of(save_model(folder="new", initializer_range=0.3)))
    hub.add_revision("tester/model", "v1", OLD_COMMIT, old)
    line = *sft_line("tester/model", write_rows(chats())), "--model.lora.r=2", *BRIEF
    pinned, local = fit(*line, "--model.revision=v1"), fit(*line, "--model.model_name_or_path=old", name="local")
    assert report(pinned)["results"]["test"] == report(local)["results"]["test"]
    assert report(pinned)["hub_commits"] == {"tester/model": OLD_COMMIT}
    assert report(fit(*line, name="main"))["hub_commits"] == {"tester/model": COMMIT}
    assert json.loads((pinned / "export/adapter_config.json").read_text())["revision"] == OLD_COMMIT

    on_top = fit(*line, f"--model.model_name_or_path={pinned}/export", "--model.lr=0", name="on top")
    assert report(on_top)["results"]["test"] == pytest.approx(report(pinned)["results"]["test"])
    assert f"Set model.revision to {OLD_COMMIT}" in refused("fit", *line, "--name=run", "--ckpt_path=last")
    assert "cannot be found" in refused("fit", *line, "--model.revision=v2")
    assert "is a folder" in refused("fit", *line, "--model.revision=v1", "--model.model_name_or_path=old")


@pytest.mark.parametrize("how", ["declared", "outage"])
def test_a_cached_model_trains_without_the_hub(hub, monkeypatch, how):
    hub.add("tester/model", files_of(save_model()))
    line = *sft_line("tester/model", write_rows(chats())), *BRIEF
    online = report(fit(*line))
    go_offline(monkeypatch, hub, how)
    offline = report(fit(*line))
    assert (offline["results"]["test"], offline["hub_commits"]) == (online["results"]["test"], online["hub_commits"])
    assert ["The Hub did not answer" in warning for warning in offline["warnings"]] == [True] * (how == "outage")


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", "value_head.safetensors"])
def test_a_download_that_fails_is_never_taken_for_a_missing_file(hub, refused, capsys, monkeypatch, file):
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    export = fit(*ppo_line(save_model(), write_rows(prompts())), *BRIEF, *UNSCORED) / "export"
    GenerationConfig(eos_token_id=[0, 77]).save_pretrained(export)
    hub.add("tester/policy", files_of(export))
    line = *ppo_line("tester/policy"), *BRIEF, *UNSCORED
    hub.failing = file
    assert f"{file} of tester/policy could not be downloaded" in refused("fit", *line)
    if "value_head" in file:  # all the rest is in the cache by now
        hub.failing = ""
        assert "value_head.safetensors of tester/policy is not in the cache" in refused("fit", *line)
    hub.failing = None
    run = fit(*line, name="again")
    assert "The value head continues" in capsys.readouterr().out
    assert 77 in GenerationConfig.from_pretrained(run / "export").eos_token_id


@pytest.mark.parametrize("method", ["bitsandbytes", "mxfp4", "awq"])
@pytest.mark.parametrize("through", ["model", "adapter"])
def test_a_quantised_checkpoint_is_refused_before_its_weights_are_read(refused, method, through):
    settings = Path(save_model(), "config.json")
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"quantization_config": {"quant_method": method}})
    )
    Path("model/model.safetensors").unlink()
    shutil.copytree("model", "adapter", ignore=shutil.ignore_patterns("config.json"))
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "model"}')
    assert f"model is already quantised ({method}" in refused("fit", *sft_line(through, write_rows(chats())))
