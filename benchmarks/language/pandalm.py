"""A reward model or DPO on PandaLM's pairs, split by prompt, beside the rule that the longer answer wins.

python benchmarks/run.py pandalm testset-v1.json reward.yaml [FLAG ...]
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness.processes import fit


def with_majority(row):
    """The winner is the answer that at least two of the three people chose. Anything else is a tie."""
    verdict, votes = Counter(row[f"annotator{number}"] for number in (1, 2, 3)).most_common(1)[0]
    kept = {name: row[name] for name in ("instruction", "input", "response1", "response2")}
    return kept | {"winner": verdict if votes >= 2 else "tie"}


def main(file, config, *flags):
    with tempfile.TemporaryDirectory() as folder:
        pairs = Path(folder, "pairs.json")
        pairs.write_text(json.dumps([with_majority(row) for row in json.loads(Path(file).read_text("utf-8"))]))
        line = (f"--config={config}", f"--data.path={pairs}", "--data.test_fraction=0.25", "--data.max_test_rows=null")
        line += ("--data.max_val_rows=null", "--model.evaluate_before=false", "--model.lr=2e-4")
        line += ("--trainer.max_steps=-1", "--trainer.max_epochs=1", "--trainer.val_check_interval=25")
        report, seconds, _ = fit(*line, *flags)
    results = report["results"]
    print(f"{report['dataset']['splits']} pairs, {seconds / 60:.0f} minutes")
    for name in ("accuracy", "longer_wins", "gain_over_length", "prefers_longer"):
        mean, error = results["test"][name], results["standard_errors"]["test"][name]
        print(f"{name}: {mean:.1%}, 95% interval {mean - 1.96 * error:.1%} to {mean + 1.96 * error:.1%}")
    print(*report["warnings"], sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
