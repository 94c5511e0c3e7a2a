"""One algorithm object that meets several DataModules, or a user's own attributes, under a stock Trainer."""

import shutil

import pandas as pd
import pytest
from lightning.pytorch import Trainer

from litpolicy.datamodules import SymbolicData, TextData
from litpolicy.errors import is_between_updates
from litpolicy.lightning_modules import GRPO, SFT
from litpolicy.rollouts import Collector
from support.models import chat, chats, save_model
from support.running import QUIET, ROOT


def trainer(**settings):
    return Trainer(accelerator="cpu", num_sanity_val_steps=0, **QUIET, **settings)


def test_the_split_rule_of_a_stored_run_does_not_pass_to_new_data():
    shutil.copytree(ROOT / "tests/stored/v1/model", "model")
    model = SFT.load_from_checkpoint(ROOT / "tests/stored/v1-programs/sft/checkpoints/last.ckpt", weights_only=True)
    rows = [{"messages": chat(f"q{number}", "a", system=system)} for number in range(30) for system in "abc"]
    data = TextData(pd.DataFrame(rows), val_fraction=0.2)
    trainer(max_steps=1, limit_val_batches=0).fit(model, data)
    train, val = (set(data.text_splits.file_rows(split) // 3) for split in ("train", "val"))
    assert val
    assert not train & val


def test_later_data_brings_its_environment_and_subclasses_keep_their_own_names():
    class Notebook:
        def reset(self):
            pass

    class Mine(SFT):
        def __init__(self, model_name_or_path):
            super().__init__(model_name_or_path, max_new_tokens=2)
            self.processes = self.world = self.encoder = self.evaluate = self.measure = self.weights = 4

    class WithEnvironment(TextData):
        def __init__(self, path):
            super().__init__(path)
            self.splits = 4

        def environment_factory(self):
            return Notebook

    model = Mine(save_model())
    trainer().validate(model, TextData(pd.DataFrame(chats())), verbose=False)
    (table,) = trainer().predict(model, WithEnvironment(pd.DataFrame(chats(2))))
    assert set(table["ended"]) <= {"answer", "cut_off"}


def test_a_failure_of_the_control_leaves_weights_that_have_not_stepped(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("the control failed")

    monkeypatch.setattr(Collector, "answer", fail)
    model = GRPO("scratch", num_generations=4, max_new_tokens=8, evaluate_before=False)
    data = SymbolicData(operators=["+", "*"], grammar=True, search=True, control=True, rows=2, batch_size=1)
    running = trainer(max_steps=1)
    with pytest.raises(RuntimeError, match="the control failed") as failure:
        running.fit(model, data)
    assert is_between_updates(failure.value)
    assert not running.optimizers[0].state
