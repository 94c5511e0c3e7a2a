"""The algorithms."""

from .iql import IQL
from .iql_policy import Policy, load_policy

__all__ = ["IQL", "Policy", "load_policy"]
