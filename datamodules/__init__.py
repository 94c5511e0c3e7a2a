"""Reading, checking, splitting and batching."""

from .market import MarketData
from .market_live import market_observation
from .sql import SQLData
from .symbolic import SymbolicData
from .text import TextData
from .trader import TraderData
from .transitions import TransitionData

__all__ = ["MarketData", "SQLData", "SymbolicData", "TextData", "TraderData", "TransitionData", "market_observation"]
