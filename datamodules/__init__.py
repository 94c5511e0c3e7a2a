"""Reading, checking, splitting and batching."""

from litpolicy.tasks.market.acting import market_observation

from .market import MarketData
from .pairs import PairData
from .sql import SQLAgentData, SQLData
from .symbolic import SymbolicData
from .text import TextData
from .trader import TraderData
from .transitions import TransitionData

__all__ = [
    "MarketData",
    "PairData",
    "SQLAgentData",
    "SQLData",
    "SymbolicData",
    "TextData",
    "TraderData",
    "TransitionData",
    "market_observation",
]
