import pytest
import torch

from support.callbacks import terminate_after
from support.jobs import on_two_processes
from support.running import fit, report, run_folder, weights
from support.tables.positions import SMALL_POSITIONS, ragged_panel


def test_positions_end_the_same_on_two_processes_and_after_a_stop():
    ragged_panel().to_csv("panel.csv", index=False)
    line = (*SMALL_POSITIONS, "--data.path=panel.csv", "--data.cost_bps=10", "--trainer.max_steps=12")
    line += ("--data.evidence_level=null", "--ckpt_path=last")
    whole = fit(*line, name="whole")
    on_two_processes("fit", *line, "--data.batch_size=128", "--name=two")
    torch.testing.assert_close(weights(run_folder("two")), weights(whole), rtol=0, atol=1e-3)
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(9))  # in the second epoch
    resumed = fit(*line)
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert report(resumed)["results"]["test"] == report(whole)["results"]["test"]
