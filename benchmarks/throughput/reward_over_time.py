"""Reward against wall time on one GRPO job, for us and for TRL, with the same settings. It draws docs/reward.png.

python benchmarks/run.py reward_over_time

SmolLM2-135M-Instruct with LoRA learns to answer in about 40 characters.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

from harness.processes import ROOT, measure
from harness.workloads import COMMON, PROJECTIONS, SMOL, WORDS
from peers.environments import python_of

UPDATES, PROMPTS, GENERATIONS, NEW_TOKENS, LR = 30, 2, 8, 24, 1e-3
QUESTIONS = ("Describe a {}.", "What makes a good {}?", "Tell me about your favourite {}.", "Why does a {} matter?")


def reward(completions, **columns):
    scores = [max(0, 1 - abs(len(answer[0]["content"]) - 40) / 120) for answer in completions]
    print(f"\nreward {time.time()} {sum(scores) / len(scores)}", flush=True)
    return scores


def trl(file):
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    from peers.speed_peers import PLAIN, load, rows

    sizes = {"per_device_train_batch_size": PROMPTS * GENERATIONS, "max_completion_length": NEW_TOKENS}
    rate = {"learning_rate": LR, "lr_scheduler_type": "constant"}
    settings = GRPOConfig(file.parent, max_steps=UPDATES, num_generations=GENERATIONS, **sizes, **rate, **PLAIN)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    GRPOTrainer(load(SMOL), reward, settings, train_dataset=rows(file), peft_config=lora).train()


def curve(*arguments, **options):
    start = time.time()
    found = re.findall(r"^reward ([\d.]+) ([\d.]+)", measure(*arguments, **options)[0], re.MULTILINE)
    return [float(stamp) - start for stamp, _ in found], [float(score) for _, score in found]


def main():
    from matplotlib.figure import Figure

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.json")
        asked = [question.format(word) for question in QUESTIONS for word in WORDS]
        file.write_text(json.dumps([{"prompt": [{"role": "user", "content": text}]} for text in asked]))
        ours = curve(
            *(ROOT / "cli.py", "fit", "--config=grpo.yaml", "--data=TextData", f"--data.path={file}", *COMMON),
            *(f"--data.batch_size={PROMPTS}", f"--model.rewards={__file__}:reward", f"--model.lr={LR}"),
            *(
                f"--model.max_new_tokens={NEW_TOKENS}",
                f"--model.num_generations={GENERATIONS}",
                "--model.temperature=1",
            ),
            *(f"--trainer.max_steps={UPDATES}", f"--trainer.default_root_dir={folder}"),
        )
        curves = {"litpolicy": ours, "TRL 1.20": curve(__file__, file, python=python_of("trl"))}
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, (seconds, scores) in curves.items():
        axes.plot(seconds, scores, marker="o", markersize=3, label=name)
        print(
            f"{name}: first five {sum(scores[:5]) / 5:.2f}, last five {sum(scores[-5:]) / 5:.2f}, {seconds[-1]:.0f} s"
        )
    axes.set(xlabel="Seconds since launch; a dot is one update", ylabel="Mean training reward", xlim=0, ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(ROOT / "docs/reward.png", dpi=110)


if __name__ == "__main__":
    trl(Path(sys.argv[1])) if len(sys.argv) > 1 else main()
