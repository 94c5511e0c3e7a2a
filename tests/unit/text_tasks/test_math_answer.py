import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from litpolicy.runtime.time_limits import TimeLimitError, in_this_thread
from litpolicy.tasks.rewards import math_answer


@pytest.mark.parametrize(
    ("text", "gold", "reward"),
    [
        ("She makes $1,234.00 a day.", "2 * 617 = <<2*617=1234>>1234\n#### 1,234", 1),
        ("He pays $5 and then $7, so $12.", "#### 12", 1),
        ("It costs $5+$7=$12 in all", 12, 1),
        ("The answer is **18**.", "18", 1),
        ("It is 18, or perhaps 19", "18", 0),
        (r"So \boxed{18}, after 3 steps.", 18.0, 1),
        (r"\boxed{18}, no: \boxed{19}", 18, 0),
        (r"\boxed{17, 18}", 18, 0),
        (r"It is \boxed{18", 18, 0),
        (r"\boxed{\$1{,}200}", "1200", 1),
        (r"\boxed{18 \text{ eggs}}", "18", 1),
        ("The loss is -$5", "-5", 1),
        ("It is -5", "5", 0),
        ("Read pages 3-5", "5", 1),
        ("Nothing is left: 0", 0, 1),
        ("It is 0.00001", 1e-5, 1),
        ("That leaves 1/2 of it", r"\frac{1}{2}", 1),
        ("That leaves 1/2 of it", "2", 0),
        (r"We get $x = 2\sqrt{2}$.", r"Squaring gives 8, so it is $\boxed{\sqrt{8}}$ in 2 steps.", 1),
        (r"We get \((x+1)^2\)", "x^2 + 2x + 1", 1),
        (r"We get \((x-1)^2\)", "x^2 + 2x + 1", 0),
        ("3 + 4 = 7", "7", 1),
        ("It is 3", ["2", "3"], 1),
        ("I do not know", "18", 0),
        ("", "18", 0),
        ("18", None, None),
        ("18", " ", None),
    ],
)
def test_an_answer_is_scored_by_its_box_or_its_last_expression(text, gold, reward):
    assert math_answer([text], answer=[gold]) == [reward]


def test_the_solution_serves_where_a_row_has_no_answer():
    assert math_answer(["1", "1"], answer=["2", None], solution=["1", r"so \boxed{1}"]) == [0, 1]


def test_hostile_answers_score_nothing_in_any_thread_and_run_no_code():
    code = "__import__('pathlib').Path('ran').touch()"
    texts = [r"\boxed{9^{9^{9^{9}}}}", "It is 9^9^9^9", rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}"]
    texts += [piece * 100_000 for piece in ("1,", "9", "$a", r"\(", r"\boxed{", "(")]
    with ThreadPoolExecutor(1) as pool:
        assert not any(pool.submit(math_answer, texts, answer=["9"] * len(texts)).result(200))
    assert not any(Path(folder, "ran").exists() for folder in (".", *(worker.cwd() for worker in workers())))
    assert math_answer([r"\boxed{3^2}"], answer=["9"]) == [1]


def workers():
    return [child for child in psutil.Process().children() if "maths/worker" in " ".join(child.cmdline())]


def test_the_runs_time_limit_ends_a_comparison_and_its_process():
    assert math_answer([r"\boxed{2^3}"], answer=["8"]) == [1]
    before = len(workers())
    with pytest.raises(TimeLimitError):
        in_this_thread(lambda: math_answer([r"\boxed{(10^{9})!}"], answer=["8"]), 0.2).result()
    assert len(workers()) == before - 1
    assert math_answer([r"\boxed{4 + 4}"], answer=["8"]) == [1]


def test_each_gsm8k_solution_is_right_and_wrong_with_another_number(real_data):
    golds = [json.loads(line)["answer"] for line in (real_data / "gsm8k/test.jsonl").read_text().splitlines()]
    assert math_answer(golds, answer=golds) == [1] * 1319
    parts = [gold.rpartition("#### ") for gold in golds]
    wrong = [f"{steps}#### {int(number.replace(',', '')) + 1}" for steps, _, number in parts]
    assert math_answer(wrong, answer=golds) == [0] * 1319
