"""The export's README.md."""

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.runtime.markup import code, table

from .summary import held_out


def model_card(module: Algorithm) -> str:
    """What was trained on what, how it scored, and how to use it."""
    name = type(module).__name__
    results = module.record.final_results()
    splits = held_out(results, ("val", "test"))
    metrics = list(dict.fromkeys(metric for split in splits for metric in results[split]))
    rows = [[code(m), *(f"{results[s][m]:.4g}" if m in results[s] else "" for s in splits)] for m in metrics]
    parts = [
        f"---\ntags:\n- litpolicy\n- {name.lower()}\n---",
        f"# {name} policy",
        f"Trained with litpolicy on {code(module.data.describe()['source'])}. `train_report.json` has every setting.",
        "## Use",
        module.usage().strip(),
    ]
    if rows:
        parts += ["## Held-out results", table(["Metric", *splits], rows)]
    if "verdict" in results:
        parts.append(f"Verdict on the test period: **{results['verdict']}**.")
    if warnings := [*module.data.warnings, *module.warnings]:
        parts += ["## Warnings", "\n".join(f"- {code(warning)}" for warning in warnings)]
    return "\n\n".join(parts) + "\n"
