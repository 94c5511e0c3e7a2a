"""The export's README.md."""

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.runtime.markup import code, table
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome

from .summary import held_out


def model_card(module: Algorithm) -> str:
    """Say what was trained on what, how it scored, and how to use it."""
    name = type(module).__name__
    results = module.record.final_results()
    parts = [
        f"---\ntags:\n- litpolicy\n- {name.lower()}\n---",
        f"# {name} policy",
        f"Trained with litpolicy on {code(module.data.describe()['source'])}. `train_report.json` has every setting.",
        "## Use",
        module.usage().strip(),
    ]
    splits = held_out(results, ("val", "test"))
    if splits:
        parts += ["## Held-out results", _scores(results, splits)]
        parts += [code(remark) for remark in module.data.remarks(Outcome.of(results))]
    warnings = [*module.data.warnings, *module.warnings]
    if warnings:
        parts += ["## Warnings", "\n".join(f"- {code(warning)}" for warning in warnings)]
    return "\n\n".join(parts) + "\n"


def _scores(results: Json, splits: list[str]) -> str:
    rows = []
    for metric in dict.fromkeys(metric for split in splits for metric in results[split]):
        cells = [f"{results[split][metric]:.4g}" if metric in results[split] else "" for split in splits]
        rows.append([code(metric), *cells])
    return table(["Metric", *splits], rows)
