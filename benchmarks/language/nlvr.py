"""SmolVLM counts the yellow shapes of NLVR's pictures: untrained, after SFT, after SFT on blank ones, and after GRPO.

python benchmarks/run.py nlvr dev.parquet [FLAG ...]

The flags go to both SFT runs. Pictures that were made for one sentence have shapes in common, so they share a split.
"""

import io
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from harness.processes import ROOT, measure, report_of, trained

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many yellow shapes?"
SHARES = {"train": 0.77, "val": 0.05, "test": 0.18}
WORDS = "zero one two three four five six seven eight nine ten".split()
SFT = (
    *("--config=sft.yaml", f"--model.model_name_or_path={MODEL}", "--model.lora.r=16", "--model.lr=5e-4"),
    *("--model.evaluate_before=false", "--model.val_answers=0"),
    *("--trainer.max_steps=-1", "--trainer.max_epochs=3", "--trainer.val_check_interval=48"),
    *("--trainer.limit_test_batches=0", "--early_stopping.patience=null"),
)
GRPO = (
    *("--config=grpo.yaml", f"--model.rewards={__file__}:is_right", "--model.max_new_tokens=16"),
    *("--model.eval_generations=0", "--model.lr=1e-4", "--data.batch_size=8", "--trainer.max_steps=20"),
    "--trainer.val_check_interval=10",
)


def is_right(completions, yellow, **others):
    """Whether an answer's first number, in digits or as a word, is the count."""
    numbers = {**{word: count for count, word in enumerate(WORDS)}, "no": 0, **{str(n): n for n in range(100)}}
    said = [
        [numbers[word] for word in re.findall(r"\w+", turns[-1]["content"].lower()) if word in numbers]
        for turns in completions
    ]
    return [float(found[:1] == [count]) for found, count in zip(said, yellow, strict=True)]


def rows_of(file):
    table = pd.read_parquet(file)
    table = table[~table["image"].map(lambda image: image["bytes"]).duplicated()]
    sentences = table["identifier"].str.partition("-")[0]
    drawn = np.random.default_rng(0).choice(list(SHARES), sentences.nunique(), p=list(SHARES.values()))
    split = sentences.map(dict(zip(sorted(set(sentences)), drawn, strict=True)))
    return table[["image", "yellow"]].assign(instruction=QUESTION, completion=table["yellow"].astype(str), split=split)


def blank(split):
    """A white picture. Each split has a width of its own, since rows that were trained on are never scored."""
    file = io.BytesIO()
    Image.new("RGB", (400 + list(SHARES).index(split), 100), "white").save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def data(file):
    whole = "--data.max_val_rows=null", "--data.max_test_rows=null"
    return "--data=TextData", f"--data.path={file}", "--data.max_image_size=256", *whole


def tested(model, file):
    output = file.with_suffix(".jsonl")
    line = *GRPO, f"--model.model_name_or_path={model}", *data(file), f"--trainer.default_root_dir={file.parent}"
    measure(ROOT / "cli.py", "test", *line, f"--output={output}")
    return pd.read_json(output, lines=True)["reward"].mean()


def main(file, *flags):
    rows = rows_of(file)
    test = rows[rows["split"] == "test"]

    def show(name, accuracy):
        error = (accuracy * (1 - accuracy) / len(test)) ** 0.5
        print(f"{name}: {accuracy:.1%}, standard error {error:.1%}", flush=True)

    print(rows["split"].value_counts().to_dict())
    show("commonest count", (test["yellow"] == rows[rows["split"] == "train"]["yellow"].mode()[0]).mean())
    with tempfile.TemporaryDirectory() as folder:
        real, blanks = Path(folder, "real.parquet"), Path(folder, "blank.parquet")
        rows.to_parquet(real)
        rows.assign(image=rows["split"].map(blank)).to_parquet(blanks)
        with trained(*SFT, *data(blanks), *flags) as (run, _, _):
            show("SFT on blank pictures", tested(run / "export", blanks))
        with trained(*SFT, *data(real), *flags) as (run, seconds, memory):
            print(f"SFT took {seconds / 60:.0f} minutes and {memory:.1f} GB", flush=True)
            with trained(*GRPO, f"--model.model_name_or_path={run / 'export'}", *data(real)) as (later, _, _):
                results = report_of(later)["results"]
        show("SFT", results["test_before"]["reward"])
        show("SFT, then GRPO", results["test"]["reward"])
        show("untrained", tested(MODEL, real))


if __name__ == "__main__":
    main(*sys.argv[1:])
