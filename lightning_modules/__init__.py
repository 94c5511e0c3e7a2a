"""The algorithms."""

from .grpo import GRPO
from .iql import IQL
from .iql_policy import Policy, load_policy
from .sft import SFT

__all__ = ["GRPO", "IQL", "SFT", "Policy", "load_policy"]
