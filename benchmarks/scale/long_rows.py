"""Peak memory of SFT with LoRA on SmolLM2-135M, for one row of each length.

python benchmarks/run.py long_rows [TOKENS ...]
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from harness import workloads
from harness.processes import fit

FLAGS = ("--data.batch_size=1", "--model.lora.r=16", "--trainer.max_steps=2", "--data.max_length=8192")


def main():
    for length in [int(argument) for argument in sys.argv[1:]] or (1000, 6000):
        rng = random.Random(0)
        half = length // 2
        rows = [{"prompt": workloads.words(rng, half), "completion": workloads.words(rng, half - 1)} for _ in range(2)]
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.json")
            file.write_text(json.dumps(rows))
            report, seconds, memory = fit(*workloads.SFT, *workloads.COMMON, *FLAGS, f"--data.path={file}")
        planned = report["memory_plan"]["total"] / 1e9
        print(f"{length:6,} tokens: {memory:.2f} GB, planned {planned:.2f}; {seconds:.0f} s in all", flush=True)


if __name__ == "__main__":
    main()
