"""The examples that the manual shows, taken from its pages."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from support.models import save_model, write_rows
from support.running import ROOT, cli, report


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("rows", ["made up", "gsm8k"])
def test_train_on_your_own_reward(request, rows):
    (source,), (command,) = blocks("rewards.md", "python"), blocks("rewards.md", "sh")
    assert len(source.splitlines()) <= 10
    Path("numeric.py").write_text(source)
    answers = [[{"content": text}] for text in ("2 + 2 is 1,200.", "-3.0", "none", "1200 or 7")]
    golds = ["so 600*2\n#### 1200", "#### -3", "#### 5", "#### 1,200"]
    assert runpy.run_path("numeric.py")["correct"](answers, golds) == [1, 1, 0, 0]

    if rows == "gsm8k":
        Path("train.jsonl").symlink_to(request.getfixturevalue("real_data") / "gsm8k/train.jsonl")
    else:
        write_rows([{"question": f"{i} % 9?", "answer": f"#### {i % 9}"} for i in range(200)], "train.jsonl")
    small = (f"--model.model_name_or_path={save_model()}", "--model.max_new_tokens=30", "--trainer.max_steps=8")
    cli(*shlex.split(command.replace("\\\n", ""))[2:], *small, "--data.max_rows=200")
    train = report(Path("runs/grpo/version_0"))["results"]["train"]
    assert 0 <= train["reward/correct"] < 0.5
    assert train["reward/correct"] > 0 or rows == "gsm8k"  # a random model hits a single digit now and then
