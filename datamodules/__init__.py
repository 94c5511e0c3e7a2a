"""Reading, checking, splitting and batching."""

from .market import MarketData
from .market_live import market_observation
from .text import TextData
from .trader import TraderData

__all__ = ["MarketData", "TextData", "TraderData", "market_observation"]
