import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import SFT
from support.callbacks import terminate_after
from support.jobs import on_two_processes
from support.models import chat, chats, save_model, sft_line, write_rows
from support.running import QUIET, fit, report, scalars, weights


class Gradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.found = {name: p.grad.clone() for name, p in module.model.named_parameters() if p.requires_grad}


def one_update(rows, accumulate=1, **settings):
    module, seen = SFT("model", **{"lr": 0.0, **settings}), Gradients()
    data = TextData(write_rows(rows), batch_size=len(rows) // accumulate, val_fraction=0, test_fraction=0)
    options = {"max_steps": 1, "accumulate_grad_batches": accumulate, "accelerator": "cpu", **QUIET}
    Trainer(callbacks=[seen], **options).fit(module, datamodule=data)
    return module, seen.found


@pytest.mark.parametrize("lora", [None, {"r": 2, "init_lora_weights": False}], ids=["all", "lora"])
@pytest.mark.parametrize(
    ("family", "accumulate", "budget"), [("qwen2", 1, 999), ("qwen2", 3, 70), ("gpt2", 12, 1), ("bloom", 4, 150)]
)
def test_every_token_weighs_the_same_however_the_update_is_split(family, accumulate, budget, lora):
    save_model(family)
    rows = [{"prompt": chat(f"say {i}"), "completion": "ha " * (1 + i * i % 7)} for i in range(12)]
    module, found = one_update(rows, accumulate, max_tokens_per_pass=budget, lora=lora)

    tokenizer, model, losses = AutoTokenizer.from_pretrained("model"), module.lm.engine.plain(), []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=True)["input_ids"]
        ids = torch.tensor(prompt + tokenizer.encode(row["completion"] + "<|im_end|>"))
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    loss = torch.cat(losses).mean()
    loss.backward()
    assert module.record.results["train"]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert module.record.results["train"]["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-4)
    torch.testing.assert_close(
        found, {n: p.grad for n, p in model.named_parameters() if p.requires_grad}, rtol=0, atol=1e-5
    )


def test_loss_and_gradients_equal_trl():
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    save_model()
    rows = [{"prompt": f"say {i}:", "completion": " ha" * (1 + i % 3)} for i in range(6)]
    module, found = one_update(rows)
    settings = SFTConfig(
        "trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], per_device_train_batch_size=6
    )
    peer = SFTTrainer(AutoModelForCausalLM.from_pretrained("model"), settings, train_dataset=Dataset.from_list(rows))
    loss = peer.compute_loss(peer.model, next(iter(peer.get_train_dataloader())))
    loss.backward()
    assert module.record.results["train"]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(found, {name: p.grad for name, p in peer.model.named_parameters()}, rtol=0, atol=1e-5)


def test_dropout_and_the_router_loss_are_off_unless_asked_for():
    save_model("mixtral", attention_dropout=0.5, output_router_logits=True)
    router = "model.layers.0.mlp.gate.weight"
    plain = one_update(chats(4))[1][router]
    torch.testing.assert_close(one_update(chats(4), max_tokens_per_pass=1)[1][router], plain)
    assert not torch.allclose(one_update(chats(4), use_dropout=True)[1][router], plain, atol=1e-5)
    module, balanced = one_update(chats(4), router_loss_coef=1.0)
    assert not torch.allclose(balanced[router], plain, atol=1e-5)
    assert module.record.results["train"]["router_loss"] > 0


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
    run = fit(
        *sft_line(save_model(), write_rows(chats())), *flags, "--model.warmup_steps=2", f"--model.lr_decay={decay}"
    )
    assert [rate * 100 for rate in scalars(run, "train/lr").values()] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("flag", ["--model.lora.r=2", "--model.optimizer=adafactor", "--model.use_dropout=true"])
def test_a_terminated_run_resumes_to_the_same_weights(flag):
    line = (*sft_line(save_model("gpt2"), write_rows(chats())), flag, "--trainer.max_steps=7", "--ckpt_path=last")
    unbroken = fit(*line, name="unbroken")
    with pytest.raises(SystemExit, match="143"):
        fit(*line, *terminate_after(4))
    resumed = fit(*line)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert scalars(resumed, "val/loss") == scalars(unbroken, "val/loss")


def test_two_processes_train_as_one_even_when_one_has_no_rows():
    line = (*sft_line(save_model(), write_rows(chats(21))), "--model.lora.r=2", "--model.gradient_checkpointing=true")
    alone = fit(*line)
    assert report(alone)["dataset"]["splits"] == {"train": 19, "val": 1, "test": 1}
    on_two_processes("fit", *line, "--data.batch_size=4", "--trainer.strategy=ddp")
    shared = Path("runs/sft/version_0")
    torch.testing.assert_close(weights(shared), weights(alone), rtol=0, atol=1e-4)
    for split in ("train", "val", "test"):
        assert report(shared)["results"][split] == pytest.approx(report(alone)["results"][split], rel=1e-3)


def test_the_model_is_in_training_mode_after_validating_and_answering():
    class Modes(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            modes.append((module.model.is_gradient_checkpointing, all(m.training for m in module.model.modules())))

    modes, module = [], SFT(save_model(), lora={"r": 2}, gradient_checkpointing=True, max_new_tokens=2)
    Trainer(max_steps=3, val_check_interval=1, callbacks=[Modes()], **QUIET).fit(
        module, datamodule=TextData(write_rows(chats()))
    )
    assert modes == [(True, True)] * 3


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
