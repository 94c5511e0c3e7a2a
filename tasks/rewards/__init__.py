"""Ready-made rewards."""

from litpolicy.rollouts.rewards.models import ClassifierReward

from .math_answers import math_answer

__all__ = ["ClassifierReward", "math_answer"]
