"""`MarketData`: a market table as an offline-RL problem."""

import hashlib
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.decisions import Act, AllActions, Evaluation, Spaces, Statistics, Transitions
from litpolicy.data.offline_splits import Holdout, OfflineSplits
from litpolicy.data.readers.files import FileOptions, column_key
from litpolicy.data.readers.sources import require_one_path
from litpolicy.data.splits import SPLITS
from litpolicy.data.trained_rows import RowRecord
from litpolicy.errors import listing, require
from litpolicy.runtime import messages
from litpolicy.runtime.messages import progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json, Metrics
from litpolicy.tasks.market import evidence, wording
from litpolicy.tasks.market.backtest import Backtest
from litpolicy.tasks.market.counterfactual import situations
from litpolicy.tasks.market.cuts import record_rows
from litpolicy.tasks.market.log import MarketLog
from litpolicy.tasks.market.preparing import PreparedMarket, market_table, prepare_market
from litpolicy.tasks.market.schema import Schema
from litpolicy.tasks.market.scoring import as_trader, decisions, pooled_test, run_backtests, scores, suspect_columns
from litpolicy.tasks.market.settings import MarketSettings
from litpolicy.tasks.market.simulator import Rules, behaviour, simulate
from litpolicy.tasks.market.states import States
from litpolicy.tasks.outcome import Outcome

from .base import Data
from .offline import OfflineData


class MarketSplits(OfflineSplits[PreparedMarket]):
    """A market's periods, and the behaviour policy's log of each."""

    def __init__(
        self,
        settings: MarketSettings,
        options: FileOptions,
        holdout: Holdout,
        schema: Schema | None,
        *,
        all_actions: bool,
        is_trained_on: bool,
    ) -> None:
        super().__init__(holdout, schema)
        self.settings = settings
        self.all_actions = all_actions
        self._options = options
        self._schema = schema
        self._is_trained_on = is_trained_on
        self._logs: dict[str, MarketLog] = {}

    def read(self) -> PreparedMarket:
        """Read, check and split the market."""
        prepared = prepare_market(self.settings, self._schema, self._options, self.holdout.trained_rows)
        if not self._is_trained_on:
            prepared.reading.warn(self._options.warnings)
        return prepared

    @property
    def schema(self) -> Schema:
        """How tables are read: as by the trained policy, if there is one."""
        return self._schema or self.prepared.schema

    def record_training_rows(self) -> RowRecord:
        """Record the training period."""
        return record_rows(self.prepared.market, self.prepared.splits["train"])

    def behaviour_log(self, split: str) -> MarketLog:
        """Return a split's transitions. The behaviour policy trades its episodes when they are first needed."""
        prepared = self.prepared
        settings = self.settings
        if split not in self._logs:
            trader = behaviour(
                settings.rules, settings.behavioral_temperature, derive_seed(settings.seed, SPLITS.index(split))
            )
            episodes = (
                (
                    rows,
                    simulate(prepared.market, settings.rules, rows, prepared.ready, trader, settings.restart_drawdown),
                )
                for rows in progress(prepared.episodes.get(split, ()), f"Simulating {split}", "episode")
            )
            others = partial(situations, prepared.market, settings.rules) if self.all_actions else None
            self._logs[split] = MarketLog.of(episodes, others)
        return self._logs[split]

    def size(self, split: str) -> int:
        """Count a split's transitions, without simulating them."""
        return sum(len(episode) - 1 for episode in self.prepared.episodes.get(split, ()))

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch on the device of the indices."""
        return self._log_on(indices.device, split).gather(self.prepared.states, indices)

    @property
    def knows_all_actions(self) -> bool:
        """Whether to learn from what every action would have paid."""
        return self.all_actions

    def fetch_all_actions(self, split: str, indices: Tensor, *, next_states: bool = True) -> AllActions:
        """Gather a batch with the result of every action."""
        log = self._log_on(indices.device, split)
        return log.gather_all_actions(self.prepared.states, self.settings.rules, indices, next_states=next_states)

    def _log_on(self, device: torch.device, split: str) -> MarketLog:
        log = self.behaviour_log(split)
        if log.row.device != device:
            log = log.to(device)
            self._logs[split] = log
            self.prepared.states.to(device)
        return log

    def past_inputs(self) -> list[bool]:
        """Flag the history in a state, apart from its latest values."""
        return self.schema.layout.is_past

    def distinct_rows(self) -> int:
        """Count the training decisions once each, though episodes overlap."""
        rows = self.prepared.splits["train"]
        return int(self.prepared.ready[rows.start : rows.stop].sum())

    def spaces(self) -> Spaces:
        """Name the numbers of a state, and the actions."""
        actions = [f"{side}_{stake:g}" if stake else side for side, stake in self.settings.rules.actions]
        return Spaces(self.schema.layout.names, actions)

    def statistics(self) -> Statistics:
        """Measure the states and rewards of the training rows."""
        prepared = self.prepared
        log = self.behaviour_log("train")
        mean, std = prepared.states.moments(prepared.splits["train"].stop, log.account)
        reward = log.reward.cpu().numpy().astype(np.float64)
        lengths = [len(episode) - 1 for episode in prepared.episodes["train"]]
        returns = np.add.reduceat(reward, np.cumsum([0, *lengths[:-1]]))
        return Statistics(
            mean,
            std,
            reward_mean=float(reward.mean()),
            reward_std=float(reward.std()),
            reward_max=float(np.abs(reward).max()),
            return_range=float(np.ptp(returns)),
        )

    def scored_rows(self, split: str, policy: Act, share: float, device: torch.device) -> pd.DataFrame:
        """Make a table of the split's rows, each with the trade that the policy makes there, if any."""
        return decisions(self.prepared, self.settings, split, policy, share)

    def account(self) -> Account | None:
        """Tell what became of the table's rows. A generated market has no table."""
        return None if self.settings.path is None else self.prepared.account

    def introduce(self) -> None:
        """Say what the table holds."""
        facts = self.describe()
        counts = ", ".join(f"{split} {part['transitions']:,}" for split, part in facts["splits"].items())
        shares = ", ".join(f"{name} {share:.0%}" for name, share in facts["action_distribution"].items())
        say = messages.log.info
        say(f"Data: {facts['source']}, {facts['markets']:,} markets")
        say(f"  calendar: {wording.calendar(self.prepared.market)}")
        say(f"  transitions: {counts}; state size {facts['state_size']}")
        say(f"  known at the decision: {listing(facts['known_at_decision']) or 'nothing'}")
        say(f"  known once resolved: {listing(facts['known_once_resolved'])}")
        say(f"  logged actions: {shares}; positive rewards {facts['positive_reward_share']:.0%}")

    def describe(self) -> Json:
        """Return the counts, periods and columns for the report."""
        prepared = self.prepared
        market = prepared.market
        log = self.behaviour_log("train")
        spaces = self.spaces()
        digest = hashlib.sha256()
        for tensor in (log.row, log.action, log.reward, prepared.states.known, prepared.states.past):
            digest.update(tensor.cpu().numpy().tobytes())
        shares = torch.bincount(log.action, minlength=len(spaces.actions)) / len(log)
        splits = {
            split: {
                "rows": len(rows),
                "transitions": self.size(split),
                "from": pd.Timestamp(market.time[rows[0]], tz="UTC").isoformat(),
                "to": pd.Timestamp(market.time[rows[-1]], tz="UTC").isoformat(),
            }
            for split, rows in prepared.splits.items()
        }
        return {
            "source": self.settings.path or f"a generated market with a planted edge of {self.settings.planted_edge:g}",
            "generated": self.settings.path is None,
            "fingerprint": digest.hexdigest()[:16],
            "rows": len(market),
            "markets": len(market.last_row),
            "step_seconds": market.step / 1e9,
            "markets_per_year": market.periods_per_year,
            "has_closures": bool(market.closures),
            "gaps": int(market.after_gap.sum()),
            "assumed_ask": prepared.schema.assumed_ask,
            "known_at_decision": list(prepared.schema.layout.known),
            "known_once_resolved": list(prepared.schema.layout.past),
            "state_size": len(spaces.observations),
            "splits": splits,
            "action_distribution": dict(zip(spaces.actions, shares.tolist(), strict=True)),
            "positive_reward_share": float((log.reward > 0).float().mean()),
        }


class MarketData(OfflineData[MarketSplits]):
    """Up/down markets or OHLCV bars, traded by a behaviour policy in a simulator with fees.

    Args:
        path: A table: a file, folder, glob, hf:// URL or Hub id. Unset: a generated market.
        columns: The column for a role, where its name is not found by itself; null for none. The roles are time,
            date, outcome, up_ask, down_ask, market, end, split, open, high, low, close and volume.
        features: The feature columns. Unset: every other column of numbers.
        known_at_decision: Features that may be seen before their market resolves.
        trusted_columns: Columns to accept although they seem to know the future.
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
        fee_exponent: See fee_rate.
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

    monitor = "val/log_return"
    has_small_edges = True
    actions_shape_the_future = False  # they change only the account
    lower_is_better = wording.LOWER_IS_BETTER
    compared_metrics = wording.COMPARED_METRICS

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
        require(evidence_level is None or 0 < evidence_level <= 0.5, "data.evidence_level is above 0 and at most 0.5.")
        self.path = path
        self.all_actions = all_actions
        self.evidence_level = evidence_level
        self.file_options = replace(self.file_options, decimal=decimal)
        self.rules = Rules(
            tuple(stakes), max_exposure, fee_rate, fee_exponent, risk_lambda, soft_dd_penalty, soft_dd_limit
        )
        self.settings = MarketSettings(
            path=path,
            columns=columns or {},
            features=_column_keys(features),
            known_at_decision=_column_keys(known_at_decision),
            trusted_columns=_column_keys(trusted_columns),
            level_columns=_column_keys(level_columns),
            time_format=time_format,
            history_length=history_length,
            show_costs=show_costs,
            max_gap=max_gap,
            rules=self.rules,
            behavioral_temperature=behavioral_temperature,
            restart_drawdown=restart_drawdown,
            episode_span_days=episode_span_days,
            episode_stride_days=episode_stride_days,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            embargo=embargo,
            folds=folds,
            fold=fold,
            generated_rows=generated_rows,
            planted_edge=planted_edge,
            seed=self.seed,
        )
        self._test_backtests: dict[str, Backtest] = {}  # by trader
        self._earlier_backtests: list[dict[str, Backtest]] = []  # the same for each earlier fold
        self._suspects: dict[str, str] = {}  # the columns that may leak, each with the reason
        self._earlier_suspects: dict[str, str] = {}

    # The transitions

    def make_splits(self, holdout: Holdout) -> MarketSplits:
        """Split the table by time. One that is scored whole has no folds."""
        settings = self.settings
        fractions = holdout.fractions
        if (fractions["val"], fractions["test"]) != (settings.val_fraction, settings.test_fraction):
            settings = replace(
                settings, val_fraction=fractions["val"], test_fraction=fractions["test"], folds=1, fold=None
            )
        return MarketSplits(
            settings,
            self.file_options,
            holdout,
            self.trained_schema,
            all_actions=self.all_actions,
            is_trained_on=self._is_trained_on,
        )

    @property
    def prepared(self) -> PreparedMarket:
        """The market, read and split when it is first needed."""
        return self.splits.prepared

    @property
    def schema(self) -> Schema:
        """How tables are read: as by the trained policy, if there is one."""
        return self.splits.schema

    # Running a policy

    def evaluate(self, split: str, policy: Act, baselines: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Backtest a policy. On the test split, add the baselines and the verdict."""
        settings = self.splits.settings
        backtests = run_backtests(self.prepared, settings, split, {"policy": policy, **baselines}, share)
        if split == "test":
            self._test_backtests = backtests
            has_gained = backtests["policy"].metrics["log_return"] > 0
            self._suspects = suspect_columns(self.prepared, settings, policy) if has_gained else {}
            leaks = self._earlier_suspects | self._suspects
            return pooled_test([*self._earlier_backtests, backtests], leaks, self.prepared, settings)
        result = backtests["policy"]
        metrics = scores(result, self.prepared, settings)
        if self.evidence_level is None:
            return Evaluation(metrics)
        return Evaluation({**metrics, "evidence": evidence.t_statistic(result)})

    @property
    def default_action(self) -> int | None:
        """Staying out, where a policy must displace it on evidence."""
        return None if self.evidence_level is None else 0

    def is_convincing(self, metrics: Metrics, settings_tried: int) -> bool:
        """Whether a validation's return is more than luck would give the best of some settings."""
        assert self.evidence_level is not None
        if self.size("val") < evidence.FEW_ROWS:
            self.warnings.add(
                f"{self.size('val'):,} validation rows are too few to show any but a very large edge, so the policy "
                "will probably stay out. Add rows, or set data.evidence_level to null."
            )
        return metrics["evidence"] >= evidence.required_t(self.evidence_level, settings_tried)

    def has_passed(self, findings: Json) -> bool:
        """Whether the test's verdict is `edge`."""
        return bool(findings["verdict"] == "edge")

    def earlier_folds(self) -> list[Json]:
        """List the folds before this run, which is the last fold and is trained on the most rows."""
        if self.settings.fold:
            return []
        return [{"fold": fold} for fold in range(1, self.settings.folds)]

    def pool(self, earlier: Data) -> None:
        """Keep an earlier fold's backtests for this run's test. Only the main process has any."""
        assert isinstance(earlier, MarketData)
        if earlier._test_backtests:
            self._earlier_backtests.append(earlier._test_backtests)
            self._earlier_suspects |= earlier._suspects

    def decide(self, policy: Act) -> pd.DataFrame:
        """Run one account through the table. A row that cannot be acted on stays out, and says why."""
        table, _ = market_table(self.settings, self.schema, self.file_options)
        layout = self.schema.layout
        reading = self.schema.read(table, self.settings.time_format, to_act=True)
        reading.warn(self.warnings)
        market = reading.market
        length = layout.history_length
        ready = market.ready(length)
        require(ready.any(), f"{table.name} is too short: a decision needs {length} resolved markets before it.")
        trace = simulate(market, self.rules, range(len(market)), ready, as_trader(States(market, layout), policy))

        count = len(table.frame)
        action = np.zeros(count, np.int64)
        stake = np.zeros(count)
        note = np.full(count, "row left out", object)
        action[reading.rows] = trace.action
        stake[reading.rows] = trace.outlay
        note[reading.rows] = np.where(ready, "", "too little history")
        return pd.DataFrame(
            {
                "row": np.arange(count),
                "time": pd.to_datetime(reading.time.view("datetime64[ns]"), utc=True),
                "action": action,
                "side": np.array([side for side, _ in self.rules.actions])[action],
                "stake": stake.round(6),
                "note": note,
            }
        )

    # Reporting

    def headline(self, outcome: Outcome) -> str:
        """Say what the policy returned after fees, and whether that is more than luck."""
        return wording.headline(outcome, self.schema.assumed_ask) or super().headline(outcome)

    def remarks(self, outcome: Outcome) -> list[str]:
        """State the test's verdict, and what the policy looks at."""
        return wording.remarks(outcome)

    # Checkpoints

    def state_dict(self) -> Json:
        """Store how the table was read, so that a trained policy reads any later table the same way."""
        return {"schema": self.schema.as_dict()}

    def load_state_dict(self, state_dict: Json) -> None:
        """Adopt a trained policy's way of reading tables."""
        schema = Schema.from_dict(state_dict["schema"])
        if self._is_trained_on and schema.closures is None:
            # Training goes on with the rows as they are read now, which the data's fingerprint was checked against.
            schema = replace(schema, closures=self.prepared.market.closures)
        layout = schema.layout
        if layout.fee:  # the costs are those of the venue as it is now
            schema = replace(schema, layout=replace(layout, fee=self.settings.shown_fee))
        length = layout.history_length
        require(
            length == self.settings.history_length, f"The checkpoint was trained with data.history_length={length}."
        )
        self.trained_schema = schema


def _column_keys(names: list[str] | None) -> list[str] | None:
    return None if names is None else [column_key(name) for name in names]
