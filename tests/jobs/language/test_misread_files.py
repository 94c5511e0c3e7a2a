"""What each algorithm makes of a file that is easily misread, as `preview` shows it."""

import re
from pathlib import Path

import pytest

from support.models import chat, grpo_line, pair_line, save_model, write_rows
from support.running import cli

TOOL = """
def add(a: int) -> int:
    '''Add one.

    Args:
        a: A number.
    '''
    return a + 1
"""


@pytest.fixture
def preview(capsys):
    def show(*line):
        capsys.readouterr()
        cli("preview", *line, "--rows=[0,1]")
        shown = capsys.readouterr()
        return (shown.out + shown.err).partition("Row 0")[2]

    return show


@pytest.mark.parametrize(("winners", "values"), [((1, 0), "[0,1]"), ((2, -1), "[-3, 3]"), (("no", "yes"), "[yes,no]")])
def test_winner_values_settle_a_winner_from_the_command_line(winners, values, preview, refused):
    rows = [{"prompt": f"{n}?", "response_1": "yes", "response_2": "no", "winner": winners[n % 2]} for n in range(20)]
    line = pair_line("dpo", save_model(), write_rows(rows, "pairs.jsonl"))
    assert "data.winner_values" in refused("preview", *line)
    assert re.findall(r"answer (\d) is better", preview(*line, f"--data.winner_values={values}")) == ["2", "1"]


def test_dpo_refuses_a_mapped_margin(refused):
    rows = write_rows([{"prompt": "?", "chosen": "yes", "rejected": "no", "lead": 2}])
    assert "Only a reward model" in refused("preview", *pair_line("dpo", "model", rows), "--data.columns.margin=lead")


def test_grpo_with_tools_is_not_shown_a_recorded_call_or_its_result(preview):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": 4321}}]}
    solution = [call, {"role": "tool", "content": "8765"}, {"role": "assistant", "content": "Done."}]
    rows = write_rows([{"messages": chat(f"Sum {n}?") + solution} for n in range(20)])
    Path("tools.py").write_text(TOOL)
    line = *grpo_line(save_model(), rows), "--model.chat_template=chatml_tools", "--model.tools=tools.py:add"
    shown = preview(*line, "--data.max_length=null")
    assert "Sum 1?" in shown
    assert not re.search("4321|8765", shown)
