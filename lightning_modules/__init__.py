"""The algorithms."""

from .grpo import GRPO
from .iql import IQL
from .language.rollout_algorithm import RolloutAlgorithm
from .offline.policy import Policy, load_policy
from .ppo import PPO
from .sft import SFT

__all__ = ["GRPO", "IQL", "PPO", "SFT", "Policy", "RolloutAlgorithm", "load_policy"]
