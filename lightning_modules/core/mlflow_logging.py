"""Make what a run logs acceptable to MLflow, whose file store uses each name as a path."""

import re
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger
from lightning.pytorch.utilities import rank_zero_only

from litpolicy.errors import listing
from litpolicy.runtime.messages import log

LONGEST_NAME = 200  # MLflow takes 250 characters, with the logger's prefix
LONGEST_VALUE = 250  # where Lightning would cut it without a mark
_SPLIT = re.compile(r"(?:train|val|test)/(?=\w)")


def adapt_to_mlflow(logger: Logger) -> None:
    """If it is an `MLFlowLogger`, put our names into MLflow's form, whoever logs to it."""
    if isinstance(logger, MLFlowLogger):
        vars(logger).update(log_metrics=partial(_log_metrics, logger), log_hyperparams=partial(_log_settings, logger))


def mlflow_name(name: str) -> str:
    """Keep only the slash after a split, so that no name is another's folder: `val/reward.correct`.

    A name that loses characters gets a checksum, which keeps it apart from others that lose theirs.
    """
    split = found[0] if (found := _SPLIT.match(name)) else ""
    dotted = split + name.removeprefix(split).replace("/", ".")
    safe = re.sub(r"^\.|[^\w/. -]", "_", dotted, flags=re.ASCII)[:LONGEST_NAME]
    return safe if safe == dotted else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"


def _log_metrics(logger: MLFlowLogger, metrics: Mapping[str, float], step: int | None = None) -> None:
    type(logger).log_metrics(logger, {mlflow_name(name): value for name, value in metrics.items()}, step)


@rank_zero_only
def _log_settings(logger: MLFlowLogger, params: object) -> None:
    """Log the settings that the MLflow run does not have yet. It refuses to change one, as a resumed run may."""
    texts = dict(_flattened(params if isinstance(params, Mapping) else vars(params)))
    stored = logger.experiment.get_run(logger.run_id).data.params
    changed = [name for name, text in texts.items() if stored.get(name, text) != text]
    if changed:
        log.warning(f"Warning: the MLflow run keeps its earlier value of {listing(changed, 3)}.")
    type(logger).log_hyperparams(logger, {name: text for name, text in texts.items() if name not in stored})


def _flattened(settings: Mapping[Any, object], path: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{path}{key}.")
        else:
            text = str(value)
            yield mlflow_name(f"{path}{key}"), text if len(text) <= LONGEST_VALUE else text[: LONGEST_VALUE - 3] + "..."
