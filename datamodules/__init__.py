"""Reading, checking, splitting and batching."""

from litpolicy.tasks.market.acting import market_observation
from litpolicy.tasks.market.positions.acting import position_observation

from .generated import PairData, ShapeData
from .market import MarketData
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
    "ShapeData",
    "SymbolicData",
    "TextData",
    "TraderData",
    "TransitionData",
    "market_observation",
    "position_observation",
]
