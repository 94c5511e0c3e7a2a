"""PPO against a real reward model: DistilGPT2 learns to continue neutral review openings in a positive way.

python benchmarks/run.py ppo_sentiment [more flags for fit]
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

from harness.processes import fit

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
THINGS = "film movie book story show play album game hotel restaurant plot cast ending series novel script".split()
OPENINGS = (
    *("The {} was", "This {} is", "I thought the {} was", "Overall, the {}", "My opinion of this {} is that"),
    *("After all that, the {} felt", "To be honest, this {}", "What I noticed about the {} was", "The whole {} seemed"),
    *("Critics say the {} is", "In the end, that {}", "Compared with the last one, this {}", "A {} like this"),
    *("When I think of the {}, I", "My friends found the {}", "For the most part the {}"),
)


def main():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "prompts.json"
        file.write_text(json.dumps([{"prompt": text.format(x)} for text, x in itertools.product(OPENINGS, THINGS)]))
        report, seconds, _ = fit(
            *("--config=ppo.yaml", "--data=TextData", f"--data.path={file}", "--data.batch_size=32"),
            *("--data.test_fraction=0.15", "--model.model_name_or_path=distilbert/distilgpt2", "--model.lr=1e-5"),
            *(f"--model.rewards={JUDGE}", "--model.max_new_tokens=16", "--model.temperature=0.7"),
            *("--model.ppo_epochs=2", "--model.num_minibatches=1", "--model.kl_coef=0.05", "--model.pass_reward=0.5"),
            "--early_stopping.monitor=val/sampled_reward",
            *("--trainer.max_steps=48", "--trainer.val_check_interval=12", *sys.argv[1:]),
        )
    results = report["results"]
    for split in ("test_before", "test"):
        print(f"{split}: P(positive) {results[split]['sampled_reward']:.3f}, greedy {results[split]['reward']:.3f}")
    print(f"KL at the end: {results['train']['sequence_kl']:.2f} nats an answer; {seconds:.0f} s in all")


if __name__ == "__main__":
    main()
