"""What a run tells of its rewards: unreadable gold answers, texts that are too long, errors without credentials."""

from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from support.models import chat, config, grpo_line, prompts, save_model, tokenizer, write_rows
from support.running import fit, report

MATH = "--model.rewards=litpolicy.tasks.rewards.math_answer"


def test_golds_that_cannot_be_read_are_counted_before_training(refused):
    save_model()
    unclear = "The largest value is 3 and the smallest is 7."
    golds = ["6 cm^2", unclear, None, r"\frac{1}{", *["3"] * len(prompts())]
    write_rows([{"prompt": row["prompt"], "answer": gold} for row, gold in zip(prompts(), golds, strict=False)])
    facts = report(fit(*grpo_line(), MATH, "--trainer.max_steps=1"))
    assert "reward/math_answer" in facts["results"]["test"]
    missing, as_text = (warning for warning in facts["warnings"] if "gold answer" in warning)
    assert (missing[:5], as_text[:5]) == ("2 of ", "1 of ")
    assert "line 2" in missing
    assert "line 4" in as_text
    write_rows([{"prompt": row["prompt"], "answer": unclear} for row in prompts()])
    assert "no gold answer" in refused("fit", *grpo_line(), MATH)
    write_rows([{"prompt": row["prompt"]} for row in prompts()])
    assert "answer or final_answer or solution" in refused("fit", *grpo_line(), MATH)


def test_what_does_not_fit_into_a_reward_model_is_counted():
    settings = config("llama", id2label={0: "SCORE"}, pad_token_id=0, max_position_embeddings=48)
    AutoModelForSequenceClassification.from_config(settings).save_pretrained("judge")
    tokenizer().save_pretrained("judge")
    rows = [{"prompt": chat("?" * 60 * (row["number"] % 2) + str(row["number"]))} for row in prompts(8)]
    whole = "--data.val_fraction=0", "--data.test_fraction=0", "--data.batch_size=8", "--trainer.max_steps=1"
    facts = report(fit(*grpo_line(save_model(), write_rows(rows), "./judge"), *whole, "--model.max_new_tokens=2"))
    assert [facts["results"]["train"][f"too_long/{part}"] for part in ("prompt", "answer")] == [0.5, 0]
    assert any("lose the start of their prompt" in warning for warning in facts["warnings"])


LEAKY = """
URL = "https://me:s1gned@judge.test/v1?key=s1gned"
def raises(completions): raise OSError(URL)
def returns(completions): return URL
class Unmade:
    def __init__(self): raise OSError(URL)
class Unready:
    def reset(self): raise OSError(URL)
    def step(self, text): ...
"""


@pytest.mark.parametrize(
    ("flag", "status"),
    [
        ("rewards=mine.py:raises", 1),
        ("rewards=mine.py:returns", 2),
        ("tools=mine.py:Unmade", 1),
        ("environment=mine.py:Unready", 2),
    ],
)
def test_the_error_that_ends_a_run_has_no_credentials(refused, flag, status):
    Path("mine.py").write_text(LEAKY)
    message = refused("fit", *grpo_line(save_model(), write_rows(prompts())), f"--model.{flag}", status=status)
    assert "judge.test/v1" in message
    assert "s1gned" not in message
