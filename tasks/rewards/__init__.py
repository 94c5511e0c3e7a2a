"""Ready-made rewards, and what helps to write one."""

from litpolicy.rollouts.rewards.models import ClassifierReward
from litpolicy.rollouts.rewards.signature import Reward, completion_text

from .code_answers import code_tests
from .judging.judge import Judge
from .math_answers import math_answer

__all__ = ["ClassifierReward", "Judge", "Reward", "code_tests", "completion_text", "math_answer"]
