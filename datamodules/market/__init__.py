"""Market tables."""

from .data import MarketData
from .live import market_observation

__all__ = ["MarketData", "market_observation"]
