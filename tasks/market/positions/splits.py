"""A panel's splits as an offline algorithm gets them.

Trades do not move the price, so each bar tells what every position would have earned after every other. A split has a
transition for each pair of a bar and a position that is held. Its logged action is drawn evenly.
"""

import hashlib
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from litpolicy.data.account import Account
from litpolicy.data.decisions import OBSERVATION_CLIP, Act, AllActions, Spaces, Statistics, Transitions
from litpolicy.data.splits import SPLITS
from litpolicy.data.trained_rows import RowRecord
from litpolicy.errors import listing
from litpolicy.runtime import messages
from litpolicy.runtime.messages import counted
from litpolicy.runtime.seeds import derive_seed
from litpolicy.runtime.types import Json
from litpolicy.tasks.market.series.splits import SeriesSplits, period_of
from litpolicy.tasks.market.series.states import OUTCOME

from .evaluation import scored_rows
from .prepared import PreparedPanel, prepare_panel, reward_unit
from .schema import PositionSchema
from .settings import BASIS_POINT, PositionSettings, position_names

MEASURED_CELLS = 1 << 24  # of the training states, for the scaler; more are thinned out evenly


class _PositionLog(NamedTuple):
    """The bars of a split that make transitions. Amounts are in units of the asset's volatility."""

    row: Tensor
    move: Tensor  # what a position of 1 earns until the next bar
    cost: Tensor  # of trading one unit
    draw: Tensor  # decides the logged actions
    positions: Tensor  # (positions,)
    held: Tensor  # (positions, positions): how a state shows each


class PositionSplits(SeriesSplits[PreparedPanel, PositionSettings, PositionSchema]):
    """A panel's periods, and the transitions of each."""

    @cached_property
    def _logs(self) -> dict[str, _PositionLog]:
        return {}

    def prepare_series(self) -> PreparedPanel:
        """Read, check and split the bars."""
        return prepare_panel(self.settings, self._schema, self.holdout.trained_rows)

    def spaces(self) -> Spaces:
        """Name the numbers of a state, and the positions."""
        return Spaces(self.schema.names, position_names(self.schema.positions))

    def past_inputs(self) -> list[bool]:
        """Flag the history in a state, apart from its latest values."""
        return self.schema.is_past

    def kept_inputs(self) -> list[int]:
        """List the places of the position that is held, on which the cost of every trade depends."""
        return list(range(len(self.schema.names)))[-len(self.schema.positions) :]

    def record_training_rows(self) -> RowRecord:
        """Record the training period."""
        return self.prepared.record_training_rows()

    # Transitions

    def _log(self, split: str) -> _PositionLog:
        if split not in self._logs:
            prepared, settings = self.prepared, self.settings
            rows = prepared.learned_rows(split)
            unit = reward_unit(prepared.panel, settings)[rows]
            move = (prepared.panel.next_return[rows] / unit).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
            count = len(settings.positions)
            rng = np.random.default_rng(derive_seed(settings.seed, SPLITS.index(split)))
            self._logs[split] = _PositionLog(
                row=torch.from_numpy(rows),
                move=torch.from_numpy(move).float(),
                cost=torch.from_numpy(settings.cost / unit).float(),
                draw=torch.from_numpy(rng.integers(count, size=len(rows))),
                positions=torch.tensor(settings.positions, dtype=torch.float32),
                held=torch.from_numpy(prepared.schema.held(np.arange(count))),
            )
        return self._logs[split]

    def _log_on(self, device: torch.device, split: str) -> _PositionLog:
        log = self._log(split)
        if log.row.device != device:
            log = self._logs[split] = _PositionLog(*(tensor.to(device) for tensor in log))
        self.prepared.states.to(device)
        return log

    def decisions(self, split: str) -> int:
        """Count the bars of a split that make transitions."""
        return len(self._log(split).row)

    def distinct_rows(self) -> int:
        """Count the training bars once each."""
        return self.decisions("train")

    def size(self, split: str) -> int:
        """Count a split's transitions."""
        return self.decisions(split) * len(self.settings.positions)

    @property
    def knows_all_actions(self) -> bool:
        """Every position's result is known."""
        return True

    def fetch_all_actions(self, split: str, indices: Tensor, *, next_states: bool = True) -> AllActions:
        """Gather a batch with the result of every position, on the device of the indices."""
        log = self._log_on(indices.device, split)
        states = self.prepared.states
        count = len(log.positions)
        bar, held = indices // count, indices % count
        row = log.row[bar]
        traded = (log.positions - log.positions[held, None]).abs()
        reward = log.positions * log.move[bar, None] - log.cost[bar, None] * traded
        following = None
        if next_states:
            seen = states.gather(row + 1, log.held[held, :0])
            following = torch.cat([seen[:, None].expand(-1, count, -1), log.held.expand(len(row), -1, -1)], 2)
        return AllActions(states.gather(row, log.held[held]), (log.draw[bar] + held) % count, reward, following)

    def fetch(self, split: str, indices: Tensor) -> Transitions:
        """Gather a batch of the logged actions. A price goes on after a split has ended, so nothing is terminal."""
        observation, action, rewards, following = self.fetch_all_actions(split, indices)
        assert following is not None
        each = torch.arange(len(action), device=action.device)
        reward = rewards[each, action]
        return Transitions(observation, action, reward, following[each, action], torch.zeros_like(reward))

    def statistics(self) -> Statistics:
        """Measure the states and rewards of the training bars. The period counts as one episode, with no range."""
        size = self.size("train")
        count = len(self.settings.positions)
        bars = torch.arange(0, size, count)[:: -(-size * len(self.schema.names) // MEASURED_CELLS)]
        batch = self.fetch_all_actions("train", (bars[:, None] + torch.arange(count)).flatten(), next_states=False)
        observation, reward = batch.observation.double(), batch.reward.double()
        return Statistics(
            observation.mean(0),
            observation.std(0),
            reward_mean=float(reward.mean()),
            reward_std=float(reward.std()),
            reward_max=float(reward.abs().max()),
        )

    def scored_rows(self, split: str, policy: Act, share: float, device: torch.device) -> pd.DataFrame:
        """Make a table of the split's bars, each with the policy's position and what that earned."""
        return scored_rows(self.prepared, split, policy, share)

    # What was read

    def account(self) -> Account | None:
        """Tell what became of the table's rows. Generated bars have no table."""
        return None if self.settings.path is None else self.prepared.account

    def introduce(self) -> None:
        """Say what the table holds."""
        facts = self.describe()
        counts = ", ".join(f"{split} {part['rows']:,}" for split, part in facts["splits"].items())
        hours = "closes regularly" if facts["has_closures"] else "no regular closures"
        forms = [f"{name} ({form})" for name, form in facts["features"].items()]
        say = messages.log.info
        say(f"Data: {facts['source']}, {facts['rows']:,} bars of {counted(len(facts['assets']), 'asset')}")
        say(f"  calendar: {hours}; {counted(facts['gaps'], 'gap')}; {facts['bars_per_year']:,.0f} bars a year")
        say(f"  decisions: {counts}; state size {facts['state_size']}")
        say(f"  known at a bar's close: {listing(forms)}")
        say(f"  positions: {listing(facts['positions'])}, at the price in '{facts['price']}'")
        say(f"  cost: {facts['cost_bps']:g} basis points; a bar's usual volatility is {facts['volatility_bps']:,.1f}")

    def describe(self) -> Json:
        """Return the counts, periods, assets and columns for the report."""
        prepared, settings = self.prepared, self.settings
        panel, schema = prepared.panel, prepared.schema
        log = self._log("train")
        digest = hashlib.sha256()
        for tensor in (*log, prepared.states.known):
            digest.update(tensor.cpu().numpy().tobytes())
        is_after_gap = panel.starts_stretch & ~panel.is_first
        splits = {
            split: {
                "rows": self.decisions(split),
                "transitions": self.size(split),
                **period_of(panel.clock.time[ticks]),
            }
            for split, ticks in prepared.splits.items()
        }
        assets = [
            {
                "name": name,
                "rows": len(panel.time[own]),
                "gaps": int(is_after_gap[own].sum()),
                **period_of(panel.time[own]),
            }
            for name, own in zip(panel.names, panel.spans, strict=True)
        ]
        return {
            "source": settings.path or f"generated bars with a planted edge of {settings.planted_edge:g}",
            "generated": settings.path is None,
            "fingerprint": digest.hexdigest()[:16],
            "rows": len(panel),
            "assets": assets,
            "step_seconds": panel.clock.step / 1e9,
            "bars_per_year": panel.clock.periods_per_year,
            "has_closures": bool(panel.closures),
            "gaps": int(is_after_gap.sum()),
            "price": schema.roles["close"],
            "features": {name: form for name, form in schema.layout.past.items() if name != OUTCOME},
            "positions": position_names(schema.positions),
            "cost_bps": settings.cost_bps,
            "volatility_bps": float(np.median(panel.volatility[prepared.ready])) / BASIS_POINT,
            "state_size": len(schema.names),
            "splits": splits,
        }
