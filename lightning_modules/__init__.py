"""The algorithms."""

from .grpo import GRPO
from .iql import IQL
from .iql_policy import Policy, load_policy
from .ppo import PPO
from .rollout import RolloutAlgorithm
from .sft import SFT

__all__ = ["GRPO", "IQL", "PPO", "SFT", "Policy", "RolloutAlgorithm", "load_policy"]
