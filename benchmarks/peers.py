"""What the comparisons with TRL share: the model, filler text, and a clock for its trainers."""

import statistics
import time
from itertools import pairwise

from harness import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "time year people way day man thing woman life child world school state family student group country".split()
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}


def words(rng, count):
    """Each word is one token."""
    return "".join(f" {rng.choice(WORDS)}" for _ in range(count))


def train_and_print_seconds(trainer):
    """The median time of an update, without the first."""
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            ends.append(time.perf_counter())

    trainer.add_callback(Clock())
    trainer.train()
    print("\nseconds", statistics.median(later - earlier for earlier, later in pairwise(ends)))


def compare(workload, peer, our_seconds, *arguments):
    """Run a script that ends in `train_and_print_seconds`, and print its line of the table."""
    output, _, memory = measure(*arguments)
    seconds = float(output.rpartition("seconds ")[2].split()[0])
    print(
        f"{workload:11} {peer:10} {seconds:5.1f} s  {memory:.1f} GB  {seconds / our_seconds:.2f}x our time", flush=True
    )
