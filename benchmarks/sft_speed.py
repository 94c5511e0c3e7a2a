"""Seconds per SFT update: our real CLI beside TRL, on the same model, rows and precision.

python benchmarks/sft_speed.py
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from harness import fit
from peers import MODEL, PLAIN, compare, train_and_print_seconds, words

ROWS = 8
PEERS = {"TRL 1 x 8": 1, "TRL 8 x 1": 8}  # batch size; accumulation makes up the 8 rows


def workload(name, count):
    rng = random.Random(0)

    def about(count):
        return words(rng, round(count * rng.uniform(0.9, 1.1)))

    if name == "short":  # about 140 + 60 tokens, with nothing shared
        return [{"prompt": about(140), "completion": about(59)} for _ in range(count)]
    schema = {"role": "system", "content": words(rng, 365)}
    return [  # about 400 + 25 tokens, of which the schema is shared
        {
            "prompt": [schema, {"role": "user", "content": about(20)}],
            "completion": [{"role": "assistant", "content": about(24)}],
        }
        for _ in range(count)
    ]


def trl_loop(file, batch_size, updates):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(
        str(file.parent / "trl"),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=ROWS // batch_size,
        max_steps=updates,
        learning_rate=1e-4,
        **PLAIN,
    )
    rows = Dataset.from_list(json.loads(file.read_text()))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    train_and_print_seconds(SFTTrainer(model, settings, train_dataset=rows))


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
                compare(f"sft-{name}", peer, ours, __file__, "--trl", file, PEERS[peer], "--updates", arguments.updates)


if __name__ == "__main__":
    main()
