"""Pictures in rollouts, reward models, predictions, reports and model cards, through the real CLI."""

import gc
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image

from litpolicy.datamodules import ShapeData, TextData
from litpolicy.errors import UsageError
from litpolicy.lightning_modules import GRPO, PPO
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.pictures.features import PictureEncoder
from litpolicy.lm.pictures.picture import FIRST_PICTURE_TOKEN, Picture
from litpolicy.rollouts import AgentSettings, Collector, Example, World
from litpolicy.rollouts.rewards.finding import find_rewards
from litpolicy.rollouts.rewards.models import ClassifierReward
from litpolicy.rollouts.rewards.runner import Completion, RewardRunner
from litpolicy.rollouts.samplers.vllm.sampler import ServerSampler
from litpolicy.runtime.messages import Warnings
from litpolicy.tasks.shapes import drawing, scoring
from support.lm.pictures import noise, picture_rows, save_picture_model
from support.models import chat, grpo_line, pair_line, pairs, ppo_line, prompts, save_model, sft_line, write_rows
from support.rollouts import pictures as users
from support.running import QUIET, UNSCORED, cli, events, fit, report, rollouts, scalars

BRIGHTNESS = "support.rollouts.pictures.brightness"
ONE_STEP = "--trainer.max_steps=2", "--trainer.val_check_interval=2"


def lines_of(file):
    return pd.read_json(file, lines=True).to_dict("records")


def require_no_marks(folder):
    for file in Path(folder).rglob("*"):
        if file.is_file() and file.suffix != ".safetensors":
            assert users.MARK.encode() not in file.read_bytes(), file


def run_card(run, capsys, monkeypatch, **given):
    """Run the code of a run's model card, and return its variables and what it printed."""
    (code,) = re.findall(r"```python\n(.*?)```", (run / "export/README.md").read_text(), re.DOTALL)
    with monkeypatch.context() as patch:
        patch.chdir(run)
        capsys.readouterr()
        exec(code.replace("generate(", "generate(do_sample=False, "), given)
    return given, capsys.readouterr().out


@pytest.mark.parametrize(("line", "flags"), [(grpo_line, ["--model.max_staleness=1"]), (ppo_line, [])])
def test_rewards_and_reports_get_the_pictures_and_nothing_gets_a_mark(line, flags, monkeypatch):
    monkeypatch.setattr(users, "CALLS", [])
    rows = picture_rows(16)
    run = fit(*line(save_picture_model(), write_rows(rows), BRIGHTNESS), *ONE_STEP, "--data.test_fraction=0.4", *flags)
    for call in users.CALLS:
        for prompt, completion, prompt_ids, completion_ids, images in zip(*call, strict=True):
            row = rows[int(re.search(r"is (\d+) even", str(prompt))[1])]
            assert prompt == (row["prompt"] if row["images"] else chat(row["prompt"][0]["content"][0]["text"]))
            assert [one.tolist() for one in images] == [np.array(Image.open(file)).tolist() for file in row["images"]]
            assert isinstance(completion[0]["content"], str)
            assert max(prompt_ids + completion_ids) < 400
    assert scalars(run, "train/sampler_gap")[1] < 1e-4
    assert any("<image>" in line["prompt"] for line in rollouts(run))
    assert "data:image/jpeg" in (run / "report.html").read_text()
    assert any(tag.startswith("train/") for tag in events(run).Tags()["images"])
    cli("predict", f"--config={run}/config.yaml", "--data.path=rows.jsonl", "--output=answers.jsonl")
    predicted = lines_of("answers.jsonl")
    assert [line["prompt"].count("<image>") for line in predicted] == [len(row["images"]) for row in rows]
    assert not any(line["note"] for line in predicted)
    require_no_marks(".")
    assert not any(b"/9j/" in file.read_bytes() for file in (run / "export").glob("*.[jm][sd]*"))  # JPEG in base64


@pytest.mark.parametrize(
    ("kind", "family", "prompt"), [(GRPO, "idefics3", None), (PPO, "qwen2_5_vl", None), (GRPO, "gemma3", "say ")]
)
def test_an_episode_with_pictures_is_trained_as_it_was_sampled_and_lets_go_of_them(kind, family, prompt):
    settings = {"environment": users.Slides, "max_new_tokens": 3, "lr": 1e-12, "evaluate_before": False}
    module = kind(save_picture_model(family), num_generations=2, **settings)
    rows = [
        {"prompt": f"{prompt}{row['number']}" if prompt else row["prompt"], "number": row["number"]}
        for row in prompts(6)
    ]
    data = TextData(write_rows(rows), batch_size=2, val_fraction=0, test_fraction=0)
    gc.collect()
    before = [one for one in gc.get_objects() if type(one) is Picture]
    Trainer(max_steps=2, accelerator="cpu", **QUIET).fit(module, data)
    rollout, engine = module.latest_rollout, module.lm.engine
    assert engine.packs_pictures
    assert [len(sample.answer.episode.pictures) for sample in rollout.samples] == [2] * 4
    for is_packed in (True, False):  # the second is the model's own forward
        engine.packs_pictures = is_packed
        trained = module.log_probs(rollout, module.pieces(rollout, torch.arange(4)))
        torch.testing.assert_close(trained, rollout.sampled, rtol=0, atol=1e-4)
    latest = {picture for sample in rollout.samples for tokens in sample.sequences for picture in tokens.pictures}
    gc.collect()
    assert {one for one in gc.get_objects() if type(one) is Picture} <= {*before, *latest}


def test_what_a_run_of_episodes_with_pictures_leaves():
    line = grpo_line(save_picture_model(), write_rows(prompts(8)))
    run = fit(*line, *ONE_STEP, "--model.environment=support.rollouts.pictures.Slides", "--model.max_new_tokens=2")
    assert all(line["messages"][1]["content"] == [{"type": "image"}] for line in rollouts(run))
    last_row = re.findall(r"(?s)<tr><td>\n<img.*?</tr>", (run / "report.html").read_text())[-1]
    assert [cell.count("<img") for cell in last_row.split("<td>")[1:]] == [1, 2, 2]
    require_no_marks(run)


def test_a_server_is_refused_pictures_from_rows_and_from_episodes(refused, server):
    line = grpo_line(save_picture_model(), write_rows(picture_rows(8)))
    message = refused("fit", *line, f"--model.vllm_url={server.url}")
    assert "model.vllm_url cannot be used with pictures, and a row" in message
    lm = LanguageModel(ModelSettings("model"), Warnings())
    sampler = ServerSampler([server.url], lm, Path("weights"), 5)
    collector = Collector(sampler, lm.tokeniser, world=World(AgentSettings(environment=users.Slides)))
    with pytest.raises(UsageError, match="cannot be used with pictures, and an episode"):
        collector.collect([Example(chat("go"), columns={"number": 1})], [[0]])


def test_a_reward_that_needs_pictures_is_refused_rows_without_any(refused):
    line = grpo_line(save_model(), write_rows(prompts(8)), BRIGHTNESS)
    assert "needs the column image, images" in refused("fit", *line)


@pytest.mark.parametrize(("family", "lora"), [("idefics3", "{r: 2}"), ("llava", "null"), ("gemma3", "{r: 2}")])
def test_the_cards_code_shows_the_export_a_picture_as_predict_does(family, lora, capsys, monkeypatch):
    model = Path(save_picture_model(family)).absolute()
    flags = f"--model.lora={lora}", "--data.max_image_size=16", "--model.lr=1e-3"
    run = fit(*sft_line(model, write_rows(picture_rows(8))), *ONE_STEP, *UNSCORED, *flags)
    noise(77, (64, 48)).save("new.png")
    write_rows([{"prompt": chat("what?"), "image": "new.png"}], "new.jsonl")
    tensors, encode = [], PictureEncoder._encode
    noting = lambda self, *given: tensors.append(self.processor.tower_inputs([given[1]])) or encode(self, *given)  # noqa: E731
    monkeypatch.setattr(PictureEncoder, "_encode", noting)
    cli("predict", f"--config={run}/config.yaml", "--data.path=new.jsonl", "--output=answers.jsonl")
    found, _ = run_card(run, capsys, monkeypatch, file=Path("new.png").absolute(), prompt="what?")
    torch.testing.assert_close(found["inputs"]["pixel_values"], tensors[-1]["pixel_values"])
    written = found["tokenizer"].decode(found["output"][0, found["inputs"]["input_ids"].shape[1] :])
    assert re.sub(r"<\|(im_end|endoftext)\|>$", "", written) == lines_of("answers.jsonl")[0]["answer"]


def picture_pairs():
    rows = picture_rows(8)
    return [{"prompt": row["prompt"], "images": row["images"], "chosen": "yes", "rejected": "no way"} for row in rows]


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])  # transformers has a classifier only for the second
def test_a_reward_model_scores_pictures_alike_in_predict_in_transformers_and_as_a_reward(family, capsys, monkeypatch):
    line = pair_line("reward", save_picture_model(family), write_rows(picture_pairs(), "pairs.jsonl"))
    run = fit(*line, *ONE_STEP, *UNSCORED, "--data.max_image_size=16", "--data.batch_size=4")
    files = [Path("pictures/0-0.png").absolute(), Path("pictures/1-0.png").absolute()]
    asked = [{"prompt": chat("what?"), "image": str(file), "chosen": "yes", "rejected": "no"} for file in files]
    cli(
        "predict",
        f"--config={run}/config.yaml",
        f"--data.path={write_rows(asked, 'new.jsonl')}",
        "--output=scores.jsonl",
    )
    expected = [line[f"{side}_score"] for line in lines_of("scores.jsonl") for side in ("chosen", "rejected")]
    assert abs(expected[0] - expected[2]) > 1e-4  # the picture matters
    Path("pairs.jsonl").rename("gone.jsonl")
    cli("export", f"--config={run}/config.yaml", "--output=later/export")
    Path("gone.jsonl").rename("pairs.jsonl")
    _, printed = run_card(Path("later"), capsys, monkeypatch, file=files[0], prompt="what?", answer="yes")
    assert float(printed) == pytest.approx(expected[0], abs=1e-5)

    reward = ClassifierReward(str(run / "export"))
    reward.load(torch.device("cpu"))
    encoded, encode = [], PictureEncoder._encode
    monkeypatch.setattr(PictureEncoder, "_encode", lambda *given: encoded.append(given[2]) or encode(*given))
    pictures = list(map(Picture.read, files))
    exchanges = [Completion.of_text(chat(f"{one.mark}what?"), text) for one in pictures for text in ("yes", "no")]
    results = RewardRunner(find_rewards([reward]))(exchanges)
    assert [result.total for result in results] == pytest.approx(expected, abs=1e-5)
    assert sorted(encoded, key=pictures.index) == pictures

    read, logits = [], reward._scorer.logits
    monkeypatch.setattr(reward._scorer, "logits", lambda rows: read.extend(rows) or logits(rows))
    two = Completion.of_text(chat(f"{pictures[0].mark}{pictures[1].mark}what?"), pictures[0].mark)
    RewardRunner(find_rewards([reward]))([two])
    whole = read.pop()
    reward.tokenizer.model_max_length = len(whole) - whole.index(pictures[0].token) - 1
    RewardRunner(find_rewards([reward]))([two])
    assert [token for token in read[0] if token >= FIRST_PICTURE_TOKEN] == [pictures[1].token] * 4

    if family == "idefics3":
        policy = fit(*grpo_line("model", write_rows(picture_rows(8)), run / "export"), *ONE_STEP, *UNSCORED, name="rl")
        assert len({line["reward"] for line in rollouts(policy)}) > 3
        assert not any("reads only text" in warning for warning in report(policy)["warnings"])
        more = fit(
            *line, *ONE_STEP, *UNSCORED, f"--model.model_name_or_path={run}/export", "--model.lr=1e-12", name="on"
        )
        assert json.loads((more / "export/processor_config.json").read_text())["image_seq_len"] == 4
        cli("predict", f"--config={more}/config.yaml", "--data.path=new.jsonl", "--output=again.jsonl")
        assert lines_of("again.jsonl")[0]["chosen_score"] == pytest.approx(expected[0], abs=1e-5)


def test_a_text_classifier_scores_the_text_alone_and_the_run_says_so():
    scorer = fit(
        *pair_line("reward", save_model(folder="text"), write_rows(pairs(8), "pairs.jsonl")), *ONE_STEP, *UNSCORED
    )
    picture = Picture.read(noise(0))
    runner = RewardRunner(find_rewards([str(scorer / "export")]))
    first, second = runner([Completion.of_text(chat(f"{mark}what?"), "yes") for mark in (picture.mark, "")])
    assert first.total == second.total
    line = grpo_line(save_picture_model(), write_rows(picture_rows(8)), scorer / "export")
    run = fit(*line, *ONE_STEP, *UNSCORED, name="rl")
    assert any("reads only text" in warning for warning in report(run)["warnings"])


def test_the_recipe_counts_drawn_shapes_and_takes_other_rows():
    line = "--config=sft_images.yaml", f"--model.model_name_or_path={save_picture_model()}", *ONE_STEP
    run = fit(*line, "--data.generated_pictures=20", "--data.max_image_size=16", "--model.max_new_tokens=2")
    assert {"accuracy", "majority_accuracy"} <= report(run)["results"]["test"].keys()
    page = (run / "report.html").read_text()
    assert "commonest answer" in page
    assert page.partition("Held-out examples")[2].count("data:image/jpeg") == 4
    assert len([tag for tag in events(run).Tags()["images"] if tag.startswith("test/answers/")]) == 4
    own = fit(*line, "--data=TextData", f"--data.path={write_rows(picture_rows(8))}", *UNSCORED, name="own")
    assert report(own)["updates"] == 2


def test_drawn_pictures_have_their_counts_and_stay_in_one_split():
    from scipy.ndimage import label

    splits = ShapeData(generated_pictures=30, val_fraction=0.2, test_fraction=0.2).prepare()
    seen = {}
    for split in ("train", "val", "test"):
        for example in splits.all_examples(split):
            (picture,) = example.pictures
            assert seen.setdefault(picture.token, split) == split
            colour = drawing.COLOURS[re.search(r"many (\w+)", example.prompt[0]["content"])[1]]
            assert (
                str(label((np.array(picture.open()) == colour).all(-1), np.ones((3, 3)))[1])
                == example.completion[0]["content"]
            )
    assert set(seen.values()) == {"train", "val", "test"}
    assert scoring.right_count(["2", "There are two.", "1 or 2", "12", ""], [2] * 5) == [1, 1, 0, 0, 0]
