import subprocess
from pathlib import Path

import pytest

from support.models import chats, write_rows
from support.running import SMALL_IQL, cli, command
from support.tables import logs
from support.tables.markets import table


def changed(column, value, row=10):
    frame = table().astype(object)
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (table().drop(columns="outcome"), "data.columns.outcome. It has: time, up_ask"),
        (table().drop(columns="time"), "no time column"),
        (table().drop(columns="down_ask"), "one side only"),
        (changed("outcome", "void"), "bad.csv, line 12: unknown outcome 'void'"),
        (changed("time", table()["time"][9]), "bad.csv, line 12: duplicate time"),
        (changed("time", "noon"), "line 12: 'noon' in column 'time'"),
        (table().assign(up_ask=51), "'up_ask' is not a price strictly between 0 and 1"),
        (table(40), "too few rows"),
        (table(1), "too few rows"),
        (table(50, 2).assign(market_id="btc"), "ends Up in some rows and Down in others"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table(refused, frame, expected):
    frame.to_csv("bad.csv", index=False)
    assert expected in refused("fit", *SMALL_IQL, "--data.path=bad.csv")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--data.path=missing.csv", "missing.csv does not exist"),
        ("--data.known_at_decision=[flow]", "lacks flow"),
        ("--data.columns.tme=time", "no role tme"),
        ("--data.test_fraction=1.5", "data.test_fraction"),
        ("--data.stakes=[5]", "data.stakes"),
        ("--model.expectil=0.8", "Did you mean model.expectile?"),
        ("--trainer.max_epoch_s=1", "Did you mean trainer.max_epochs?"),
        ("--model.lr=fast", "model.lr: Expected a float. Got value: fast"),
        ("--model.expectile=1", "model.expectile"),
        ("--model=IQLL", "IQLL"),
        ("--trainer.precision=16-true", "bf16-mixed"),
        ("--trainer.strategy=ddp_spawn", "trainer.strategy"),
        ("--trainer.accelerator=abacus", "abacus"),
        ("--trainer.val_check_interval=500", "trainer.val_check_interval"),
        ("--trainer.limit_val_batches=0.01", "limit_val_batches"),
        ("--trainer.overfit_batches=1", "limit_train_batches"),
        ("--early_stopping.monitor=test/sharpe", "not a validation metric"),
        ("--early_stopping.monitor=val/profit", "sharpe"),
        ("--ckpt_path=none.ckpt", "none.ckpt does not exist"),
        ("--config=iqll.yaml", "The shipped ones are: dpo.yaml, formula.yaml, grpo.yaml"),
        ("--data=TraderData", "IQL cannot learn from TraderData. Use --data MarketData"),
        ("--name=../up", "plain folder name"),
    ],
)
def test_a_bad_flag(refused, flag, expected):
    assert expected in refused("fit", *SMALL_IQL, flag)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model:\n  init_args:\n    gama: 0.9", "Did you mean model.gamma?"),
        ("trainer:\n  max_epoch: 3", "Did you mean trainer.max_epochs?"),
        ("early_stoping:\n  patience: 3", "early_stopping"),
        ("early_stopping:", "has nothing under it"),
        ("trainer: [", "not valid YAML"),
        ("just words", "must hold keys"),
        ("trainer:\n\tmax_epochs: 3", "line 2 is not valid YAML"),
        ("trainer:\n  max_epochs: 3\ntrainer:\n  devices: 1", "the key trainer is given twice"),
        ('data:\n  path: "C:\\Users\\me.csv"', "single quotes"),
    ],
)
def test_a_bad_config(refused, text, expected):
    Path("mine.yaml").write_text(text)
    assert expected in refused("fit", *SMALL_IQL, "--config=mine.yaml")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--config sft.yaml --data TextData", "Set data.path"),
        ("--config sft.yaml --data.path chat.jsonl", "--data TextData"),
        ("--config grpo.yaml --data.path chat.jsonl", "--data TextData"),
        ("--config ppo.yaml --data.path chat.jsonl", "--data TextData"),
        ("--config iql.yaml --data.path log.csv", "iql_logs.yaml"),
        ("--config iql.yaml --data.path log.h5", "iql_logs.yaml"),
        ("--config iql.yaml --data.path book.xlsx", "cannot be read as a workbook"),
        ("--config sft.yaml --lr 1e-4", "Did you mean model.lr?"),
        ("--config sft.yaml --model.learning_rate 1e-4", "Did you mean model.lr?"),
        ("--config grpo.yaml --model.beta 0.1", "Did you mean model.kl_coef?"),
        ("--config grpo.yaml --model.batch_size 2", "Did you mean data.batch_size?"),
        ("--config grpo.yaml --data TextData --data.path chat.jsonl", "Set model.rewards"),
        ("--config grpo.yaml --model mine.Mine", "mine"),
        ("--config sft.yaml --model.model_name_or_path ./nowhere", "does not exist"),
        ("--config sft.yaml --model.ppo_epochs 2", "model.ppo_epochs"),
        ("sft.yaml", "--config"),
        ("", "--config"),
    ],
)
def test_a_first_attempt(refused, line, expected):
    write_rows(chats(), "chat.jsonl")
    logs.table(logs.episodes()).to_csv("log.csv")
    Path("book.xlsx").touch(), Path("log.h5").touch()
    assert expected in refused("fit", *line.split())


def test_an_untrained_policy_cannot_be_tested(refused):
    assert "RUN/config.yaml" in refused("test", *SMALL_IQL)


def test_the_script_itself_exits_with_2_and_one_line():
    result = subprocess.run(
        command("fit", *SMALL_IQL, "--data.path=no.csv"), capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (2, "", "Error: data.path: no.csv does not exist.\n")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "fit --config iql.yaml"),
        (["fit", "--help"], "--help_all"),
        (["fit", "--help_all"], "--early_stopping.min_delta"),
        (["fit", "--model.help", "IQL"], "The discount"),
        (["fit", "--data.help", "MarketData"], "known_at_decision"),
    ],
)
def test_help(capsys, arguments, expected):
    with pytest.raises(SystemExit, match="0"):
        cli(*arguments)
    assert expected in capsys.readouterr().out
