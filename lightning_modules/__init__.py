"""The algorithms."""

from .iql import IQL
from .iql_policy import Policy, load_policy
from .sft import SFT

__all__ = ["IQL", "SFT", "Policy", "load_policy"]
