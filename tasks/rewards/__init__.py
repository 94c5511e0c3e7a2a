"""Rewards in TRL's signature: finding them, calling them within a time limit, reward models and maths answers."""

from .math_answers import math_answer
from .models import ClassifierReward
from .signature import Reward, completion_text

__all__ = ["ClassifierReward", "Reward", "completion_text", "math_answer"]
