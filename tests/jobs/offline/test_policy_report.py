"""The report's section on what an offline policy does."""

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Trainer

from litpolicy.callbacks import EarlyStopping, Report
from litpolicy.callbacks.reporting import policy_section
from litpolicy.datamodules import MarketData
from litpolicy.lightning_modules import IQL
from support.running import QUIET, SMALL_IQL, UNSCORED, events, fit, report

ATTACK = "<script>$x^$</script>"


def test_a_one_step_log_shows_the_category_that_decides():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"plan": rng.choice(["a", "b", "c"], 900), "age": rng.normal(40, 9, 900).round(1)})
    rows["action"] = rng.choice(["call", ATTACK], 900, p=[0.8, 0.2])
    rows["reward"] = ((rows["plan"] == "a") == (rows["action"] == "call")) + rng.normal(0, 0.1, 900)
    rows.to_csv("offers.csv", index=False)
    line = ("--config=iql_logs.yaml", "--data.path=offers.csv", "--data.one_step=true", "--data.test_fraction=0.3")
    run = fit(
        *line,
        "--model.gamma=0",
        "--model.hidden_dim=16",
        "--model.lr=0.02",
        "--model.tau=0.2",
        "--trainer.max_steps=60",
    )
    found = report(run)["policy"]
    assert (found["split"], found["rows"]) == ("test", report(run)["dataset"]["splits"]["test"]["transitions"])
    assert next(iter(found["importance"].items())) == ("plan", pytest.approx(4 / 9, abs=0.1))
    assert [found["actions"][side]["call"] for side in ("policy", "log")] == pytest.approx([1 / 3, 0.8], abs=0.1)
    page = (run / "report.html").read_text()
    assert "Most important: &#39;plan&#39;" in page
    assert "<script" not in page


@pytest.mark.parametrize(("flags", "split"), [((), "test"), (["--data.test_fraction=0"], "val"), (UNSCORED, "train")])
def test_it_is_drawn_once_from_the_best_rows_there_are(monkeypatch, flags, split):
    drawn, draw = [], policy_section.profile_figures
    monkeypatch.setattr(policy_section, "profile_figures", lambda profile: drawn.append(profile) or draw(profile))
    run = fit(*SMALL_IQL, *flags)
    assert [profile.split for profile in drawn] == [report(run / "export")["policy"]["split"]] == [split]
    assert len(events(run).Images("policy/decisions")) == 1
    assert 'alt="decisions"' in (run / "report.html").read_text()


def test_it_shows_the_kept_weights_whatever_the_order_of_the_callbacks(tmp_path):
    found = []
    for order in (1, -1):
        folder = tmp_path / str(order)
        callbacks = [EarlyStopping(monitor="val/q_loss", mode="max", patience=None), Report()][::order]
        trainer = Trainer(max_epochs=3, callbacks=callbacks, default_root_dir=folder, accelerator="cpu", **QUIET)
        data = MarketData(generated_rows=1500, history_length=3, evidence_level=None, batch_size=128, seed=0)
        trainer.fit(IQL(sparsity=None), datamodule=data)
        assert report(folder)["best_update"] < report(folder)["updates"]
        found.append(report(folder)["policy"])
    assert found[0] == found[1]
