"""A market's splits as an offline algorithm gets them."""

import hashlib
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.decisions import Act, AllActions, Spaces, Statistics, Transitions
from litpolicy.data.splits import SPLITS
from litpolicy.data.trained_rows import RowRecord
from litpolicy.errors import listing
from litpolicy.runtime import messages
from litpolicy.runtime.messages import counted, progress
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json

from .log import MarketLog, behaviour
from .prepared import PreparedMarket, prepare_market
from .reading.schema import MarketSchema
from .scoring.evaluation import scored_rows
from .series.splits import SeriesSplits, period_of
from .series.walk_forward import record_rows
from .settings import MarketSettings
from .simulator import payoff_terms, simulate


class MarketSplits(SeriesSplits[PreparedMarket, MarketSettings, MarketSchema]):
    """A market's periods, and the behaviour policy's log of each."""

    @cached_property
    def _logs(self) -> dict[str, MarketLog]:
        return {}

    def prepare_series(self) -> PreparedMarket:
        """Read, check and split the market."""
        return prepare_market(self.settings, self._schema, self.holdout.trained_rows)

    def record_training_rows(self) -> RowRecord:
        """Record the training period."""
        return record_rows(self.prepared.market, self.prepared.splits["train"])

    def behaviour_log(self, split: str) -> MarketLog:
        """Return a split's transitions. The behaviour policy trades its episodes when they are first needed."""
        if split not in self._logs:
            self._logs[split] = self._simulate(split)
        return self._logs[split]

    def _simulate(self, split: str) -> MarketLog:
        prepared, settings = self.prepared, self.settings
        market, rules = prepared.market, settings.rules
        trader = behaviour(rules, settings.behavioral_temperature, derive_seed(settings.seed, SPLITS.index(split)))
        episodes = (
            (rows, simulate(market, rules, rows, prepared.ready, trader, settings.restart_drawdown))
            for rows in progress(prepared.episodes.get(split, ()), f"Simulating {split}", "episode")
        )
        return MarketLog.of(episodes, partial(payoff_terms, market, rules) if settings.all_actions else None)

    def size(self, split: str) -> int:
        """Count a split's transitions, without simulating them."""
        return sum(len(episode) - 1 for episode in self.prepared.episodes.get(split, ()))

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch on the device of the indices."""
        return self._log_on(indices.device, split).gather(self.prepared.states, indices)

    @property
    def knows_all_actions(self) -> bool:
        """Whether to learn from what every action would have paid."""
        return self.settings.all_actions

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
        return len(self.prepared.ready_rows("train"))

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
        return scored_rows(self.prepared, split, policy, share)

    def account(self) -> Account | None:
        """Tell what became of the table's rows. A generated market has no table."""
        return None if self.settings.path is None else self.prepared.account

    def introduce(self) -> None:
        """Say what the table holds."""
        facts = self.describe()
        counts = ", ".join(f"{split} {part['transitions']:,}" for split, part in facts["splits"].items())
        shares = ", ".join(f"{name} {share:.0%}" for name, share in facts["action_distribution"].items())
        hours = "closes regularly" if facts["has_closures"] else "no regular closures"
        say = messages.log.info
        say(f"Data: {facts['source']}, {facts['markets']:,} markets")
        say(f"  calendar: {hours}; {counted(facts['gaps'], 'gap')}; {facts['markets_per_year']:,.0f} markets a year")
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
                **period_of(market.time[rows.start : rows.stop]),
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
