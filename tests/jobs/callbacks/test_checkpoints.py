"""A checkpoint that is damaged, cannot be written, or no longer fits its base."""

from pathlib import Path

import pytest
import torch

from support.callbacks import terminate_after
from support.jobs import job, plain_sft
from support.models import save_model
from support.running import cli, last_update, run_folder, stops, weights


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_offered(refused):
    cli(*plain_sft(), "--name=whole")
    stops(143, *plain_sft(), *terminate_after(7), "--name=run")
    last = run_folder("run") / "checkpoints/last.ckpt"
    whole, flipped = last.read_bytes(), bytearray(last.read_bytes())
    flipped[whole.index(next(iter(weights(run_folder("run")).values())).numpy().tobytes())] ^= 1
    for damaged in (whole[:-999], flipped):
        last.write_bytes(damaged)
        message = refused(*plain_sft(), "--name=run")
        assert f"{last} is damaged" in message
        assert "from update 4" in message
    cli(*plain_sft(), "--name=again", *message.split()[-2:])
    torch.testing.assert_close(weights(run_folder("again")), weights(run_folder("whole")), rtol=0, atol=0)


def test_a_full_disk_keeps_the_last_good_checkpoint(refused, monkeypatch):
    save = torch.save

    def fills_up(checkpoint, file):
        if checkpoint["global_step"] < 8:
            return save(checkpoint, file)
        Path(file).write_bytes(b"half")
        return save(checkpoint, "/dev/full")

    monkeypatch.setattr(torch, "save", fills_up)
    assert "The earlier checkpoints are intact" in refused(*plain_sft(), "--name=run")
    assert last_update(run_folder("run")) == 4
    assert not list(run_folder("run").rglob("*.partial"))


@pytest.mark.parametrize("algorithm", ["sft", "ppo"])
def test_a_changed_base_or_reference_is_noticed(refused, algorithm):
    stops(143, *job(algorithm), *terminate_after(2), "--name=run")
    save_model(initializer_range=0.101)
    assert "The weights in model have changed" in refused(*job(algorithm), "--name=run")
