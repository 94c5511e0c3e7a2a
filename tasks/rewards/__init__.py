"""Rewards in TRL's signature: finding them, calling them within a time limit, and reward models."""

from .models import ClassifierReward
from .signature import Reward, completion_text

__all__ = ["ClassifierReward", "Reward", "completion_text"]
