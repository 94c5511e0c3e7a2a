"""Reading, checking, splitting and batching."""

from .market.data import MarketData
from .market.live import market_observation
from .pairs import PairData
from .sql import SQLData
from .sql_agent import SQLAgentData
from .symbolic import SymbolicData
from .text.data import TextData
from .trader import TraderData
from .transitions.data import TransitionData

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
