"""Files with pictures, through the command line."""

import re
from pathlib import Path

import datasets
import pandas as pd
import pytest

from support.lm.pictures import picture_rows, save_picture_model
from support.models import chats, grpo_line, pair_line, save_model, sft_line, write_rows
from support.running import UNSCORED, cli, fit, report, scalars

BRIEF = "--trainer.max_steps=2", "--trainer.log_every_n_steps=1", "--model.max_new_tokens=2"


@pytest.fixture(scope="module")
def model():
    return Path(save_picture_model()).absolute()


def embedded(rows):
    """Write rows as a Hub data set has them."""
    rows = [row | {"images": [{"bytes": Path(file).read_bytes()} for file in row["images"]]} for row in rows]
    table = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet("rows.parquet")
    return "rows.parquet"


def test_sft_trains_on_embedded_pictures_and_predicts_and_grpo_goes_on(model, capsys):
    data = embedded(picture_rows())
    run = fit(*sft_line(model, data), *BRIEF, "--data.max_image_size=16", "--data.val_fraction=0.2")
    assert re.search(r"\[picture 24×\d+, 4 tokens\]", capsys.readouterr().out)
    assert report(run)["dataset"]["kept"] == 24
    assert not [warning for warning in report(run)["warnings"] if "picture" in warning]
    cli("predict", "--config", run / "config.yaml", "--output=out.jsonl")
    assert pd.read_json("out.jsonl", lines=True)["note"].tolist() == [""] * 24
    later = fit(*grpo_line(run / "export", data), *BRIEF, *UNSCORED, name="grpo")
    assert max(scalars(later, "train/sampler_gap").values()) < 1e-4


@pytest.mark.parametrize(("config", "blind_loss"), [("dpo", 0.69), ("kto", 0.5)])
def test_pairs_are_told_apart_by_their_picture_alone(model, config, blind_loss):
    files = [row["images"][0] for row in picture_rows(2)]
    answers = [{"chosen": "yes", "rejected": "no"}, {"chosen": "no", "rejected": "yes"}]
    rows = [{"question": "is it?", "image": file} | pair for file, pair in zip(files, answers, strict=True)]
    flags = "--trainer.max_steps=25", "--trainer.val_check_interval=25", "--trainer.max_epochs=25", "--model.lora=null"
    run = fit(*pair_line(config, model, write_rows(rows)), *BRIEF, *UNSCORED, *flags, "--model.lr=3e-3")
    assert list(scalars(run, "train/loss").values())[-1] < 0.87 * blind_loss  # the least without the pictures


def test_preview_gives_each_pictures_size_and_tokens(model, capsys):
    cli("preview", *sft_line(model, write_rows(picture_rows(4))), "--rows=[3]", "--data.max_image_size=16")
    shown = capsys.readouterr().out
    assert re.search(r"Tokens: least \d+", shown)
    row = shown.partition("\nRow 3 ")[2]
    assert (row.count("[picture 24×16, 4 tokens]"), "<image>" in row) == (2, False)
    assert re.findall(">>>(.*)<<<", row.partition("\n  |")[2]) == ["no<|im_end|>"]


def test_keys_for_pictures_warn_where_there_are_none(model, capsys):
    cli("preview", *sft_line(model, write_rows(chats(4))), "--data.max_image_size=16", "--model.train_vision=true")
    shown = "".join(capsys.readouterr())
    assert re.findall(r"(\S+) is set, but no row has a picture", shown) == ["data.max_image_size", "model.train_vision"]


def test_a_text_model_refuses_pictures_before_its_weights_load(refused):
    save_model()
    Path("model/model.safetensors").write_bytes(b"")
    line = sft_line("model", write_rows(picture_rows(6)[2:]))
    for command in ("fit", "predict"):
        assert "rows.jsonl, line 2: it has a picture, and model is a model of text alone." in refused(command, *line)
