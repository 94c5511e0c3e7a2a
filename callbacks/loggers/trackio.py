"""A Lightning logger for Trackio, which is an optional extra."""

import importlib.util
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from litpolicy.callbacks.run import hub
from litpolicy.errors import require
from litpolicy.runtime.types import Json


class TrackioLogger(Logger):
    """Log scalars and settings to Trackio.

    Args:
        project: The Trackio project.
        name: The run's name there. A relaunch with the same name goes on in that run. Unset: Trackio makes one up.
        space_id: A Hugging Face Space to log to. Unset: the logs stay on this machine.
        private: Whether that Space, and the bucket that holds its logs, are private.
    """

    def __init__(
        self, project: str = "litpolicy", name: str | None = None, space_id: str | None = None, private: bool = True
    ) -> None:
        super().__init__()
        require(importlib.util.find_spec("trackio"), "TrackioLogger needs Trackio. Install it: pip install trackio")
        self._project = project
        self._name = name
        self._space_id = space_id
        self._config: Json = {}
        self._private = private

    @property
    def name(self) -> str:
        """The project."""
        return self._project

    @property
    def version(self) -> str | None:
        """The run."""
        return self._name

    @rank_zero_only
    def log_hyperparams(self, params: object, *args: object, **kwargs: object) -> None:
        """Keep the settings until the run opens. They are the first thing logged, so the Space is checked here."""
        if self._space_id is not None and self._private:
            hub.refuse_public_space(self._space_id)
        self._config.update(params if isinstance(params, Mapping) else vars(params))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log scalars against the update."""
        self._run.log({name: float(value) for name, value in metrics.items() if name != "epoch"}, step)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """Flush. The test that follows training opens the same run again."""
        run = vars(self).pop("_run", None)
        if run is not None:
            self._name = run.name
            run.finish()

    @cached_property
    def _run(self) -> Any:
        import trackio

        options: Json = {"space_id": self._space_id, "resume": "allow" if self._name else "never"}
        return trackio.init(
            self._project, self._name, config=self._config, embed=False, private=self._private, **options
        )
