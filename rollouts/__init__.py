"""Play episodes and have them rewarded. Nothing here knows of a trainer or an algorithm."""

from litpolicy.lm.model import LanguageModel
from litpolicy.lm.tokenising import Example

from .agents.world import AgentSettings, World
from .collector import Collector, CollectorSettings
from .samplers.local import LocalSampler
from .samplers.protocol import Sampler, Snapshot

__all__ = [
    "AgentSettings",
    "Collector",
    "CollectorSettings",
    "Example",
    "LanguageModel",
    "LocalSampler",
    "Sampler",
    "Snapshot",
    "World",
]
