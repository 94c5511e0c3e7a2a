"""What the splits of every trading task share."""

from typing import Generic, Protocol, TypeVar, cast

import pandas as pd

from litpolicy.data.offline_splits import Holdout, OfflineSplits
from litpolicy.runtime.messages import Warnings
from litpolicy.runtime.types import Array

from .settings import SeriesSettings


class _WarnsOfRows(Protocol):
    def warn(self, warnings: Warnings) -> None:
        """Say which rows were left out."""


class _PreparedSeries(Protocol):
    @property
    def schema(self) -> object:
        """How the rows were turned into states."""

    @property
    def reading(self) -> _WarnsOfRows:
        """How the series was found in its table."""


Series = TypeVar("Series", bound=_PreparedSeries)
Settings = TypeVar("Settings", bound=SeriesSettings)
Schema = TypeVar("Schema")


class SeriesSplits(OfflineSplits[Series], Generic[Series, Settings, Schema]):
    """The periods of a time series.

    Args:
        is_trained_on: Whether the rows are read for training, which prints an account of them. If not, rows that are
            left out are warned of.
    """

    def __init__(self, settings: Settings, holdout: Holdout, schema: Schema | None, *, is_trained_on: bool) -> None:
        super().__init__(holdout, schema)
        self.settings = settings.holding_out(holdout.fractions)
        self._schema = schema
        self._is_trained_on = is_trained_on

    def prepare_series(self) -> Series:
        """Read, check and split the table, with the trained policy's schema if there is one."""
        raise NotImplementedError

    def read(self) -> Series:
        """Prepare the series, and warn of the rows that no account will tell of."""
        prepared = self.prepare_series()
        if not self._is_trained_on:
            prepared.reading.warn(self.settings.file_options.warnings)
        return prepared

    @property
    def schema(self) -> Schema:
        """How tables are read: as by the trained policy, if there is one."""
        return self._schema or cast(Schema, self.prepared.schema)


def period_of(time: Array) -> dict[str, str]:
    """Give the first and the last of some times, for the report."""
    return {"from": pd.Timestamp(time[0], tz="UTC").isoformat(), "to": pd.Timestamp(time[-1], tz="UTC").isoformat()}
