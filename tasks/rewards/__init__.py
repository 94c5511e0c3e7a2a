"""Rewards in TRL's signature: finding them, calling them within a time limit, reward models and maths answers."""

from litpolicy.rollouts.rewards.models import ClassifierReward
from litpolicy.rollouts.rewards.signature import Reward, completion_text

from .math_answers import math_answer

__all__ = ["ClassifierReward", "Reward", "completion_text", "math_answer"]
