"""The table that `predict` writes for a model that answers prompts."""

from collections.abc import Mapping

import pandas as pd

from litpolicy.lightning_modules.language.evaluation.display import as_cell
from litpolicy.lm.tokenising import Example
from litpolicy.rollouts.collector import Collector
from litpolicy.runtime.messages import Warnings

from .answers import write_answers

COLUMNS = ["row", "sample", "prompt", "answer", "stopped", "note"]


def predictions(
    examples: Mapping[int, Example | None], samples: int | None, collector: Collector, warnings: Warnings
) -> pd.DataFrame:
    """Make a table with a line for each sample of each numbered row, or else for its greedy answer, written or not."""
    groups = write_answers(collector, examples, samples, warnings)
    lines = []
    for row, example in examples.items():
        prompt = as_cell(example.asked if example else None)
        why_not = "no usable prompt" if example is None else "prompt too long for the model"
        for sample, answer in enumerate(groups[row]):
            written = (answer.text, answer.stopped, "") if answer else ("", False, why_not)
            lines.append((row, sample, prompt, *written))
    table = pd.DataFrame(lines, columns=COLUMNS)  # a process may have no rows
    answers = [answer for group in groups.values() for answer in group]
    has_episodes = not collector.world.is_empty
    if has_episodes:
        table["ended"] = [answer.episode.ending if answer and answer.episode else "" for answer in answers]
    if has_episodes or collector.tokeniser.template.reasoning.is_native:
        table["final_answer"] = [answer.final_answer if answer else "" for answer in answers]
        table["reasoning"] = [answer.reasoning if answer else "" for answer in answers]
    for note in filter(None, table["note"]):
        warnings.add(f"Some rows get no answer ({note}); their `note` says so.")
    return table.drop(columns="sample") if samples is None else table
