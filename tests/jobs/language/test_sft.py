import pytest
import torch

from litpolicy.errors import UsageError
from litpolicy.lightning_modules import SFT
from support.callbacks import terminate_after
from support.models import chats, save_model, sft_line, write_rows
from support.running import UNSCORED, fit, scalars, weights


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.854, 0.5, 0.146]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_the_schedule_counts_updates(decay, expected):
    flags = ("--trainer.max_steps=6", "--trainer.accumulate_grad_batches=2", "--trainer.log_every_n_steps=1")
    flags += ("--model.warmup_steps=2", f"--model.lr_decay={decay}", *UNSCORED)
    run = fit(*sft_line(save_model(), write_rows(chats())), *flags)
    assert [rate * 100 for rate in scalars(run, "train/lr").values()] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("flag", ["--model.optimizer=adafactor", "--model.use_dropout=true"])
def test_a_terminated_run_resumes_to_the_same_weights(flag):
    line = (*sft_line(save_model("gpt2"), write_rows(chats())), flag, "--trainer.max_steps=7", "--ckpt_path=last")
    unbroken = fit(*line, name="unbroken")
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(4))
    resumed = fit(*line)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert scalars(resumed, "val/loss") == scalars(unbroken, "val/loss")


def test_a_lora_checkpoint_holds_no_base_weights_and_loads_strictly():
    run = fit(*sft_line(save_model(), write_rows(chats())), "--model.lora.r=2")
    stored = weights(run)
    assert stored
    assert all("lora_" in name for name in stored)
    module = SFT.load_from_checkpoint(run / "checkpoints/last.ckpt")
    torch.testing.assert_close(module.state_dict(), stored)
    stored.popitem()
    with pytest.raises(UsageError, match="do not fit"):
        module.load_state_dict(stored)


def test_mixed_precision_keeps_updates_that_bf16_would_swallow():
    model = save_model(dtype=torch.bfloat16)
    run = fit(*sft_line(model, write_rows(chats())), "--trainer.precision=bf16-mixed", "--model.lr=1e-5")
    norm = weights(run)["model.model.norm.weight"]
    assert (norm != 1).all()
    assert (norm.bfloat16() == 1).all()


def test_a_changed_weight_decay_is_applied_on_resume():
    line = (*sft_line(save_model(), write_rows(chats())), "--ckpt_path=last")
    before = weights(fit(*line))["model.lm_head.weight"].norm()
    assert (
        weights(fit(*line, "--trainer.max_steps=8", "--model.weight_decay=50"))["model.lm_head.weight"].norm()
        < 0.8 * before
    )
