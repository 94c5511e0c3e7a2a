"""The export's README.md."""

from dataclasses import dataclass

import torch

from litpolicy.lightning_modules.core.algorithm import Algorithm
from litpolicy.lm.hub.saving import dtype_name
from litpolicy.runtime.display.markup import code, table
from litpolicy.runtime.messages import counted, score
from litpolicy.runtime.storage.redaction import redacted
from litpolicy.runtime.storage.secrets import public
from litpolicy.runtime.types import Json
from litpolicy.tasks.outcome import Outcome

from .summary import held_out, setback


@dataclass(frozen=True)
class Weights:
    """What is known of some exported weights.

    Attributes:
        source: The data that they were trained on, if a report records it.
        results: Their own scores, and no others', in the form of a report's results.
        has_report: Whether they are those that a finished run kept, so that its report is beside them.
    """

    update: int
    source: str | None
    results: Json
    warnings: list[str]
    has_report: bool


def model_card(
    module: Algorithm, weights: Weights | None = None, *, dtype: torch.dtype = torch.float32, for_upload: bool = False
) -> str:
    """Say what was trained on what, how it scored, and how to use it. Without `weights`, they are the kept ones.

    A card `for_upload` has neither the data's path nor the warnings, which may name files and quote rows.
    """
    name = type(module).__name__
    if weights is None:
        update = module.record.best_update or module.global_step
        warnings = [*module.data.warnings, *module.warnings]
        weights = Weights(
            update, module.data.describe()["source"], module.record.final_results(), warnings, has_report=True
        )
    results = weights.results
    source = None if for_upload else redacted(public(weights.source))
    worse = setback(results, module.data)
    warnings = [redacted(warning) for warning in weights.warnings if warning != worse]
    details = f"`train_report.json` has every {'score' if for_upload else 'setting'}."
    if not weights.has_report:
        details = "They are exported from a checkpoint, and have not been scored on the test split."
    if dtype != torch.float32:
        details += f" The weights were rounded to {dtype_name(dtype)} after they were scored."
    parts = [
        f"---\ntags:\n- litpolicy\n- {name.lower()}\n---",
        f"# {name} policy",
        *([f"**{worse}**"] if worse else []),
        f"Trained with litpolicy on {code(source)}." if source else "Trained with litpolicy.",
        f"These are the weights of update {weights.update:,}. {details}",
        "## Use",
        module.usage().strip(),
    ]
    splits = held_out(results, ("val", "test"))
    if splits:
        parts += ["## Held-out results", _scores(results, splits, module.data.percent_metrics)]
        parts += [code(remark) for remark in module.data.remarks(Outcome.of(results))]
    if warnings and for_upload:
        parts += ["## Warnings", f"The run gave {counted(len(warnings), 'warning')}, which its own report lists."]
    elif warnings:
        parts += ["## Warnings", "\n".join(f"- {code(warning)}" for warning in warnings)]
    return "\n\n".join(parts) + "\n"


def _scores(results: Json, splits: list[str], percent_metrics: tuple[str, ...]) -> str:
    rows = []
    for metric in dict.fromkeys(metric for split in splits for metric in results[split]):
        rows.append([code(metric), *(score(metric, results[split].get(metric), percent_metrics) for split in splits)])
    return table(["Metric", *splits], rows)
