"""`MarketData`: a market table as an offline-RL problem, and what it shares with `PositionData`."""

from dataclasses import replace

import pandas as pd

from litpolicy.data.decisions import Act, Evaluation, TrainedPolicy
from litpolicy.data.offline_splits import Holdout
from litpolicy.data.readers.sources import require_one_path
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.market import acting
from litpolicy.tasks.market.reading.schema import MarketSchema
from litpolicy.tasks.market.scoring import evaluation, wording
from litpolicy.tasks.market.series import verdict
from litpolicy.tasks.market.series.settings import SeriesSettings, column_keys
from litpolicy.tasks.market.series.walk_forward import WalkForward
from litpolicy.tasks.market.settings import MarketSettings
from litpolicy.tasks.market.simulator import Rules
from litpolicy.tasks.market.splits import MarketSplits
from litpolicy.tasks.outcome import Outcome

from .base import Data
from .offline import OfflineData, TaskSplits


class BacktestedData(OfflineData[TaskSplits]):
    """A time series on which a policy is backtested: in walk-forward folds, and staying out unless it shows an edge."""

    monitor = "val/log_return"
    settings: SeriesSettings
    _earlier_folds: tuple[evaluation.FoldResult, ...] = ()
    _own_fold: evaluation.FoldResult | None = None

    def decisions(self, split: str) -> int:
        """Count the rows of a split at which a policy decides."""
        return self.size(split)

    def with_earlier_folds(self, own: evaluation.FoldResult) -> list[evaluation.FoldResult]:
        """Keep this run's test for a later fold, and list it after those of the earlier ones."""
        self._own_fold = own
        return [*self._earlier_folds, own]

    def earlier_folds(self) -> list[Json]:
        """List the folds before this run, which is the last fold and is trained on the most rows."""
        return [{"fold": fold} for fold in self.settings.walk_forward.earlier_folds]

    def pool(self, earlier: Data) -> None:
        """Keep an earlier fold's result for this run's test. Only the main process has one."""
        assert isinstance(earlier, BacktestedData)
        if earlier._own_fold is not None:
            self._earlier_folds += (earlier._own_fold,)

    def is_convincing(self, metrics: Metrics, settings_tried: int) -> bool:
        """Whether a validation's return is more than luck would give the best of some settings."""
        level = self.settings.evidence_level
        assert level is not None
        return verdict.is_convincing(metrics["evidence"], level, settings_tried, self.decisions("val"), self.warnings)

    def has_passed(self, findings: Json) -> bool:
        """Whether the test's verdict is `edge`."""
        return bool(findings["verdict"] == "edge")


class MarketData(BacktestedData[MarketSplits]):
    """Up/down markets or OHLCV bars, traded by a behaviour policy in a simulator with fees.

    Args:
        path: A table: a file, folder, glob, hf:// URL or Hub id. Unset: a generated market.
        columns: The column for a role, where its name is not found by itself; null for none. The roles are time,
            date, outcome, up_ask, down_ask, market, end, split, open, high, low, close and volume.
        features: The feature columns. Unset: every other column of numbers.
        known_at_decision: Features that may be seen before their market resolves. Asks are always seen.
        trusted_columns: Columns to accept although they seem to know the future. Listing the outcome allows outcomes
            that repeat.
        level_columns: Features to turn into returns or changes. Unset: those that wander on the training rows.
        time_format: A strptime format for the times. Unset: ISO, epoch, or the one format that fits.
        encoding: The encoding of text files, such as cp1250. Unset: it is detected.
        decimal: The decimal mark of text tables, a point or a comma. Unset: the one that the file's numbers show.
        history_length: Rows, and resolved markets, in a state.
        show_costs: Add what a share of each side costs now, fee included, to the state.
        all_actions: Learn from what every action would have paid at a row, and not only from the logged one.
        evidence_level: The policy stays out, unless luck has at most this chance of giving its validation return, and
            its verdict is edge. With null, it always trades as trained.
        max_gap: A pause longer than this many markets cuts histories and episodes, unless the market was closed.
        stakes: The shares of equity that one decision can spend on Up or on Down, fee included.
        max_exposure: The largest share of equity that open stakes may add up to.
        fee_rate: The taker fee for a share at ask p is fee_rate * (p * (1 - p)) ** fee_exponent.
        fee_exponent: The exponent in the fee; see fee_rate.
        risk_lambda: The reward's penalty on growth of the maximum drawdown. It would outweigh a small edge, so small
            stakes limit the risk instead.
        soft_dd_penalty: The reward's penalty on losses beyond soft_dd_limit.
        soft_dd_limit: The drawdown at which that penalty starts.
        behavioral_temperature: The softmax temperature of the behaviour policy.
        restart_drawdown: The drawdown at which the behaviour policy gets a fresh account.
        episode_span_days: The length of an episode.
        episode_stride_days: The time from one episode's start to the next one's.
        val_fraction: The share of rows, just before the test rows, that selects the best policy.
        test_fraction: The share of rows, at the end, that is scored once.
        embargo: Markets left unused between splits. Unset: history_length.
        folds: Walk forward: cut the test rows into this many periods, train anew before each, and pool the results.
        fold: Run only this fold, counted from 1.
        generated_rows: The size of the generated market.
        planted_edge: How far the generated market's true probability strays from its asks; 0 makes it fair.
        batch_size: Transitions in one process's batch.
        seed: Seeds the generated market, the behaviour policy and the order. Unset: the run's seed.
    """

    settings: MarketSettings
    kind = "markets"
    actions_shape_the_future = False  # they change only the account
    lower_is_better = wording.LOWER_IS_BETTER
    compared_metrics = wording.COMPARED_METRICS
    percent_metrics = wording.PERCENT_METRICS

    def __init__(
        self,
        path: str | None = None,
        *,
        columns: dict[str, str | None] | None = None,
        features: list[str] | None = None,
        known_at_decision: list[str] | None = None,
        trusted_columns: list[str] | None = None,
        level_columns: list[str] | None = None,
        time_format: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        history_length: int = 30,
        show_costs: bool = True,
        all_actions: bool = True,
        evidence_level: float | None = 0.05,
        max_gap: float = 3.0,
        stakes: tuple[float, ...] = (0.0005, 0.001, 0.002),
        max_exposure: float = 0.2,
        fee_rate: float = 0.07,
        fee_exponent: float = 1.0,
        risk_lambda: float = 0.0,
        soft_dd_penalty: float = 0.0,
        soft_dd_limit: float = 0.2,
        behavioral_temperature: float = 1.0,
        restart_drawdown: float = 0.3,
        episode_span_days: float = 30.0,
        episode_stride_days: float = 30.0,
        val_fraction: float = 0.2,
        test_fraction: float = 0.2,
        embargo: int | None = None,
        folds: int = 1,
        fold: int | None = None,
        generated_rows: int = 40_000,
        planted_edge: float = 0.25,
        batch_size: int = 512,
        seed: int | None = None,
    ) -> None:
        require_one_path(path)
        super().__init__(batch_size, val_fraction, test_fraction, seed, encoding)
        self.remember_arguments()
        self.path = path
        embargo = history_length if embargo is None else embargo
        self.settings = MarketSettings(
            path=path,
            file_options=replace(self.file_options, decimal=decimal),
            columns=columns or {},
            features=column_keys(features),
            known_at_decision=column_keys(known_at_decision),
            trusted_columns=column_keys(trusted_columns) or [],
            level_columns=column_keys(level_columns),
            time_format=time_format,
            history_length=history_length,
            show_costs=show_costs,
            all_actions=all_actions,
            evidence_level=evidence_level,
            max_gap=max_gap,
            rules=Rules(
                tuple(stakes), max_exposure, fee_rate, fee_exponent, risk_lambda, soft_dd_penalty, soft_dd_limit
            ),
            behavioral_temperature=behavioral_temperature,
            restart_drawdown=restart_drawdown,
            episode_span_days=episode_span_days,
            episode_stride_days=episode_stride_days,
            walk_forward=WalkForward(val_fraction, test_fraction, embargo, folds, fold),
            generated_rows=generated_rows,
            planted_edge=planted_edge,
            seed=self.seed,
        )

    def make_splits(self, holdout: Holdout) -> MarketSplits:
        """Split the table by time."""
        return MarketSplits(self.settings, holdout, self.trained_schema, is_trained_on=self._is_trained_on)

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Backtest a policy. On the test split, add the baselines, the earlier folds and the verdict."""
        prepared = self.splits.prepared
        if split == "val":
            return evaluation.validation(prepared, policy, share)
        own = evaluation.backtest_fold(prepared, policy, baselines, share)
        return evaluation.pooled_test(prepared, self.with_earlier_folds(own))

    @property
    def default_action(self) -> int | None:
        """Staying out, where a policy must displace it on evidence."""
        return None if self.settings.evidence_level is None else 0

    def decide(self, policy: TrainedPolicy) -> pd.DataFrame:
        """Run one account through the table."""
        return acting.decide(self.settings, self.splits.schema, policy)

    def headline(self, outcome: Outcome) -> str:
        """Say what the policy returned after fees, and whether that is more than luck."""
        return wording.headline(outcome, self.splits.schema.assumed_ask) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """State the test's verdict, and what the policy looks at."""
        return wording.remarks(outcome)

    def state_dict(self) -> Json:
        """Store how the table was read, so that a trained policy reads any later table the same way."""
        return {"schema": self.splits.schema.as_dict()}

    def load_state_dict(self, state_dict: Json) -> None:
        """Adopt a trained policy's way of reading tables."""
        self.trained_schema = MarketSchema.from_dict(state_dict["schema"]).under(self.settings)
