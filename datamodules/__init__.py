"""Reading, checking, splitting and batching."""

from .market import MarketData
from .market_live import market_observation
from .sql import SQLData
from .text import TextData
from .trader import TraderData

__all__ = ["MarketData", "SQLData", "TextData", "TraderData", "market_observation"]
