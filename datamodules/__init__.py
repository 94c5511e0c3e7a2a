"""Reading, checking, splitting and batching."""

from .market import MarketData
from .market_live import market_observation

__all__ = ["MarketData", "market_observation"]
