import pandas as pd
import pytest

from support.lm.gpus import GPU
from support.running import cli, fit, report
from support.tables.positions import SMALL_POSITIONS


def test_positions_are_learned_on_a_gpu_as_on_a_cpu():
    line = (*SMALL_POSITIONS, "--trainer.max_steps=18", "--model.policy_update_freq=2", "--data.evidence_level=null")
    on_cpu, run = report(fit(*line, name="cpu")), fit(*line, *GPU, name="gpu")
    on_gpu = report(run)
    assert len(on_gpu["warnings"]) == 1  # that the bars are generated; so its updates were replayed as graphs
    assert on_gpu["results"]["train"] == pytest.approx(on_cpu["results"]["train"], rel=1e-2, abs=1e-3)
    assert on_gpu["results"]["baselines"] == on_cpu["results"]["baselines"]
    cli("predict", f"--config={run}/config.yaml", "--output=positions.csv")
    assert len(pd.read_csv("positions.csv")) == 3000
