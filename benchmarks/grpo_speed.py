"""Seconds per GRPO update: our real CLI beside TRL, on the same model, prompt, adapter and precision.

python benchmarks/grpo_speed.py

One prompt of 400 tokens, and 8 answers of exactly 64 tokens at temperature 1, with LoRA of rank 16.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from harness import fit
from peers import MODEL, PLAIN, compare, train_and_print_seconds, words

GENERATIONS, NEW_TOKENS = 8, 64
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PEERS = {"TRL 2 x 4": 2, "TRL 8 x 1": 8}  # batch size; accumulation makes up the 8 answers


def reward(completion_ids, **columns):
    """Free, and different for every answer, so that no pass is skipped."""
    assert {len(ids) for ids in completion_ids} == {NEW_TOKENS}
    return [sum(ids) % 9973 / 9973 for ids in completion_ids]


def trl_loop(file, batch_size, updates):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(
        str(file.parent / "trl"),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=GENERATIONS // batch_size,
        num_generations=GENERATIONS,
        max_completion_length=NEW_TOKENS,
        generation_kwargs={"min_new_tokens": NEW_TOKENS},
        max_steps=updates,
        learning_rate=2e-5,
        **PLAIN,
    )
    rows = Dataset.from_list(json.loads(file.read_text()))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    train_and_print_seconds(GRPOTrainer(model, reward, settings, train_dataset=rows, peft_config=lora))


def our_cli(file, updates):
    report, _, memory = fit(
        *("--config=grpo.yaml", "--data=TextData", f"--data.path={file}", f"--trainer.max_steps={updates}"),
        *("--data.val_fraction=0", "--data.test_fraction=0", "--data.batch_size=1", "--trainer.accelerator=cpu"),
        *(f"--model.rewards={__file__}:reward", f"--model.lora.target_modules={PROJECTIONS}", "--model.lr=2e-5"),
        *("--model.stop_token_ids=[]", f"--model.max_new_tokens={NEW_TOKENS}", "--model.temperature=1"),
        *(f"--model.num_generations={GENERATIONS}", "--model.max_resamples=0"),
    )
    seconds, sampling = report["seconds_per_update"], report["results"]["train"]["seconds/sampling"]
    print(
        f"{'grpo':11} {'litpolicy':10} {seconds:5.1f} s  {memory:.1f} GB  of which sampling {sampling:.1f} s",
        flush=True,
    )
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=3, help="of which the first is not counted")
    parser.add_argument("--peers", nargs="*", default=list(PEERS))
    parser.add_argument("--trl", nargs=2, metavar=("FILE", "BATCH"), help="run only TRL, in this process")
    arguments = parser.parse_args()
    if arguments.trl:
        trl_loop(Path(arguments.trl[0]), int(arguments.trl[1]), arguments.updates)
        return
    with tempfile.TemporaryDirectory() as folder:
        file, rng = Path(folder) / "rows.json", random.Random(0)
        file.write_text(json.dumps([{"prompt": words(rng, 400)} for _ in range(arguments.updates)]))
        ours = our_cli(file, arguments.updates)
        for peer in arguments.peers:
            compare("grpo", peer, ours, __file__, "--trl", file, PEERS[peer], "--updates", arguments.updates)


if __name__ == "__main__":
    main()
