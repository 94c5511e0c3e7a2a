"""The table that `predict` writes for a model that answers prompts."""

import pandas as pd

from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.collector import Collector
from litpolicy.rollouts.monitoring.failures import warn_of_faults
from litpolicy.runtime.messages import Warnings

from .evaluation.display import as_cell


def predictions(
    rows: list[int], examples: list[Example | None], collector: Collector, warnings: Warnings
) -> pd.DataFrame:
    """Answer some rows greedily, and make a table with one line for each, answered or not."""
    answers = collector.answer_greedily(examples)
    warn_of_faults(answers, warnings)
    lines = []
    for row, example, answer in zip(rows, examples, answers, strict=True):
        why_not = "no usable prompt" if example is None else "prompt too long for the model"
        lines.append(
            {
                "row": row,
                "prompt": as_cell(example.asked if example else None),
                "answer": answer.text if answer else "",
                "stopped": bool(answer and answer.stopped),
                "note": "" if answer else why_not,
            }
        )
    table = pd.DataFrame(lines, columns=["row", "prompt", "answer", "stopped", "note"])  # a process may have no rows
    has_episodes = not collector.world.is_empty
    if has_episodes:
        table["ended"] = [answer.episode.ending if answer and answer.episode else "" for answer in answers]
    if has_episodes or collector.tokeniser.template.reasoning.is_native:
        table["final_answer"] = [answer.final_answer if answer else "" for answer in answers]
        table["reasoning"] = [answer.reasoning if answer else "" for answer in answers]
    for note in filter(None, table["note"]):
        warnings.add(f"Some rows get no answer ({note}); their `note` says so.")
    return table
