"""`MarketData`: a market table as an offline-RL problem."""

import hashlib
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.datamodules.base import SPLITS, Data
from litpolicy.datamodules.offline import Act, Evaluation, OfflineData, Spaces, Statistics, Transitions
from litpolicy.errors import listing, require
from litpolicy.runtime.messages import log, progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.tasks.market import backtest as bt
from litpolicy.tasks.market import generator
from litpolicy.tasks.market.market import ASSUMED_ASK
from litpolicy.tasks.market.simulator import Rules, Trader, behaviour, simulate
from litpolicy.tasks.market.states import States

from .log import MarketLog
from .schema import Schema
from .source import Prepared, market_table, prepare


class MarketData(OfflineData):
    """Up/down markets or OHLCV bars, traded by a behaviour policy in a simulator with fees.

    Args:
        path: CSV, Parquet or Feather: a file, folder, glob, hf:// URL or Hub id. Unset: a generated market.
        columns: The column for a role, where its name is not found by itself; null for none. The roles are time,
            outcome, up_ask, down_ask, market, end, split, open, high, low, close and volume.
        features: The feature columns. Unset: every other column of numbers.
        known_at_decision: Features that may be seen before their market resolves.
        trusted_columns: Columns to accept although they seem to give the outcome away.
        level_columns: Features to turn into returns or changes. Unset: those that wander on the training rows.
        time_format: A strptime format for the times. Unset: ISO, epoch, or the one format that fits.
        history_length: Rows, and resolved markets, in a state.
        max_gap: A pause longer than this many markets cuts histories and episodes.
        stakes: The shares of equity that one decision can spend on Up or on Down, fee included.
        max_exposure: The largest share of equity that open stakes may add up to.
        fee_rate: The taker fee for a share at ask p is fee_rate * (p * (1 - p)) ** fee_exponent.
        fee_exponent: See fee_rate.
        risk_lambda: The reward's penalty on growth of the maximum drawdown.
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
        history_length: int = 30,
        max_gap: float = 3.0,
        stakes: tuple[float, ...] = (0.005, 0.01, 0.02),
        max_exposure: float = 0.2,
        fee_rate: float = 0.07,
        fee_exponent: float = 1.0,
        risk_lambda: float = 1.0,
        soft_dd_penalty: float = 0.5,
        soft_dd_limit: float = 0.2,
        behavioral_temperature: float = 1.0,
        restart_drawdown: float = 0.3,
        episode_span_days: float = 30.0,
        episode_stride_days: float = 15.0,
        val_fraction: float = 0.15,
        test_fraction: float = 0.2,
        embargo: int | None = None,
        folds: int = 1,
        fold: int | None = None,
        generated_rows: int = 40_000,
        planted_edge: float = 0.25,
        batch_size: int = 512,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, val_fraction, test_fraction, seed)
        self.save_hyperparameters(logger=False)
        positive = ("history_length", "behavioral_temperature", "restart_drawdown", "generated_rows")
        for key in (*positive, "episode_span_days", "episode_stride_days"):
            require(self.hparams[key] > 0, f"data.{key} must be above 0.")
        for key in ("fee_rate", "fee_exponent", "risk_lambda", "soft_dd_penalty", "soft_dd_limit", "embargo"):
            require((self.hparams[key] or 0) >= 0, f"data.{key} must be at least 0.")
        require(1 <= (folds if fold is None else fold) <= folds <= 100, "data.fold is from 1 to data.folds, up to 100.")
        require(folds == 1 or test_fraction, "data.folds cuts up the test rows, so data.test_fraction must be above 0.")
        require(max_gap >= 1, "data.max_gap must be at least 1.")
        require(0 <= planted_edge <= 0.45, "data.planted_edge must lie between 0 and 0.45.")
        require(
            stakes and 0 < min(stakes) <= max(stakes) <= max_exposure < 1,
            "data.stakes are shares of equity: above 0 and at most data.max_exposure, which is below 1.",
        )
        self.path = path
        self.rules = Rules(
            tuple(stakes), max_exposure, fee_rate, fee_exponent, risk_lambda, soft_dd_penalty, soft_dd_limit
        )
        self._schema: Schema | None = None
        self._logs: dict[str, MarketLog] = {}
        self._earlier: list[dict[str, bt.Backtest]] = []  # each earlier fold's tests, by trader
        self._tested: dict[str, bt.Backtest] = {}

    def size(self, split: str) -> int:
        """Transitions in a split. Counting them does not yet simulate them."""
        return sum(len(episode) - 1 for episode in self._loaded.episodes.get(split, ()))

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """A batch, gathered on the training device."""
        loaded = self._loaded
        transitions = self._log(split)
        if transitions.row.device != self.device:
            transitions = self._logs[split] = transitions.to(self.device)
            loaded.states.to(self.device)
        return transitions.gather(loaded.states, indices)

    def spaces(self) -> Spaces:
        """The state's layout and the actions."""
        actions = [f"{side}_{stake:g}" if stake else side for side, stake in self.rules.actions]
        return Spaces((self._schema or self._loaded.schema).layout.names, actions)

    def statistics(self) -> Statistics:
        """Of the training rows."""
        train = self._log("train")
        mean, std = self._loaded.states.moments(self._loaded.splits["train"].stop, train.account)
        reward = train.reward.cpu().numpy().astype(np.float64)
        starts = np.cumsum([0, *(len(episode) - 1 for episode in self._loaded.episodes["train"][:-1])])
        spread = np.ptp(np.add.reduceat(reward, starts))
        return Statistics(mean, std, *map(float, (reward.mean(), reward.std(), np.abs(reward).max(), spread)))

    def evaluate(self, split: str, policy: Act, rivals: dict[str, Act], share: float = 1.0) -> Evaluation:
        """Backtest a policy. On the test split, add the baselines and the verdict."""
        data = self._loaded
        rows = data.splits[split]
        rows = rows[: max(2, round(len(rows) * share))]
        traders = {name: _trader(data.states, act) for name, act in {"policy": policy, **rivals}.items()}
        if split == "test":
            traders |= bt.baselines(self.rules, self.hparams["behavioral_temperature"], derive_seed(self.seed, "rival"))
            if data.true_probability is not None:
                traders["planted_rule"] = generator.planted_rule(data.market, self.rules, data.true_probability)
        results = {
            name: bt.backtest(data.market, self.rules, rows, data.ready, t)
            for name, t in progress(traders.items(), "Backtesting", "trader")
        }
        if split != "test":
            return Evaluation(results["policy"].metrics)
        self._tested = results
        folds = [*self._earlier, results]
        results = {name: bt.pooled([fold[name] for fold in folds], data.market.step) for name in results}
        result = results["policy"]
        each = [fold["policy"].period() | fold["policy"].metrics for fold in folds]
        low, high = bt.bootstrap_interval(result.log_returns, derive_seed(self.seed, "bootstrap"))
        verdict = bt.verdict(result, (low, high))
        baselines = {name: r.metrics for name, r in results.items() if name != "policy"}
        return Evaluation(
            {**result.metrics, "log_return_low": low, "log_return_high": high},
            {"verdict": verdict, "baselines": baselines, **({"folds": each} if self._earlier else {})},
            {"equity": bt.equity_figure(results, f"Test period: {verdict}")},
        )

    def earlier_folds(self) -> list[dict[str, Any]]:
        """This run is the last fold, which is trained on the most rows."""
        return [] if self.hparams["fold"] else [{"fold": fold} for fold in range(1, self.hparams["folds"])]

    def pool(self, earlier: Data) -> None:
        """Only the main process has backtests."""
        assert isinstance(earlier, MarketData)
        self._earlier += [earlier._tested] if earlier._tested else []

    def decide(self, policy: Act) -> pd.DataFrame:
        """Run one account through the table. A row that cannot be acted on stays out, and says why."""
        table = market_table(self.hparams, self.seed, self.warnings)[0]
        schema = self._schema or self._loaded.schema
        reading = schema.read(table, self.warnings, self.hparams["time_format"], to_act=True)
        market = reading.market
        length = schema.layout.history_length
        ready = market.ready(length)
        require(ready.any(), f"{table.name} is too short: a decision needs {length} resolved markets before it.")
        trace = simulate(market, self.rules, range(len(market)), ready, _trader(States(market, schema.layout), policy))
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

    def introduce(self) -> None:
        """Say what the table holds."""
        facts = self.describe()
        counts = ", ".join(f"{split} {part['transitions']:,}" for split, part in facts["splits"].items())
        shares = ", ".join(f"{name} {share:.0%}" for name, share in facts["action_distribution"].items())
        log.info(f"Data: {facts['source']}, {facts['rows']:,} rows in {facts['markets']:,} markets")
        log.info(f"  transitions: {counts}; state size {facts['state_size']}")
        log.info(f"  known at the decision: {listing(facts['known_at_decision']) or 'nothing'}")
        log.info(f"  known once resolved: {listing(facts['known_once_resolved'])}")
        log.info(f"  logged actions: {shares}; positive rewards {facts['positive_reward_share']:.0%}")

    def describe(self) -> dict[str, Any]:
        """Counts, periods and columns."""
        data = self._loaded
        train = self._log("train")
        spaces = self.spaces()
        digest = hashlib.sha256()
        for tensor in (train.row, train.action, train.reward, data.states.known, data.states.past):
            digest.update(tensor.cpu().numpy().tobytes())
        shares = torch.bincount(train.action, minlength=len(spaces.actions)) / len(train)
        splits = {
            split: {
                "rows": len(rows),
                "transitions": self.size(split),
                "from": pd.Timestamp(data.market.time[rows[0]], tz="UTC").isoformat(),
                "to": pd.Timestamp(data.market.time[rows[-1]], tz="UTC").isoformat(),
            }
            for split, rows in data.splits.items()
        }
        return {
            "source": self.path or f"a generated market with a planted edge of {self.hparams['planted_edge']:g}",
            "generated": self.path is None,
            "fingerprint": digest.hexdigest()[:16],
            "rows": len(data.market),
            "markets": len(data.market.last_row),
            "step_seconds": data.market.step / 1e9,
            "assumed_ask": None if "up_ask" in data.schema.roles else ASSUMED_ASK,
            "known_at_decision": list(data.schema.layout.known),
            "known_once_resolved": list(data.schema.layout.past),
            "state_size": len(spaces.observations),
            "splits": splits,
            "action_distribution": dict(zip(spaces.actions, shares.tolist(), strict=True)),
            "positive_reward_share": float((train.reward > 0).float().mean()),
        }

    def state_dict(self) -> dict[str, Any]:
        """How the table was read, so that a trained policy reads any later table the same way."""
        return {"schema": (self._schema or self._loaded.schema).as_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """See `state_dict`."""
        self._schema = Schema.from_dict(state_dict["schema"])
        trained = self._schema.layout.history_length
        require(
            trained == self.hparams["history_length"], f"The checkpoint was trained with data.history_length={trained}."
        )
        if "_loaded" in vars(self) and self._loaded.schema != self._schema:
            del self._loaded
            self._logs.clear()

    @cached_property
    def _loaded(self) -> Prepared:
        return prepare(self.hparams, self.seed, self._schema, self.warnings)

    def _log(self, split: str) -> MarketLog:
        data = self._loaded
        keys = self.hparams
        if split not in self._logs:
            trader = behaviour(self.rules, keys["behavioral_temperature"], derive_seed(self.seed, SPLITS.index(split)))
            self._logs[split] = MarketLog.of(
                (part, simulate(data.market, self.rules, part, data.ready, trader, keys["restart_drawdown"]))
                for part in progress(data.episodes.get(split, ()), f"Simulating {split}", "episode")
            )
        return self._logs[split]


def _trader(states: States, policy: Act) -> Trader:
    return lambda row, account: int(policy(states.at(row, account)))
