"""A limit that the user gives holds, and a shipped config's settings for its own data do not outlive that data."""

import shutil
from pathlib import Path

import pytest
import yaml

from litpolicy.datamodules import MarketData
from support.running import ROOT, SMALL_EDGE, cli, fit, report
from support.tables.markets import table


@pytest.fixture
def printed(capsys):
    """Return the settings that some arguments add up to, by names such as `model.lr`."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            cli("fit", *arguments, "--print_config")
        config = yaml.safe_load(capsys.readouterr().out)
        sections = {name: part.get("init_args", part) for name, part in config.items() if isinstance(part, dict)}
        return {f"{name}.{key}": value for name, part in sections.items() for key, value in part.items()}

    return run


HOUR = "00:01:00:00"
STORED = f"--config={ROOT}/tests/stored/v1/grpo/config.yaml"


@pytest.mark.parametrize(
    ("arguments", "limits"),
    [
        (("--config=iql.yaml", "--trainer.max_epochs", "3"), (-1, 3, None)),
        (("--config=iql.yaml", "--trainer.max_epoch=3"), (-1, 3, None)),
        (("--trainer.max_steps=7", "--config=iql.yaml"), (7, None, None)),
        (("--config=iql.yaml", "--trainer={max_epochs: 3}"), (-1, 3, None)),
        (("--config=iql.yaml", "--config=epochs.yaml"), (-1, 3, HOUR)),
        (("--config=iql.yaml", "--config=epochs.yaml", "--trainer.max_steps=9000"), (9000, None, HOUR)),
        (("--config=iql.yaml", f"--trainer.max_time={HOUR}"), (-1, None, HOUR)),
        (("--config=iql.yaml", "--trainer.max_epochs=3", "--trainer.max_steps=5"), (5, 3, None)),
        (("--config=iql.yaml", "--trainer.max_epochs", "-1"), (2000, -1, None)),
        (("--config=formula.yaml", "--trainer.max_steps=9000"), (9000, -1, None)),
        ((STORED, f"--trainer.max_time={HOUR}"), (4, None, HOUR)),
        ((STORED, "--trainer.max_epochs=3"), (-1, 3, None)),
    ],
)
def test_the_users_limit_replaces_a_configs(printed, arguments, limits):
    Path("epochs.yaml").write_text(f"trainer.max_epochs: 3\ntrainer.max_time: '{HOUR}'")
    settings = printed(*arguments)
    assert tuple(settings[f"trainer.max_{name}"] for name in ("steps", "epochs", "time")) == limits


def test_every_epoch_that_is_asked_for_is_trained(capsys):
    shutil.copy(ROOT / "configs/iql.yaml", "mine.yaml")
    Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace("max_steps: 2000", "max_steps: 2"))
    flags = [flag for flag in SMALL_EDGE[1:] if "max_steps" not in flag]
    assert report(fit("--config=mine.yaml", *flags, "--trainer.max_epochs=3"))["updates"] > 2
    assert "which is 3 epochs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--config=grpo.yaml",), {"model.max_new_tokens": 64}),
        (("--config=grpo.yaml", "--data.path=q.jsonl"), {"model.max_new_tokens": 256, "trainer.max_steps": 60}),
        (("--config=grpo.yaml", "--config=own.yaml"), {"model.max_new_tokens": 256}),
        (("--model.max_new_tokens=9", "--config=grpo.yaml"), {"model.max_new_tokens": 9}),
        (("--config=ppo.yaml", "--data.path=t.csv"), {"model.max_new_tokens": 32, "data.batch_size": 64}),
        (("--config=ppo.yaml", "--data=TextData"), {"model.max_new_tokens": 256, "early_stopping.monitor": None}),
        (("--config=sql_agent.yaml", "--config=own.yaml"), {"model.max_turns": None, "model.pass_reward": None}),
        ((STORED, "--data.path=other.jsonl"), {"model.max_new_tokens": 6}),
    ],
)
def test_a_demos_settings_go_with_its_data(printed, arguments, expected):
    Path("own.yaml").write_text("data: {class_path: TextData, init_args: {path: rows.jsonl}}")
    if arguments[0].startswith("--model"):
        arguments = "--model=GRPO", *arguments
    settings = printed(*arguments)
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_people_type_it(encoding, printed, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    table(400).to_csv("my März data.csv")
    text = "# März\r\nmodel:\r\n\xa0\xa0lr: 1e-4\r\n  max_grad_norm: ~\r\ndata:\r\n  path: ~/my März data.csv\r\n"
    Path("my config.yaml").write_bytes(text.encode(encoding))
    settings = printed("--config=iql.yaml", "--config", "my config.yaml")
    assert (settings["model.lr"], settings["model.max_grad_norm"]) == (1e-4, None)
    assert MarketData(settings["data.path"], history_length=3).describe()["rows"] == 400
