"""Seconds per SFT update: our real CLI beside TRL, on the same model, rows and precision.

python benchmarks/sft_speed.py
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from harness import fit, measure

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
WORDS = [
    "time",
    "year",
    "people",
    "way",
    "day",
    "man",
    "thing",
    "woman",
    "life",
    "child",
    "world",
    "school",
    "state",
    "family",
    "student",
    "group",
    "country",
]
PEERS = {"TRL 1 x 8": 1, "TRL 8 x 1": 8}  # batch size; accumulation makes up the 8 rows


def workload(name, count):
    """Each word is one token."""
    rng = random.Random(0)

    def words(about):
        return "".join(f" {rng.choice(WORDS)}" for _ in range(round(about * rng.uniform(0.9, 1.1))))

    if name == "short":  # about 140 + 60 tokens, with nothing shared
        return [{"prompt": words(140), "completion": words(59)} for _ in range(count)]
    schema = {"role": "system", "content": "".join(f" {rng.choice(WORDS)}" for _ in range(365))}
    return [  # about 400 + 25 tokens, of which the schema is shared
        {
            "prompt": [schema, {"role": "user", "content": words(20)}],
            "completion": [{"role": "assistant", "content": words(24)}],
        }
        for _ in range(count)
    ]


def trl_loop(file, batch_size, updates):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            ends.append(time.perf_counter())

    settings = SFTConfig(
        str(file.parent / "trl"),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=ROWS // batch_size,
        max_steps=updates,
        learning_rate=1e-4,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    rows = Dataset.from_list(json.loads(file.read_text()))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    SFTTrainer(model, settings, train_dataset=rows, callbacks=[Clock()]).train()
    print("\nseconds", statistics.median(later - earlier for earlier, later in pairwise(ends)))


def our_cli(name, file, updates, budget):
    report, _, memory = fit(
        *("--config=sft.yaml", "--data=TextData", f"--data.path={file}", f"--trainer.max_steps={updates}"),
        *("--data.val_fraction=0", "--data.test_fraction=0", "--trainer.accelerator=cpu"),
        f"--model.max_tokens_per_pass={budget}",
    )
    seconds = report["seconds_per_update"]
    print(f"sft-{name:7} {'litpolicy':10} {seconds:5.1f} s  {memory:.1f} GB  max_tokens_per_pass={budget}", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=3, help="of which the first is not counted")
    parser.add_argument("--workloads", nargs="*", default=["short", "schema"])
    parser.add_argument("--peers", nargs="*", default=list(PEERS))
    parser.add_argument("--trl", nargs=2, metavar=("FILE", "BATCH"), help="run only TRL, in this process")
    arguments = parser.parse_args()
    if arguments.trl:
        trl_loop(Path(arguments.trl[0]), int(arguments.trl[1]), arguments.updates)
        return
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "rows.json"
            file.write_text(json.dumps(workload(name, ROWS * arguments.updates)))
            ours = our_cli(name, file, arguments.updates, "null")
            if name == "short":  # with nothing to share, small passes repeat nothing
                our_cli(name, file, arguments.updates, 256)
            for peer in arguments.peers:
                output, _, memory = measure(__file__, "--trl", file, PEERS[peer], "--updates", arguments.updates)
                seconds = float(output.rpartition("seconds ")[2].split()[0])
                print(
                    f"sft-{name:7} {peer:10} {seconds:5.1f} s  {memory:.1f} GB  {seconds / ours:.2f}x our time",
                    flush=True,
                )


if __name__ == "__main__":
    main()
