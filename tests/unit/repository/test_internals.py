"""What we rely on in other libraries' private parts. After an upgrade, a failure here names the part that moved."""

import signal
from pathlib import Path

import psutil
import pytest
import torch
from lightning.fabric.utilities import distributed
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM

from litpolicy.command_line.parsing.jsonargparse_internals import keys_of, prefer_whole_numbers
from litpolicy.datamodules import MarketData
from litpolicy.lightning_modules import IQL
from litpolicy.lm.hub.lora import is_recurrent
from litpolicy.runtime.internals import lightning_internals, torch_internals, transformers_internals
from support.lm.engines import engine_for
from support.models import config, save_model
from support.running import QUIET


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_multiplies_plain_and_packed_weights():
    x, weight, bias = torch.randn(3, 8), torch.randn(5, 8), torch.randn(5)
    assert torch_internals.has_onednn_linear()
    for form in (weight, torch_internals.onednn_packed(weight, 16)):
        torch.testing.assert_close(torch_internals.onednn_linear(x, form, bias), functional.linear(x, weight, bias))


def test_the_cpus_attention_kernels_equal_the_public_function():
    inputs = [torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(3)]
    bias, grad = torch.randn(5, 5), torch.randn(1, 2, 5, 8)
    expected = functional.scaled_dot_product_attention(*inputs, bias, scale=0.3)
    output, log_sum = torch_internals.cpu_attention(inputs, bias, 0.3)
    gradients = torch_internals.cpu_attention_backward(grad, inputs, output, log_sum, bias, 0.3)
    torch.testing.assert_close((output, *gradients), (expected, *torch.autograd.grad(expected, inputs, grad)))


def test_the_backward_kernels_equal_autograd():
    x, weight, grad = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(3, 8)
    (expected,) = torch.autograd.grad(functional.silu(x), x, grad)
    torch.testing.assert_close(torch_internals.silu_backward(grad, x), expected)
    scale = (x.var(1, correction=0, keepdim=True) + 1e-5).rsqrt()
    found = torch_internals.layer_norm_backward(grad, x, x.mean(1, keepdim=True), scale, weight, for_weight=True)
    torch.testing.assert_close(found, torch.autograd.grad(functional.layer_norm(x, [8], weight), (x, weight), grad))


@pytest.mark.parametrize("skip", [False, True])
def test_a_fused_optimiser_skips_its_step_on_a_flag(skip):
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.AdamW([weight], fused=True)
    with torch_internals.skipping_step_if(optimizer, torch.tensor(skip)):
        optimizer.step()
    assert (bool(weight.any()), optimizer.state[weight]["step"].item()) == (not skip, int(not skip))


def test_the_compilers_limit_and_ddps_list_are_still_read():
    with torch_internals.recompile_limit(77):
        assert torch._dynamo.config.recompile_limit == 77
    ours, theirs = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    torch_internals.hide_from_ddp(ours, ["bias"])
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(theirs, ["bias"])
    assert vars(ours).keys() == vars(theirs).keys()


def test_a_kernel_that_torch_has_lost_closes_only_its_fast_path(monkeypatch):
    def gone(*arguments):
        raise AttributeError("'_OpNamespace' 'aten' object has no such attribute")

    monkeypatch.setattr("litpolicy.lm.kernels.attention.cpu_blocks.cpu_attention", gone)
    engine, (warning,) = engine_for("llama")
    assert "runs on padded rows" in warning
    assert engine.head is not None


def test_transformers_switches_its_attention_and_marks_its_models():
    def noted(module, query, *arguments, mine, **options):
        calls.append(mine)
        return query.transpose(1, 2), None

    calls = []
    llama, mamba, bloom = (AutoModelForCausalLM.from_config(config(name)) for name in ("llama", "mamba", "bloom"))
    assert transformers_internals.attention_of(llama.config) == "sdpa"
    AttentionInterface.register("noted", noted)
    transformers_internals.set_attention(llama.config, "noted")
    llama(torch.tensor([[1, 2]]), mine="ours")
    assert calls == ["ours", "ours"]
    assert list(map(transformers_internals.attention_is_replaceable, (llama, bloom))) == [True, False]
    assert list(map(is_recurrent, (llama, mamba))) == [False, True]


def test_transformers_can_read_weights_without_mapping_their_file():
    def mapped():
        return any(part.path.endswith(f"{folder}/model.safetensors") for part in psutil.Process().memory_maps())

    folder = save_model(folder="unmapped")
    with transformers_internals.reading_unmapped():
        model = AutoModelForCausalLM.from_pretrained(folder)
    assert not mapped()
    usual = AutoModelForCausalLM.from_pretrained(folder)
    assert mapped()
    torch.testing.assert_close(model.state_dict(), usual.state_dict())


def test_the_trainers_undeclared_attributes():
    mine = Callback()
    trainer = Trainer(callbacks=[mine], log_every_n_steps=7, overfit_batches=1, accelerator="cpu", **QUIET)
    assert (lightning_internals.logging_period(trainer), lightning_internals.overfits(trainer)) == (7, True)
    assert lightning_internals.is_trial(Trainer(fast_dev_run=True, **QUIET)) != lightning_internals.is_trial(trainer)
    with lightning_internals.unobserved(trainer):
        assert trainer.callbacks == []
    assert lightning_internals.callbacks_of(trainer) == [mine]
    lightning_internals.set_root_folder(trainer, Path.cwd() / "elsewhere")
    assert Path(trainer.default_root_dir).name == "elsewhere"
    assert isinstance(lightning_internals.cluster_of(trainer), LightningEnvironment)
    assert callable(distributed._destroy_dist_connection)


def test_the_trainers_processes():
    ddp, spawn = (Trainer(strategy=name, devices=2, accelerator="cpu", **QUIET) for name in ("ddp", "ddp_spawn"))
    assert list(map(lightning_internals.starts_processes_as_commands, (ddp, spawn))) == [True, False]
    ddp.strategy.launcher.procs.append("child")
    assert (lightning_internals.stop_watching_children(ddp), ddp.strategy.launcher.procs) == (["child"], [])


def test_the_trainers_loops():
    class Steer(Callback):
        def setup(self, trainer, module, stage):
            lightning_internals.before_training(trainer, lambda: lightning_internals.run_validation(trainer))

        def on_validation_end(self, trainer, module):
            seen.append("validated")

        def on_train_batch_start(self, trainer, *arguments):
            seen.append(lightning_internals.training_position(trainer))

        def on_train_end(self, trainer, module):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            lightning_internals.forget_signal_handler(trainer, signal.SIGTERM)

    seen, data = [], MarketData(generated_rows=600, history_length=2, batch_size=32)
    trainer = Trainer(callbacks=[Steer()], max_epochs=2, limit_train_batches=2, num_sanity_val_steps=0, **QUIET)
    trainer.fit(IQL(hidden_dim=4), datamodule=data)
    assert seen == ["validated", (0, 0), (0, 1), "validated", (1, 0), (1, 1), "validated"]
    assert lightning_internals.datamodule_of(trainer) is data
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN


def test_the_parser_lists_its_keys_and_keeps_whole_numbers():
    parser = LightningArgumentParser()
    parser.add_lightning_class_args(Trainer, "trainer")
    prefer_whole_numbers(parser)
    assert "trainer.max_steps" in keys_of(parser)
    given = parser.parse_args(["--trainer.limit_val_batches=1", "--trainer.limit_test_batches=1.0"]).trainer
    assert (type(given.limit_val_batches), type(given.limit_test_batches)) == (int, float)
