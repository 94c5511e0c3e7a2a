"""One update of the grpo workload with ten times the rows, group, prompt, completion or turns.

python benchmarks/run.py scaling
"""

import tempfile
from pathlib import Path

from harness import workloads
from harness.processes import fit
from harness.workloads import COMMON, GRPO, OBSERVATION_TOKENS, rows, words

BASE = {"rows": 1, "group": 8, "prompt": 400, "completion": 64, "turns": 1}
CHANGES = [{}, *({key: 10 * BASE[key]} for key in ("rows", "group", "prompt", "completion"))]
CHANGES += [{"completion": 16, "turns": turns} for turns in (2, 20)]


def update(size):
    episodes = f"--model.environment={workloads.__file__}:Observer", f"--model.max_turns={size['turns']}"
    with tempfile.TemporaryDirectory() as folder:
        file = rows(lambda rng: {"prompt": words(rng, size["prompt"])}, size["rows"])(Path(folder), 1)
        report, _, memory = fit(
            *(*GRPO, *COMMON, f"--data.path={file}", "--trainer.max_steps=1", "--data.max_length=8192"),
            *(f"--data.batch_size={size['rows']}", f"--model.num_generations={size['group']}"),
            *(f"--model.max_new_tokens={size['completion']}",),
            *(episodes if size["turns"] > 1 else ()),
        )
    return *(report["results"]["train"][f"seconds/{phase}"] for phase in ("sampling", "training")), memory


def main():
    print(
        "| Change | Distinct tokens | Sampling | Training | For 1,000 tokens | Peak memory |\n|---|---|---|---|---|---|"
    )
    for change in CHANGES:
        size = BASE | change
        answer = size["turns"] * (size["completion"] + OBSERVATION_TOKENS) - OBSERVATION_TOKENS
        tokens = size["rows"] * (size["prompt"] + size["group"] * answer)
        sampling, training, memory = update(size)
        name = ", ".join(f"{key} {value:,}" for key, value in change.items()) or "none"
        times = " | ".join(f"{seconds:.1f} s" for seconds in (sampling, training, (sampling + training) / tokens * 1e3))
        print(f"| {name} | {tokens:,} | {times} | {memory:.1f} GB |", flush=True)


if __name__ == "__main__":
    main()
