"""What a market's run says, and what its export does, with nothing but the defaults."""

import math
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from lightning.pytorch import Trainer, seed_everything

from litpolicy.callbacks import EarlyStopping
from litpolicy.datamodules import MarketData, TransitionData, market_observation
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import IQL, load_policy
from support.running import QUIET, SMALL_EDGE, SMALL_IQL, cli, fit, report
from support.tables.markets import bars, with_signal

LINE = (*SMALL_EDGE, "--data.path=bars.csv", "--trainer.max_steps=60")


def trades(export):
    """Whether an export ever leaves `stay_out`, which its ONNX graph must agree on."""
    policy = load_policy(export)
    states = np.random.default_rng(0).normal(size=(200, len(policy.observation_names))).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(f"{export}/policy.onnx").run(None, {"observation": states})
    assert actions.any() == policy.act(states).any()
    return actions.any()


def test_a_gain_that_is_too_large_for_an_unlisted_column_is_not_an_edge(capsys):
    with_signal(bars(3000), 0.75).to_csv("bars.csv", index=False)
    run = fit(*LINE)
    results = report(run)["results"]
    assert (results["verdict"], list(results["suspects"])) == ("check for leaks", ["signal"])
    assert "check for leaks, because signal may know the future" in capsys.readouterr().out
    assert not trades(run / "export")
    cli("test", f"--config={run}/config.yaml", "--data.trusted_columns=[signal]")
    assert "Verdict: edge" in capsys.readouterr().out


def test_a_listed_signal_is_an_edge_whose_headline_states_the_assumed_ask(capsys):
    with_signal(bars(3000), 0.7, ahead=0).to_csv("bars.csv", index=False)
    run = fit(*LINE, "--data.known_at_decision=[signal]")
    assert report(run)["results"]["verdict"] == "edge"
    assert trades(run / "export")
    (headline,) = re.findall("On the test split.*", capsys.readouterr().out)
    assert "assumed ask of 0.51" in headline
    ask = report(run)["results"]["test"]["break_even_ask"]
    assert f"gone at an ask of {ask:.3f}" in headline
    placed = pd.read_csv(run / "trades.csv")
    profit = placed["stake"] * (placed["won"] / (ask + 0.07 * ask * (1 - ask)) - 1)
    assert np.log1p(profit).sum() == pytest.approx(0, abs=1e-4)
    with pytest.raises(UsageError, match=r"already closed.*signal"):
        market_observation(run / "export", "bars.csv")


def test_a_policy_that_fails_its_test_stays_out_wherever_it_acts(capsys):
    frame = with_signal(bars(3000), np.where(np.arange(3000) < 2400, 0.7, 0.5), ahead=0)
    frame.to_csv("bars.csv", index=False)
    run = fit(*LINE, "--data.known_at_decision=[signal]")
    results = report(run)["results"]
    assert (results["verdict"], results["takes_default_action"]) == ("no edge", False)
    assert not trades(run / "export")

    config = f"--config={run}/config.yaml"
    cli("predict", config, "--output=actions.csv")
    assert set(pd.read_csv("actions.csv")["side"]) == {"stay_out"}
    cli("export", config, "--output=again")
    assert not trades("again")
    cli("export", config, "--output=anyway", "--data.evidence_level=null")
    assert trades("anyway")
    capsys.readouterr()
    cli("test", config)
    assert results["test"]["trades"] > 100
    assert f" {results['test']['sharpe']:.4g}" in capsys.readouterr().out


def test_the_observation_for_bars_is_that_of_the_bar_that_comes_next():
    frame = bars(600)
    frame.to_csv("bars.csv", index=False)
    export = fit(*SMALL_IQL, "--data.path=bars.csv", "--trainer.max_steps=1") / "export"
    observation = market_observation(export, frame[:100])
    state = dict(zip(load_policy(export).observation_names, observation, strict=True))
    assert state["close:vs_open[-1]"] == pytest.approx(math.log(frame["close"][99] / frame["open"][99]))
    with_open_bar = pd.concat([frame[:100], frame[100:101][["date"]]])
    assert (market_observation(export, with_open_bar) == observation).all()


def test_the_classes_defaults_are_the_shipped_recipe():
    with_signal(bars(800), 0.5).to_csv("bars.csv", index=False)
    shipped = report(fit("--config=iql.yaml", "--data.path=bars.csv", "--trainer.max_steps=10"))["results"]
    seed_everything(42)
    model, data = IQL(), MarketData("bars.csv")
    trainer = Trainer(max_steps=10, check_val_every_n_epoch=5, callbacks=[EarlyStopping()], **QUIET)
    trainer.fit(model, datamodule=data)
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    assert scores["test/trades"] == 0
    assert scores["test/q_loss"] == pytest.approx(shipped["test"]["q_loss"])


def test_logs_keep_their_discount_and_a_given_setting_is_kept():
    model = IQL(hidden_dim=8)
    trainer = Trainer(max_steps=1, limit_val_batches=0, **QUIET)
    trainer.fit(model, datamodule=TransitionData(generated_steps=300))
    assert (model.gamma, model.sparsity, model.hparams["gamma"]) == (0.99, [], 0.99)

    model = IQL(gamma=0.99, sparsity=None)
    trainer = Trainer(max_steps=1, limit_val_batches=0, **QUIET)
    trainer.fit(model, datamodule=MarketData(generated_rows=600, history_length=2))
    trainer.save_checkpoint("last.ckpt")
    loaded = IQL.load_from_checkpoint("last.ckpt")
    assert (loaded.gamma, loaded.sparsity, loaded.hidden_dim) == (0.99, [], 32)
    assert not model.policy().act(np.random.default_rng(0).normal(size=(50, len(model.spaces.observations)))).any()
