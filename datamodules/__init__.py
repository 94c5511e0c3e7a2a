"""Reading, checking, splitting and batching."""

from litpolicy.tasks.market.acting import market_observation
from litpolicy.tasks.market.positions.acting import position_observation

from .market import MarketData
from .pairs import PairData
from .positions import PositionData
from .sql import SQLAgentData, SQLData
from .symbolic import SymbolicData
from .text import TextData
from .trader import TraderData
from .transitions import TransitionData

__all__ = [
    "MarketData",
    "PairData",
    "PositionData",
    "SQLAgentData",
    "SQLData",
    "SymbolicData",
    "TextData",
    "TraderData",
    "TransitionData",
    "market_observation",
    "position_observation",
]
