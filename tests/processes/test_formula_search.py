from pathlib import Path

import numpy as np
import pytest

from support.callbacks import terminate_after
from support.jobs import on_two_processes, outcome
from support.running import fit, report

LINE = (
    *("--config=formula.yaml", "--data.path=table.csv", "--data.rows=8", "--data.repeat_cost=0.2"),
    *("--model.num_generations=16", "--trainer.max_steps=3", "--trainer.val_check_interval=2", "--ckpt_path=last"),
    *("--data.operators=[+, '*', /, exp]", "--model.max_new_tokens=12", "--data.mutations=40"),
)


def test_a_search_resumes_exactly_and_is_the_same_on_two_processes():
    a, b, noise = np.random.default_rng(0).uniform(1, 5, (3, 50))
    np.savetxt("table.csv", np.c_[a, b, a / b + noise / 30], delimiter=",", header="a,b,y", comments="")
    line = *LINE, "--data.batch_size=2"
    whole = fit(*line, name="whole")
    assert report(whole)["results"]["train"]["grad_norm"] > 0
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(2))
    assert outcome(fit(*line)) == outcome(whole)
    on_two_processes("fit", *LINE, "--data.batch_size=1", "--name=two")
    two = Path("runs/two/version_0")
    assert (two / "export/expressions.json").read_text() == (whole / "export/expressions.json").read_text()
    assert report(two)["results"]["baselines"] == report(whole)["results"]["baselines"]
