import json
import shlex
from pathlib import Path

import pytest

from support.jobs import on_two_processes
from support.manual import blocks, commands, small
from support.models import grpo_line, ppo_line, prompts, save_model, write_rows
from support.rollouts.judge import judge_server, saying
from support.running import ROOT, cli, fit, report, rollouts, scalars

KEY = "sk-judge-9876543210"
PAGE = ROOT / "docs/language/judges.md"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    with judge_server() as server:
        server.key = KEY
        yield server


def judged_line(server, line=grpo_line):
    arguments = {"base_url": server.url, "model": "grader", "rubric": "Long answers are good."}
    entry = json.dumps({"class_path": "litpolicy.tasks.rewards.Judge", "init_args": arguments})
    rows = [row | {"reference": f"good {row['number']}"} for row in prompts()]
    return line(save_model(), write_rows(rows), entry)


def checked_rollouts(run):
    """Require that each answer has the reward that goes with its reason, and that no file holds the key."""
    lines = [json.loads(line) for file in run.glob("rollouts/*.jsonl") for line in file.read_text().splitlines()]
    assert all(line["reward"] == int(line["extra/Judge/reason"].split()[2]) % 11 / 10 for line in lines)
    assert not [file for file in Path().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert set(scalars(run, "train/logged/Judge/failures").values()) == {0}
    assert set(scalars(run, "train/logged/Judge/prompt_tokens").values()) == {100}
    return lines


def test_no_answer_loses_its_reward_when_one_request_in_ten_is_refused_or_the_run_is_resumed(server, capsys):
    server.refuse_every = 10
    run = fit(*judged_line(server), "--data.batch_size=4", "--trainer.max_steps=2")
    cli("fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=3")
    assert len(checked_rollouts(run)) == 3 * 4 * 3
    assert server.refused >= 5
    assert min(scalars(run, "train/logged/Judge/requests").values()) > 1
    asked = [case for case in server.cases if "reference" in case]
    assert len(asked) >= len(server.cases) - 3  # the trials
    assert all(case["prompt"][-1]["content"].rstrip("!")[4:] == case["reference"][5:] for case in asked)
    assert KEY not in str(capsys.readouterr())


@pytest.mark.parametrize("line", [grpo_line, ppo_line])
def test_replies_without_a_score_are_counted_beside_the_means_and_are_not_in_them(server, line):
    server.reply = lambda case: saying("Lovely!" if len(server.requests) % 3 == 0 else '{"score": 7}')
    flags = "--trainer.max_steps=2", "--data.val_fraction=0.3", "--data.test_fraction=0.3"
    run = fit(*judged_line(server, line), *flags)
    results = report(run)["results"]
    for split in ("train", "val", "test"):
        assert results[split]["reward"] == results[split]["reward/Judge"] == pytest.approx(0.7)
        assert 0 <= results[split]["ungraded"] < 1
    assert results["test"]["sampled_reward"] == pytest.approx(0.7)
    ungraded = [one for one in rollouts(run) if "ungraded" in one]
    assert ungraded
    assert all(one["reward"] is None and "ranked_as" not in one for one in ungraded)
    assert sum("no score" in warning or "None" in warning for warning in report(run)["warnings"]) == 1


def test_two_processes_share_a_judge(server):
    on_two_processes("fit", *judged_line(server), "--data.batch_size=2", "--trainer.max_steps=2")
    assert len(checked_rollouts(Path("runs/grpo/version_0"))) == 2 * 4 * 3


def test_the_manual_s_job_runs_and_a_wrong_key_ends_it_at_once(server, monkeypatch, capsys):
    (config,) = blocks(PAGE, "yaml")
    (command,) = commands(PAGE)
    Path("judge.yaml").write_text(config.replace("http://127.0.0.1:8000/v1", server.url))
    save_model(), write_rows(prompts(), "prompts.jsonl")
    cli(*small(shlex.split(command)[2:]), "--trainer.log_every_n_steps=1")
    assert checked_rollouts(Path("runs/grpo/version_0"))
    monkeypatch.setenv("JUDGE_API_KEY", "sk-wrong-0123456789")
    server.requests.clear()
    with pytest.raises(SystemExit, match="2"):
        cli(*small(shlex.split(command)[2:]), "--model.on_reward_error=skip")
    assert "refuses our credentials. Set JUDGE_API_KEY" in capsys.readouterr().err
    assert len(server.requests) == 1
