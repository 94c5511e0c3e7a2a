"""Play episodes and have them rewarded. Nothing here knows of a trainer or an algorithm."""

from litpolicy.lm.model import LanguageModel
from litpolicy.lm.tokenising import Example

from .agents.world import AgentSettings, World
from .collector import Collector, CollectorSettings
from .sampler import LocalSampler, Sampler

__all__ = [
    "AgentSettings",
    "Collector",
    "CollectorSettings",
    "Example",
    "LanguageModel",
    "LocalSampler",
    "Sampler",
    "World",
]
