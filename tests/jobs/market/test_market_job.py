import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from filelock import FileLock
from safetensors.numpy import load_file

from litpolicy.datamodules import market_observation
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import load_policy
from support.running import SMALL_IQL, cli, events, fit, report, scalars, weights
from support.tables.markets import table


@pytest.fixture(scope="module")
def trained():
    table(900).to_csv("market.csv", index=False)
    fit(*SMALL_IQL, "--data.path=market.csv", "--data.known_at_decision=[signal]", "--trainer.log_every_n_steps=4")
    return Path.cwd()


@pytest.fixture
def run(trained, tmp_path):
    """A copy of one trained run, which a test may change."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    return Path("runs/run/version_0")


def test_the_run_folder_holds_what_is_promised(run):
    names = {re.sub(r"tfevents.*", "", str(f.relative_to(run))) for f in run.rglob("[!.]*") if f.is_file()}
    export = {"model.safetensors", "config.json", "scaler.npz", "policy.onnx", "README.md", "train_report.json"}
    export |= {"values.safetensors"}
    expected = {"config.yaml", "events.out.", "train_report.json", "checkpoints/last.ckpt", "checkpoints/best.ckpt"}
    expected |= {"checkpoints/previous.ckpt", "report.html", "trades.csv"}
    assert names == expected | {f"export/{name}" for name in export}
    assert set(np.load(run / "export/scaler.npz")) == {"mean", "std", "reward_mean", "reward_std"}

    facts = report(run)
    assert facts == report(run / "export")
    assert (facts["format_version"], facts["algorithm"], facts["updates"], facts["device"]) == (2, "IQL", 10, "cpu")
    assert 0 < facts["seconds_per_update"] < facts["training_time_seconds"]
    baselines = {"logistic", "stay_out", "always_up", "random", "behaviour", "behaviour_cloning"}
    assert set(facts["results"]["baselines"]) == baselines
    losses = {"q_loss", "v_loss", "policy_loss", "advantage", "action_agreement"}
    market = {"total_return", "sharpe", "max_drawdown", "trades", "hit_rate"}
    tags = events(run).Tags()
    for split, metrics in {"train": losses | {"lr", "grad_norm"}, "val": losses | market, "test": market}.items():
        assert metrics <= set(facts["results"][split])
        assert {f"{split}/{name}" for name in metrics} <= set(tags["scalars"])
    assert set(tags["images"]) == {"test/equity", "policy/decisions", "policy/actions"}
    assert events(run).PluginTagToContent("hparams")
    assert (list(scalars(run, "train/lr")), list(scalars(run, "test/sharpe"))) == ([4, 5, 8, 10], [10])


def test_shares_are_percentages_for_people_and_fractions_in_json(run, capsys):
    scores = report(run)["results"]["test"]
    assert 0.1 < scores["hit_rate"] < 1
    shown = [f"{scores[name]:.1%}" for name in ("total_return", "max_drawdown", "hit_rate", "fees")]
    texts = [(run / name).read_text() for name in ("report.html", "export/README.md")]
    for command in (("test", "--config", run / "config.yaml"), ("compare", run)):
        capsys.readouterr()
        cli(*command)
        texts.append(capsys.readouterr().out)
    for text in texts:
        assert all(cell in text for cell in shown)
        assert re.search(rf"{scores['sharpe']:.4g}(?!%)", text)
    assert re.search(r"stay_out: total_return +0%", texts[-1])


def test_the_saved_config_repeats_the_run_in_a_new_folder(run):
    again = fit("--config", run / "config.yaml")
    assert again.name == "version_1"
    torch.testing.assert_close(weights(again), weights(run), rtol=0, atol=0)


@pytest.mark.parametrize(("command", "split"), [("validate", "val"), ("test", "test")])
def test_scoring_a_run_again_gives_its_reported_result(run, capsys, command, split):
    before = report(run)
    capsys.readouterr()
    cli(command, "--config", run / "config.yaml")
    assert f" {before['results'][split]['sharpe']:.4g}" in capsys.readouterr().out
    assert report(run) == before


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "deep/out.parquet"])
def test_predict_writes_an_action_for_each_row_in_the_tables_order(run, output):
    new = table(60, seed=5).astype({"outcome": object})
    new.loc[59, ["outcome", "price"]] = None  # the market that is open now
    new.loc[30, "signal"] = None
    new[::-1].to_csv("new.csv", index=False)
    cli("predict", "--config", run / "config.yaml", "--data.path=new.csv", "--output", output)
    read = {"csv": pd.read_csv, "jsonl": lambda f: pd.read_json(f, lines=True), "parquet": pd.read_parquet}
    actions = read[output.rpartition(".")[2]](output).fillna("")
    assert actions["row"].tolist() == list(range(60))
    assert (pd.to_datetime(actions["time"]) == pd.to_datetime(new["time"][::-1].to_numpy(), unit="s", utc=True)).all()
    assert actions["note"].tolist() == [""] * 29 + ["row left out"] + [""] * 27 + ["too little history"] * 3
    assert (actions["side"][actions["note"] != ""] == "stay_out").all()
    assert ((actions["value_stay_out"] == "") == (actions["note"] != "")).all()


def test_the_export_acts_as_predict_does_with_or_without_litpolicy(run):
    new = table(200, seed=5)
    new.to_csv("new.csv", index=False)
    cli("predict", "--config", run / "config.yaml", "--data.path=new.csv")
    predicted = pd.read_json(run / "predictions.jsonl", lines=True)
    policy, equity, peak, worst, observations = load_policy(run / "export"), 1.0, 1.0, 0.0, []
    for row, (side, stake) in enumerate(zip(predicted["side"], predicted["stake"], strict=True)):
        if row >= 150:
            latest = new[row - 10 : row + 1].astype(object)
            latest.loc[row, ["outcome", "price"]] = None
            observations.append(
                market_observation(run / "export", latest, drawdown=1 - equity / peak, max_drawdown=worst)
            )
        if stake:
            ask = new[f"{side}_ask"][row]
            equity *= 1 + stake * ((new["outcome"][row] == side) / (ask + 0.07 * ask * (1 - ask)) - 1)
            peak = max(peak, equity)
            worst = max(worst, 1 - equity / peak)
    expected = predicted["action"][150:].tolist()
    assert len(set(expected)) > 1
    assert [policy.act(observation) for observation in observations] == expected
    values = predicted[[f"value_{name}" for name in policy.action_names]][150:]
    np.testing.assert_allclose(values, policy.values(np.array(observations)), atol=1e-6)

    scaler, tensors = np.load(run / "export/scaler.npz"), load_file(run / "export/model.safetensors")
    x = ((np.array(observations) - scaler["mean"]) / scaler["std"]).clip(-10, 10)
    for layer in range(3):
        x = (np.maximum(x, 0) if layer else x) @ tensors[f"layers.{layer}.weight"].T + tensors[f"layers.{layer}.bias"]
    assert x.argmax(1).tolist() == expected
    with pytest.raises(UsageError, match="An observation has"):
        policy.act([1.0, 2.0])


def test_mistakes_in_using_a_run(run, refused):
    config = ("--config", run / "config.yaml")
    table().drop(columns="signal").to_csv("other.csv", index=False)
    assert "lacks signal" in refused("predict", *config, "--data.path=other.csv")
    assert "is the input" in refused("predict", *config, "--output=market.csv")
    assert ".jsonl" in refused("predict", *config, "--output=out.xlsx")
    assert "not those trained on" in refused("test", *config, "--data.stakes=[0.01]")
    assert "no test split" in refused("test", *config, "--data.test_fraction=0")
    with FileLock(run / ".lock"):
        assert "in use" in refused("fit", *config, "--ckpt_path=last")
    (run / "checkpoints/best.ckpt").write_bytes(b"cut")
    assert "best.ckpt is damaged" in refused("test", *config)


def test_files_from_a_later_release_are_refused(run, refused):
    file = run / "checkpoints/best.ckpt"
    checkpoint = torch.load(file, weights_only=True)
    checkpoint["litpolicy"]["format_version"] += 1
    torch.save(checkpoint, file)
    assert "Upgrade litpolicy" in refused("test", "--config", run / "config.yaml")
    Path("later.yaml").write_text("format_version: 99")
    assert "Upgrade litpolicy" in refused("fit", "--config=later.yaml")
    (run / "export/config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match="Upgrade litpolicy"):
        load_policy(run / "export")


def test_a_column_name_stays_text_in_the_model_card():
    table().to_csv("<img src=x>`.csv", index=False)
    card = (fit(*SMALL_IQL, "--data.path=<img src=x>`.csv", "--trainer.max_steps=1") / "export/README.md").read_text()
    assert "`` <img src=x>`.csv ``" in card
    assert yaml.safe_load(card.split("---")[1]) == {"tags": ["litpolicy", "iql"]}


@pytest.mark.parametrize(
    ("flags", "updates"),
    [
        (["--trainer.limit_train_batches=3"], 6),
        (["--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=1", "--trainer.num_sanity_val_steps=1"], 16),
        (["--trainer.logger=false", "--trainer.enable_progress_bar=false"], 16),
    ],
)
def test_trainer_flags_do_what_they_say(flags, updates):
    assert report(fit(*SMALL_IQL, *flags))["updates"] == updates


def test_max_time_ends_the_run_with_an_export(capsys):
    run = fit(*SMALL_IQL, "--trainer.max_epochs=-1", "--trainer.max_time=00:00:00:01")
    assert report(run / "export")["updates"] > 0
    assert "or until trainer.max_time" in capsys.readouterr().out


def test_validation_follows_its_interval_and_its_limit():
    run = fit(*SMALL_IQL, "--trainer.val_check_interval=4", "--trainer.limit_val_batches=1")
    trades = scalars(run, "val/trades")
    assert list(trades) == [4, 8, 12, 16]
    assert 0 < max(trades.values()) <= report(run)["dataset"]["splits"]["val"]["rows"] / 2


def test_fast_dev_run_leaves_nothing(capsys):
    cli("fit", *SMALL_IQL, "--trainer.fast_dev_run=true")
    assert "Trained for 1 update" in capsys.readouterr().out
    assert list(Path().iterdir()) == []
