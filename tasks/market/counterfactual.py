"""What every action would have earned at a logged row. A market's outcome does not depend on the trader."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from litpolicy.runtime.types import Array

from .market import Market
from .simulator import Rules, Trace, gains

SITUATION_SIZE = 6


def situations(market: Market, rules: Rules, rows: range, trace: Trace) -> Array:
    """Take the logged action out of each row of a simulation, and return what is left (rows, `SITUATION_SIZE`).

    That is the net return on Up and on Down, whether the row's stake is paid before the next row, the profit of
    earlier stakes that are paid then, and the earlier stakes on Up and on Down that stay open.
    """
    span = slice(rows.start, rows.stop)
    up_gain, down_gain = gains(market, rules, rows)
    is_paid = np.minimum(market.paid_at[span], rows.stop) == np.arange(rows.start, rows.stop) + 1
    on_up = np.where(trace.action <= len(rules.stakes), trace.outlay, 0.0)
    on_down = trace.outlay - on_up
    factor = np.exp(trace.log_growth)
    earlier_profit = factor - 1 - is_paid * (on_up * up_gain + on_down * down_gain)
    held_up = trace.next_account[:, 2] * factor - ~is_paid * on_up
    held_down = trace.next_account[:, 3] * factor - ~is_paid * on_down
    return np.stack([up_gain, down_gain, is_paid, earlier_profit, held_up, held_down], 1).astype(np.float32)


def every_action(rules: Rules, account: Tensor, situation: Tensor) -> tuple[Tensor, Tensor]:
    """Do one step of `simulate` for all actions: rewards (batch, actions) and next accounts (batch, actions, 4)."""
    drawdown, max_drawdown, on_up, on_down = account[:, None].unbind(2)
    up_gain, down_gain, is_paid, earlier_profit, held_up, held_down = situation[:, None].unbind(2)
    stakes, is_up = _actions(rules, account.device)
    outlay = torch.minimum(stakes, rules.max_exposure - on_up - on_down).clamp(min=0)
    profit = outlay * torch.where(is_up, up_gain, down_gain)

    growth = earlier_profit + is_paid * profit
    new_drawdown = drawdown - (1 - drawdown) * growth
    past_maximum = (new_drawdown - max_drawdown).clamp(min=0)
    past_limit = (new_drawdown - drawdown.clamp(min=rules.soft_dd_limit)).clamp(min=0)
    reward = profit - rules.risk_lambda * past_maximum - rules.soft_dd_penalty * past_limit

    still_open = (1 - is_paid) * outlay
    next_up = (held_up + still_open * is_up) / (1 + growth)
    next_down = (held_down + still_open * ~is_up) / (1 + growth)
    return reward, torch.stack([new_drawdown.clamp(min=0), max_drawdown + past_maximum, next_up, next_down], 2)


@lru_cache(16)
@torch.inference_mode(False)
def _actions(rules: Rules, device: torch.device) -> tuple[Tensor, Tensor]:
    stakes = torch.tensor([stake for _, stake in rules.actions], device=device)
    return stakes, torch.tensor([side == "up" for side, _ in rules.actions], device=device)
