"""Ready-made rewards, and what helps to write one."""

from litpolicy.rollouts.rewards.models import ClassifierReward
from litpolicy.rollouts.rewards.signature import Reward, completion_text

from .math_answers import math_answer

__all__ = ["ClassifierReward", "Reward", "completion_text", "math_answer"]
