"""Seconds per PPO update: our real CLI beside TRL 1.12, the last release with PPO, which `make test` installs.

python benchmarks/ppo_speed.py

GPT-2, all weights, 16 copies of one prompt, exactly 20 new tokens, one epoch, and a reward that costs nothing.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness import fit
from peers import PLAIN, compare, train_and_print_seconds

MODEL, ANSWERS, NEW_TOKENS = "openai-community/gpt2", 16, 20
PROMPT = '{"vars": ["x_1"], "ops": ["+", "sin"], "cons": null, "expr": "'


def reward(completion_ids):
    return [sum(ids) % 9973 / 9973 for ids in completion_ids]


def trl_loop(updates):
    sys.path.insert(0, str(Path(sys.prefix, "trl-1.12")))
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")
    policy, reference = (AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32") for _ in range(2))
    critic = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype="float32")
    # It takes only a model as its reward, so it gets one too small to cost anything.
    free = AutoModelForSequenceClassification.from_config(
        type(policy.config)(n_embd=4, n_layer=1, n_head=1, num_labels=1)
    )
    rows = Dataset.from_dict({"input_ids": [tokenizer.encode(PROMPT)] * ANSWERS})
    with tempfile.TemporaryDirectory() as folder:
        settings = PPOConfig(
            folder,
            per_device_train_batch_size=ANSWERS,
            total_episodes=ANSWERS * updates,
            num_ppo_epochs=1,
            response_length=NEW_TOKENS,
            learning_rate=1e-5,
            num_sample_generations=0,
            **PLAIN,
        )
        torch.manual_seed(0)
        train_and_print_seconds(
            PPOTrainer(settings, tokenizer, policy, reference, free, rows, critic, eval_dataset=rows)
        )


def our_cli(file, updates, critic):
    report, _, memory = fit(
        *("--config=ppo.yaml", "--data=TextData", f"--data.path={file}", f"--trainer.max_steps={updates}"),
        *("--data.val_fraction=0", "--data.test_fraction=0", f"--data.batch_size={ANSWERS}", "--model.lr=1e-5"),
        *(f"--model.rewards={__file__}:reward", "--model.stop_token_ids=[]", f"--model.max_new_tokens={NEW_TOKENS}"),
        *("--model.ppo_epochs=1", "--model.temperature=0.7", f"--model.critic={critic}", "--trainer.accelerator=cpu"),
        *("--model.num_minibatches=1", "--model.kl_coef=0.05"),
    )
    print(
        f"{'ppo':11} {'litpolicy':10} {report['seconds_per_update']:5.1f} s  {memory:.1f} GB  {critic} critic",
        flush=True,
    )
    return report["seconds_per_update"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=4, help="of which the first is not counted")
    parser.add_argument("--trl", action="store_true", help="run only TRL, in this process")
    arguments = parser.parse_args()
    if arguments.trl:
        trl_loop(arguments.updates)
        return
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rows.json"
        file.write_text(json.dumps([{"query": PROMPT}] * ANSWERS))
        ours = our_cli(file, arguments.updates, "shared")
        our_cli(file, arguments.updates, "separate")
    compare("ppo", "TRL 1.12", ours, __file__, "--trl", "--updates", arguments.updates)


if __name__ == "__main__":
    main()
