"""The time until the rows are ready, for the same 20,000 turns in chats of 4 and of 100, and with another seed.

python benchmarks/run.py long_chats [MODEL]
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from harness.processes import ROOT, measure
from harness.workloads import SMOL, words

TURNS = 20_000


def main(model=SMOL):
    from transformers import AutoTokenizer

    rng = random.Random(0)
    turns = [{"role": ("user", "assistant")[index % 2], "content": words(rng, 30)} for index in range(TURNS)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    print("| Turns in a chat | First run | Another seed | Bytes in the cache for a token |\n|---|---|---|---|")
    for length in (4, 100):
        chats = [turns[start : start + length] for start in range(0, TURNS, length)]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "chats.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
            line = ("preview", "--config=sft.yaml", "--data=TextData", f"--data.path={folder}/chats.json")
            line += (f"--model.model_name_or_path={model}",)
            cache = {"HF_DATASETS_CACHE": f"{folder}/cache"}
            seconds = [measure(ROOT / "cli.py", *line, f"--seed_everything={seed}", env=cache)[1] for seed in (1, 2)]
            size = sum(file.stat().st_size for file in Path(folder, "cache").rglob("*.arrow"))
        tokens = sum(map(len, tokenizer.apply_chat_template(chats, return_dict=False)))
        print(f"| {length} | {seconds[0]:.1f} s | {seconds[1]:.1f} s | {size / tokens:.1f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
