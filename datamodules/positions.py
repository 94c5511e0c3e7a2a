"""`PositionData`: the bars of one asset or of several, as a problem of which position to hold."""

from dataclasses import replace

import pandas as pd

from litpolicy.data.decisions import Act, Evaluation, TrainedPolicy
from litpolicy.data.offline_splits import Holdout
from litpolicy.data.readers.sources import require_one_path
from litpolicy.errors import UsageError
from litpolicy.runtime.types import Json
from litpolicy.tasks.market.positions import acting, evaluation, wording
from litpolicy.tasks.market.positions.schema import PositionSchema
from litpolicy.tasks.market.positions.settings import PositionSettings
from litpolicy.tasks.market.positions.splits import PositionSplits
from litpolicy.tasks.market.series.settings import column_keys
from litpolicy.tasks.market.series.walk_forward import WalkForward
from litpolicy.tasks.outcome import Outcome

from .market import BacktestedData


class PositionData(BacktestedData[PositionSplits]):
    """Bars of ordinary assets, in which a policy takes a position at each close and pays for what it trades.

    Args:
        path: A table: a file, folder, glob, hf:// URL or Hub id. Unset: generated bars with a slow signal.
        cost_bps: What buying or selling costs, in basis points of the amount: fees, half the spread and slippage.
            Going from long to short pays it twice. It has to be set.
        positions: Those that the policy may hold, as multiples of an asset's share of the equity. They include 0.
        columns: The column for a role, where its name is not found by itself; null for none. The roles are time,
            date, asset, split, open, high, low, close and volume.
        features: The feature columns. Unset: every other column of numbers.
        trusted_columns: Columns to accept although they seem to know the future.
        level_columns: Features to turn into returns or changes. Unset: those that wander on the training rows.
        time_format: A strptime format for the times. Unset: ISO, epoch, or the one format that fits.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        history_length: Bars in a state, beside the trends that sum up the earlier returns.
        evidence_level: The policy stays out, unless luck has at most this chance of giving its validation return, and
            its verdict is edge. With null, it always trades as trained.
        max_gap: A pause longer than this many bars cuts an asset's history, unless the market was closed.
        val_fraction: The share of times, just before the test's, that selects the best policy.
        test_fraction: The share of times, at the end, that is scored once.
        embargo: Times left unused between splits. Unset: history_length.
        folds: Walk forward: cut the test rows into this many periods, train anew before each, and pool the results.
        fold: Run only this fold, counted from 1.
        generated_rows: The number of generated bars.
        planted_edge: A generated bar's expected move for a signal of 1, in volatilities; 0 makes a random walk.
        batch_size: Transitions in one process's batch.
        seed: Seeds the generated bars and the order. Unset: the run's seed.
    """

    settings: PositionSettings
    kind = "positions"
    world_ignores_actions = True  # no trade moves the price
    cloning_epochs = 0  # the logged actions are random
    lower_is_better = wording.LOWER_IS_BETTER
    compared_metrics = wording.COMPARED_METRICS
    percent_metrics = wording.PERCENT_METRICS

    def __init__(
        self,
        path: str | None = None,
        *,
        cost_bps: float | None = None,
        positions: tuple[float, ...] = (-1.0, 0.0, 1.0),
        columns: dict[str, str | None] | None = None,
        features: list[str] | None = None,
        trusted_columns: list[str] | None = None,
        level_columns: list[str] | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        history_length: int = 1,
        evidence_level: float | None = 0.05,
        max_gap: float = 3.0,
        val_fraction: float = 0.2,
        test_fraction: float = 0.2,
        embargo: int | None = None,
        folds: int = 1,
        fold: int | None = None,
        generated_rows: int = 60_000,
        planted_edge: float = 0.1,
        batch_size: int = 1024,
        seed: int | None = None,
    ) -> None:
        require_one_path(path)
        if cost_bps is None:
            raise UsageError(
                "data.cost_bps is not set. Give what a trade costs you in basis points of its size, with fees, half "
                "the spread and slippage, as in: --data.cost_bps 5"
            )
        super().__init__(batch_size, val_fraction, test_fraction, seed, encoding)
        self.remember_arguments()
        self.path = path
        embargo = history_length if embargo is None else embargo
        self.settings = PositionSettings(
            path=path,
            file_options=replace(self.file_options, decimal=decimal),
            columns=columns or {},
            features=column_keys(features),
            trusted_columns=column_keys(trusted_columns) or [],
            level_columns=column_keys(level_columns),
            time_format=time_format,
            history_length=history_length,
            evidence_level=evidence_level,
            max_gap=max_gap,
            walk_forward=WalkForward(val_fraction, test_fraction, embargo, folds, fold),
            generated_rows=generated_rows,
            planted_edge=planted_edge,
            seed=self.seed,
            positions=tuple(sorted(position + 0.0 for position in positions)),
            cost_bps=cost_bps,
        )

    def make_splits(self, holdout: Holdout) -> PositionSplits:
        """Split the table by time."""
        return PositionSplits(self.settings, holdout, self.trained_schema, is_trained_on=self._is_trained_on)

    def decisions(self, split: str) -> int:
        """Count a split's bars, each of which makes a transition from every position."""
        return self.splits.decisions(split)

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Backtest a policy. On the test split, add the task's baselines, the earlier folds and the verdict."""
        prepared = self.splits.prepared
        if split == "val":
            return evaluation.validation(prepared, policy, share)
        own = evaluation.backtest_fold(prepared, policy, share)
        return evaluation.pooled_test(prepared, self.with_earlier_folds(own))

    @property
    def default_action(self) -> int | None:
        """Staying flat, where a policy must displace that on evidence."""
        return None if self.settings.evidence_level is None else self.settings.positions.index(0)

    def decide(self, policy: TrainedPolicy) -> pd.DataFrame:
        """Follow the policy through the table."""
        return acting.decide(self.settings, self.splits.schema, policy)

    def headline(self, outcome: Outcome) -> str:
        """Say what the policy made after costs, whether that is more than luck, and at which cost it is gone."""
        return wording.headline(outcome, self.settings.cost_bps) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """Say what the costs did, the test's verdict, and what the policy looks at."""
        return wording.remarks(outcome)

    def state_dict(self) -> Json:
        """Store how the table was read, so that a trained policy reads any later table the same way."""
        return {"position_schema": self.splits.schema.as_dict()}

    def load_state_dict(self, state_dict: Json) -> None:
        """Adopt a trained policy's way of reading tables."""
        self.trained_schema = PositionSchema.from_dict(state_dict["position_schema"]).under(self.settings)
