"""DPO, KTO and reward models through the CLI: learning, the report, the export, and the way on to GRPO."""

import json
import random
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from litpolicy.tasks.rewards import ClassifierReward
from support.models import CHATML, chat, grpo_line, pair_line, pairs, prompts, save_model, thumbs, write_rows
from support.running import cli, fit, report

WORDS = [" yes", " no", " the", " answer", " is", " state", " action"]
SIGNED = "{% if signature %}{{ signature }}{% endif %}" + CHATML


def lines(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def liking_yes(count):
    """The better answer has the word yes, anywhere, and is as often the shorter as the longer."""
    rng = random.Random(0)
    rows = []
    for index in range(count):
        chosen, rejected = (rng.choices(WORDS[1:], k=rng.randint(1, 3)) for _ in range(2))
        chosen[rng.randrange(len(chosen))] = " yes"
        rows.append({"prompt": chat(f"say {index // 2}"), "chosen": "".join(chosen), "rejected": "".join(rejected)})
    return rows


def learning_line(config):
    line = pair_line(config, save_model(), write_rows(liking_yes(600), "pairs.jsonl"))
    return *line, "--model.lora=null", "--model.lr=3e-3", "--trainer.max_steps=40", "--trainer.val_check_interval=20"


def test_dpo_learns_and_its_report_has_errors_by_prompt_beside_the_length_rule():
    run = fit(*learning_line("dpo"))
    facts = report(run)
    results = facts["results"]
    assert results["test_before"]["loss"] == pytest.approx(np.log(2))
    assert results["test"]["accuracy"] >= 0.9
    assert not any("length" in warning for warning in facts["warnings"])
    assert "the rule that the longer answer wins is right in" in (run / "report.html").read_text()

    cli("test", f"--config={run}/config.yaml", "--output=scored.csv")
    scored = pd.read_csv("scored.csv")
    rows = [liking_yes(600)[row] for row in scored["row"]]
    longer = [np.sign(len(row["chosen"]) - len(row["rejected"])) / 2 + 0.5 for row in rows]
    assert results["test"]["longer_wins"] == pytest.approx(np.mean(longer))
    by_prompt = scored.groupby("prompt")["margin"].mean()  # each has two pairs
    assert results["test"]["margin"] == pytest.approx(by_prompt.mean(), rel=1e-4)
    assert results["standard_errors"]["test"]["margin"] == pytest.approx(by_prompt.sem(), rel=1e-3)


def test_kto_learns_from_mostly_bad_answers_and_its_export_starts_the_next_stage():
    rows = [
        {"prompt": chat(f"say {i}"), "completion": row["rejected" if i % 5 else "chosen"], "label": not i % 5}
        for i, row in enumerate(liking_yes(500))
    ]
    line = *pair_line("kto", save_model(), write_rows(rows)), "--model.lora=null", "--model.lr=1e-3"
    run = fit(*line, "--trainer.max_steps=16", "--trainer.val_check_interval=16", "--model.test_answers=1")
    results = report(run)["results"]
    assert (results["test_before"]["loss"], results["test_before"]["accuracy"]) == pytest.approx((0.5, 0.5))
    assert results["test"]["accuracy"] >= 0.8
    assert "the rule that the longer answer wins is right in" in (run / "report.html").read_text()

    cli("test", f"--config={run}/config.yaml", "--output=scored.csv")
    scored = pd.read_csv("scored.csv")
    is_good = np.array([rows[row]["label"] for row in scored["row"]])
    rewards = scored["chosen_reward"].fillna(scored["rejected_reward"]).to_numpy()
    words = AutoTokenizer.from_pretrained("model")
    lengths = [len(words.encode(rows[row]["completion"])) for row in scored["row"]]
    assert results["test"]["accuracy"] == pytest.approx(roc_auc_score(is_good, rewards))
    assert results["test"]["longer_wins"] == pytest.approx(roc_auc_score(is_good, lengths))
    assert results["test"]["loss"] == pytest.approx(scored["loss"].groupby(is_good).mean().mean())
    good, bad = rewards[is_good], rewards[~is_good]
    assert results["test"]["margin"] == pytest.approx(good.mean() - bad.mean(), rel=1e-4)
    error = np.sqrt(good.var() / len(good) + bad.var() / len(bad))  # of the difference between two means
    assert results["standard_errors"]["test"]["margin"] == pytest.approx(error, rel=0.03)

    cli("predict", f"--config={run}/config.yaml", f"--data.path={write_rows(prompts(3), 'new.jsonl')}")
    assert [line["row"] for line in lines(run / "predictions.jsonl")] == [0, 1, 2]
    cli("export", f"--config={run}/config.yaml", "--ckpt_path=best", "--output=again")
    after = fit(*pair_line("dpo", "again", write_rows(pairs(), "pairs.jsonl")), "--trainer.max_steps=1")
    assert report(after)["updates"] == 1


def test_kto_previews_labels_and_refuses_data_with_only_one(refused, capsys):
    line = pair_line("kto", save_model(), write_rows(thumbs()))
    cli("preview", *line, "--rows=[0,1]")
    assert re.findall(r"Label: (\w+)", capsys.readouterr().out) == ["desirable", "undesirable"]
    write_rows([row | {"label": True} for row in thumbs()])
    assert "Every training answer is desirable" in refused("fit", *line)
    assert "model.undesirable_weight must be above 0" in refused("fit", *line, "--model.undesirable_weight=0")


def test_a_reward_model_learns_and_grpo_against_it_raises_the_true_quality():
    reward = fit(*learning_line("reward"), name="reward")
    assert report(reward)["results"]["test"]["accuracy"] >= 0.9
    sft = ("--config=sft.yaml", "--data=TextData", "--data.columns.completion=rejected", "--model.lr=1e-2")
    some = [row | {"rejected": row["chosen"]} if i % 4 == 0 else row for i, row in enumerate(liking_yes(200))]
    sft += (f"--data.path={write_rows(some)}", "--model.model_name_or_path=model", "--trainer.max_steps=40")
    warm = fit(*sft, "--trainer.val_check_interval=20", "--model.max_new_tokens=4", "--trainer.accelerator=cpu")
    line = grpo_line(warm / "export", "pairs.jsonl", reward / "export")
    line += ("--model.lora=null", "--model.lr=1e-3", "--model.num_generations=8", "--model.max_new_tokens=4")
    run = fit(*line, "--trainer.max_steps=16", "--trainer.val_check_interval=16", "--data.max_rows=100", name="grpo")
    samples = pd.DataFrame([sample for file in run.glob("rollouts/*.jsonl") for sample in lines(file)])
    has_yes = samples["answer"].str.contains("yes").groupby((samples["update"] - 1) // 4).mean()
    assert has_yes[3] > has_yes[0] + 0.3


def test_a_model_that_has_learnt_only_length_is_warned_of():
    rows = [{"prompt": f"say {i}:", "chosen": " no" * (3 + i % 3), "rejected": " no" * (1 + i % 2)} for i in range(99)]
    line = pair_line("dpo", save_model(), write_rows(rows, "pairs.jsonl"))
    warnings = report(fit(*line, "--model.lora=null"))["warnings"]
    assert any("little but length: it prefers the longer answer in 100%" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("family", "lora", "is_chat"),
    [("llama", "{r: 2}", True), ("gpt2", "null", False), ("qwen2", "null", True), ("bloom", "{r: 2}", False)],
)
def test_the_export_scores_in_plain_transformers_and_as_a_reward_as_it_did_in_training(family, lora, is_chat):
    save_model(family, template=SIGNED)
    rows = pairs() if is_chat else [row | {"prompt": row["prompt"][-1]["content"]} for row in pairs()]
    line = *pair_line("reward", rows=write_rows(rows, "pairs.jsonl")), f"--model.lora={lora}"
    variables = {"signature": "signals"} if is_chat else {}
    run = fit(*line, "--trainer.max_steps=2", f"--model.chat_template_kwargs={json.dumps(variables)}")
    cli("predict", f"--config={run}/config.yaml")
    predicted = lines(run / "predictions.jsonl")
    chosen = [line["chosen_score"] for line in predicted]
    assert np.std(chosen) > 1e-3
    cli("test", f"--config={run}/config.yaml", "--output=scored.jsonl")
    for line in lines("scored.jsonl"):
        own = predicted[line["row"]]
        assert line["margin"] == pytest.approx(own["chosen_score"] - own["rejected_score"], abs=1e-4)

    words = AutoTokenizer.from_pretrained(run / "export")
    model = AutoModelForSequenceClassification.from_pretrained(run / "export")
    answers = [chat("", row["chosen"])[1:] if is_chat else row["chosen"] for row in rows]
    texts = [row["prompt"] + answer for row, answer in zip(rows, answers, strict=True)]
    if is_chat:
        texts = words.apply_chat_template(texts, tokenize=False, **variables)
    with torch.no_grad():
        plain = model(**words(texts, padding=True, return_tensors="pt")).logits[:, 0]
    assert plain.tolist() == pytest.approx(chosen, abs=1e-4)

    reward = ClassifierReward(str(run / "export"))
    assert reward([row["prompt"] for row in rows], answers) == pytest.approx(chosen, abs=1e-4)
    if not is_chat:  # a policy that is prompted with chats
        as_chats = [chat(row["prompt"]) for row in rows], [chat("", answer)[1:] for answer in answers]
        assert reward(*as_chats) == pytest.approx(chosen, abs=1e-4)

    (card,) = re.findall(r"```python\n(.*?)```", (run / "export/README.md").read_text(), re.DOTALL)
    Path("card.py").write_text(card.replace('"export"', repr(str(run / "export"))).replace("print(", "score = ("))
    given = {"messages": rows[0]["prompt"] + answers[0], "prompt": rows[0]["prompt"], "answer": answers[0]}
    assert runpy.run_path("card.py", given)["score"] == pytest.approx(chosen[0], abs=1e-4)


def test_a_rollout_is_rewarded_with_the_score_that_predict_gives_its_row():
    save_model(template=SIGNED)
    reward = fit(*pair_line("reward", rows=write_rows(pairs(), "pairs.jsonl")), name="reward")
    extras = {"chat_template_kwargs": {"signature": "state"}, "tools": [{"name": "f", "parameters": {}}]}
    rows = [row | extras for row in prompts()]
    run = fit(*grpo_line(rows=write_rows(rows), reward=reward / "export"), "--trainer.max_steps=1")
    samples = [one for file in run.glob("rollouts/*.jsonl") for one in lines(file) if "<|" not in one["answer"]]
    write_rows([rows[one["row"]] | {"completion": one["answer"]} for one in samples] + [rows[0]], "new.jsonl")
    cli("predict", f"--config={reward}/config.yaml", "--data.path=new.jsonl", "--output=scores.jsonl")
    *scored, unanswered = lines("scores.jsonl")
    assert len(scored) > 6
    assert [line["score"] for line in scored] == pytest.approx([one["reward"] for one in samples], abs=1e-4)
    assert (unanswered["score"], unanswered["note"]) == (None, "no answer to score")


def test_a_reward_model_goes_on_from_its_export_but_is_no_policy(refused):
    first = fit(*pair_line("reward", save_model(), write_rows(pairs(), "pairs.jsonl")))
    cli("export", f"--config={first}/config.yaml", "--ckpt_path=best", "--output=again")
    second = fit(*pair_line("reward", "again"), "--trainer.max_steps=1")
    before, after = report(second)["results"]["test_before"], report(first)["results"]["test"]
    assert before["margin"] == pytest.approx(after["margin"], abs=1e-4)
    assert "give it as model.rewards" in refused("fit", *pair_line("dpo", "again"))


@pytest.mark.parametrize("config", ["dpo", "reward"])
def test_a_long_pair_is_dropped_whole_and_counted(config, refused):
    long = [{"prompt": chat("say" + " yes" * 70), "chosen": "yes", "rejected": "no"}]
    long += [{"prompt": chat("say"), "chosen": "yes", "rejected": " no" * 70}]
    line = *pair_line(config, save_model(), write_rows(pairs() + long, "pairs.jsonl")), "--data.max_length=64"
    facts = report(fit(*line))
    assert [(one["count"], one["reason"]) for one in facts["input"]["dropped"]] == [
        (2, "they are longer than data.max_length=64")
    ]
    assert facts["skipped_updates"] == 0
    assert "Raise data.max_length" in refused("fit", *line, "--data.max_length=8")


@pytest.mark.parametrize("config", ["dpo", "reward"])
def test_a_file_without_pairs_is_refused_before_the_model_is_looked_for(config, refused):
    message = refused("fit", *pair_line(config, "nobody/nothing", write_rows(prompts())))
    assert "they have no pair of answers (first at rows.jsonl, line 1)" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model.beta=0"], "model.beta"),
        (["--model.loss_weights=[1,2]"], "2 for 1 losses"),
        (["--model.label_smoothing=0.1"], "robust"),
        (["--model.loss_type=robust", "--model.label_smoothing=0.5"], "below 0.5"),
    ],
)
def test_bad_settings_are_refused(flags, cause, refused):
    assert cause in refused("fit", "--config=dpo.yaml", *flags)


def test_a_family_without_a_classifier_is_refused(refused):
    line = pair_line("reward", save_model("granite"), write_rows(pairs(), "pairs.jsonl"))
    assert "no sequence classifier" in refused("fit", *line)
