"""The algorithms, and the classes to write new ones on."""

from litpolicy.tasks.policy.export import load_policy
from litpolicy.tasks.policy.greedy import Policy

from .core.strategy import FullyShardedStrategy
from .dpo import DPO
from .grpo import GRPO
from .iql import IQL
from .kto import KTO
from .language.rollout_algorithm import RolloutAlgorithm
from .offline.algorithm import OfflineAlgorithm
from .ppo import PPO
from .reward_model import RewardModel
from .sft import SFT

__all__ = [
    "DPO",
    "GRPO",
    "IQL",
    "KTO",
    "PPO",
    "SFT",
    "FullyShardedStrategy",
    "OfflineAlgorithm",
    "Policy",
    "RewardModel",
    "RolloutAlgorithm",
    "load_policy",
]
