import torch

from support.jobs import on_two_processes
from support.running import SMALL_EDGE, fit, weights


def test_sparse_iql_on_every_action_of_a_market_ends_on_two_processes_as_on_one():
    line = (*SMALL_EDGE, "--trainer.max_steps=12", "--trainer.check_val_every_n_epoch=1")
    one = fit(*line, name="one")
    on_two_processes("fit", *line, "--data.batch_size=256", "--name=two")
    torch.testing.assert_close(weights(one.parent.parent / "two/version_0"), weights(one), rtol=0, atol=1e-3)
