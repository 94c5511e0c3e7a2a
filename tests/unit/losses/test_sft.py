"""SFT's loss and gradients, against a plain forward pass and against TRL."""

import math

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from litpolicy.datamodules import TextData
from litpolicy.lightning_modules import SFT
from support.models import chat, chats, save_model, write_rows
from support.running import QUIET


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


def test_the_model_is_in_training_mode_after_validating_and_answering():
    class Modes(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            modes.append((module.model.is_gradient_checkpointing, all(m.training for m in module.model.modules())))

    modes, module = [], SFT(save_model(), lora={"r": 2}, gradient_checkpointing=True, max_new_tokens=2)
    Trainer(max_steps=3, val_check_interval=1, callbacks=[Modes()], **QUIET).fit(
        module, datamodule=TextData(write_rows(chats()))
    )
    assert modes == [(True, True)] * 3
