"""Peak memory and time of sharded and 4-bit training on a CPU, each beside the plain run and beside the memory plan.

python benchmarks/run.py large_models [JOB ...]
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from harness import workloads
from harness.processes import fit

SMOL = "--model.model_name_or_path=HuggingFaceTB/SmolLM2-{}-Instruct".format
SFT = ("--config=sft.yaml", "--data=TextData", "--data.batch_size=2", "--model.max_new_tokens=4")
TWO = (*SFT, SMOL("360M"), "--trainer.devices=2")
ADAPTER = (*SFT, SMOL("1.7B"), "--model.lora.r=16", "--trainer.precision=bf16-mixed")
JOBS = {
    "ddp": (workloads.short_row, (*TWO, "--trainer.strategy=ddp")),
    "fsdp": (workloads.short_row, (*TWO, "--trainer.strategy=fsdp")),
    "bf16": (workloads.short_row, ADAPTER),
    "nf4": (workloads.short_row, (*ADAPTER, "--model.quantization=nf4")),
    "experts": (workloads.short_row, (*SFT, f"--model.model_name_or_path={workloads.GRANITE}", "--model.lora.r=16")),
    "dpo": (workloads.schema_pair, workloads.DPO),
    "grpo": (lambda rng: {"prompt": workloads.words(rng, 400)}, (*workloads.GRPO, "--model.eval_generations=0")),
}
SHORT = ("--trainer.max_steps=3", "--trainer.val_check_interval=3", "--model.evaluate_before=false")
SHORT += ("--data.max_val_rows=2", "--data.max_test_rows=2", "--trainer.accelerator=cpu")


def main(names):
    print("| Job | Seconds for an update | Whole command | Each process's peak | Plan |\n|---|---|---|---|---|")
    for name in names or JOBS:
        make_row, line = JOBS[name]
        with tempfile.TemporaryDirectory() as folder:
            rng = random.Random(0)
            Path(folder, "rows.json").write_text(json.dumps([make_row(rng) for _ in range(60)]))
            noting = "--trainer.callbacks+=harness.clock.Peaks", f"--trainer.callbacks.folder={folder}"
            report, seconds, _ = fit(*line, *SHORT, f"--data.path={folder}/rows.json", *noting)
            peaks = [float(file.read_text()) for file in sorted(Path(folder).glob("peak*"))]
        shown = " and ".join(f"{peak:.2f}" for peak in peaks)
        plan = report["memory_plan"]["total"] / 1e9
        cells = f"{report['seconds_per_update']:.1f} s", f"{seconds:.0f} s", f"{shown} GB"
        print(f"| {name} | {' | '.join(cells)} | {plan:.2f} GB ({plan / max(peaks) - 1:+.0%}) |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
